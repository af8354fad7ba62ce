"""Run every stored program on its scene, and compare with the stored answer."""

from collections import Counter
from dataclasses import dataclass, replace

from redcube.data.answers.normalize import canonicalize_answer
from redcube.data.integrity import verify_contents
from redcube.data.store import Dataset, Question
from redcube.logic import Scene, compute_answer
from redcube.logic.rules import RULES
from redcube.utils.errors import get_registered
from redcube.utils.progress import track_progress
from redcube.utils.types import PathLike

MAX_REPORTED_DISAGREEMENTS = 10


@dataclass(frozen=True)
class Disagreement:
    split: str
    question_index: int | None
    image: str
    question: str
    stored: str | None
    computed: str | None
    """None if the question is ill-posed on its scene, or a comparison is within its margin."""


@dataclass(frozen=True)
class CheckCounts:
    questions: int
    """The number of questions that were checked."""
    agree: int
    unchecked: int
    """The number that lack an answer, a program, or a scene with the concepts that it reads."""


@dataclass(frozen=True)
class CheckResult(CheckCounts):
    splits: dict[str, CheckCounts]
    disagreements: list[Disagreement]
    """The first `MAX_REPORTED_DISAGREEMENTS`."""

    @property
    def passed(self) -> bool:
        """Whether at least one answer was checked, and every checked answer agrees."""
        return self.agree == self.questions > 0


def check(data: PathLike, *, rules: str = "corrected") -> CheckResult:
    """Verify every stored byte, and count the stored answers that their programs confirm.

    Args:
        data: The data directory.
        rules: The semantics of ShapeWorld's captions: `corrected`, `paper` or `examples`.
    """
    dataset = Dataset(data)
    caption_rules = get_registered("set of rules", rules, RULES)
    verify_contents(dataset.path, dataset.manifest)
    counts: dict[str, Counter[str]] = {name: Counter() for name in dataset.split_names}
    disagreements: list[Disagreement] = []
    with track_progress("Checking", sum(map(len, dataset))) as advance:
        for split in dataset:
            for example in split:
                scene = example.scene and replace(example.scene, rules=caption_rules)
                for question in example.questions:
                    verdict, computed = _check_question(question, scene)
                    counts[split.name][verdict] += 1
                    if verdict == "disagree" and len(disagreements) < MAX_REPORTED_DISAGREEMENTS:
                        location = split.name, question.id, example.filename
                        disagreements.append(
                            Disagreement(*location, question.text, question.answer, computed)
                        )
                advance(1)
    return CheckResult(
        **vars(_summarize_verdicts(sum(counts.values(), Counter()))),
        splits={name: _summarize_verdicts(verdicts) for name, verdicts in counts.items()},
        disagreements=disagreements,
    )


def _check_question(question: Question, scene: Scene | None) -> tuple[str, str | None]:
    """Return `agree`, `disagree` or `unchecked`, and the answer that the program computes."""
    if scene is None or question.program is None or question.answer is None:
        return "unchecked", None
    try:
        computed = compute_answer(question.program, scene)
    except KeyError:  # The scene lacks an attribute or a relation that the program reads.
        return "unchecked", None
    agrees = canonicalize_answer(computed) == canonicalize_answer(question.answer)
    return "agree" if agrees else "disagree", computed


def _summarize_verdicts(verdicts: Counter[str]) -> CheckCounts:
    return CheckCounts(
        verdicts["agree"] + verdicts["disagree"], verdicts["agree"], verdicts["unchecked"]
    )
