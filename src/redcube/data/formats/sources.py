"""The values that the reader of each format returns to `import_data`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from redcube.data import fields, tables
from redcube.data.answers.normalize import canonicalize_answer
from redcube.data.images import Size, parse_size
from redcube.data.store import Dataset, Question
from redcube.data.writer import SerializedExample, serialize_question
from redcube.logic import Combination, Program, Schema
from redcube.storage.migrations import FORMAT_VERSION
from redcube.utils.errors import RedcubeError
from redcube.utils.text import remove_image_placeholders
from redcube.utils.types import Json
from redcube.worlds.spec import GENERIC_WORLD

MAX_QUESTION_CHARACTERS = 2_000
MAX_FAMILY = 2**31 - 1
SPLIT_ORDER = ("train", "val", "dev", "test")
ANSWER_COLUMNS = (
    *("ground_truth", "gt_answer", "true_answer", "correct_answer", "gold_answer"),
    *("answer", "multiple_choice_answer", *tables.TRUTH, "answers", "reward_model"),
)
"""In order of precedence. Beside a `ground_truth`, an `answer` is usually a model's."""

EncodedImage = Path | bytes
"""An image file, on disk or in memory."""


@dataclass
class PendingExample:
    """An example whose pixels are still to be decoded."""

    example: SerializedExample
    image: EncodedImage | None = None
    mask: EncodedImage | None = None


@dataclass(frozen=True)
class SourceSplit:
    name: str
    count: int
    examples: Iterable[PendingExample]
    masks: bool = False


@dataclass(frozen=True, kw_only=True)
class DatasetMetadata:
    """The dataset-level fields of a manifest. Exports store them for imports to restore."""

    image_size: Size | None = None
    schema: Schema | None = None
    held_out: Sequence[Combination] = ()
    splits: Sequence[str] = ()
    world: str = GENERIC_WORLD

    @classmethod
    def from_dataset(cls, data: Dataset) -> Self:
        return cls(
            image_size=data.image_size,
            schema=data.schema,
            held_out=data.held_out,
            splits=data.split_names,
            world=data.world,
        )

    def to_json(self) -> Json:
        return {"format": FORMAT_VERSION} | asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if stored["format"] > FORMAT_VERSION:
            raise RedcubeError(f"This export has format {stored['format']}: upgrade redcube.")
        return cls(
            image_size=parse_size(stored["image_size"]),
            schema=Schema.from_json(stored["schema"]) if stored["schema"] else None,
            held_out=[dict(combination) for combination in stored["held_out"]],
            splits=[parse_split_name(name) for name in stored["splits"]],
            world=str(stored.get("world", "clevr")),
        )


@dataclass(frozen=True)
class Source:
    splits: Iterator[SourceSplit]
    """Read one at a time, so that only one is ever in memory."""
    get_metadata: Callable[[], DatasetMetadata] = DatasetMetadata
    """Its schema is complete only after the last split, since any scene may add a value."""


def parse_split_name(name: Any) -> str:
    """Return `name` if it is valid as a directory name on every system, and in `DATA:split`."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name := str(name).strip()):
        raise RedcubeError(
            f"{name!r:.80} cannot name a split. Use up to 64 letters, digits, '_' and '-'."
        )
    return name


def sort_split_names(names: Iterable[str]) -> list[str]:
    """Return `names` sorted: training splits, then validation, then test, then any others."""
    return sorted(
        names, key=lambda name: ([not name.startswith(prefix) for prefix in SPLIT_ORDER], name)
    )


def parse_question(
    text: Any,
    answer: Any,
    program: Program | None = None,
    family: Any = None,
    question_id: Any = None,
    source_id: Any = None,
) -> Json:
    """Validate the raw values of a file, and return them as a serialized question.

    Args:
        text: The question's text. Image placeholders are removed.
        answer: The answer in any spelling, or None.
        program: The question's program, if it has one.
        family: The index of the question's template family, or None.
        question_id: The integer id, or None if `assign_question_ids` sets it later.
        source_id: An id that is not an integer, or None.
    """
    lines = remove_image_placeholders(fields.parse_text("question", text)).splitlines()
    text = "\n".join(
        fields.parse_normalized_text("question", line) if line.strip() else "" for line in lines
    )
    if len(text) > MAX_QUESTION_CHARACTERS:
        raise RedcubeError(
            f"The question has {len(text):,} characters; the limit is {MAX_QUESTION_CHARACTERS:,}."
        )
    if not re.search(r"\w", text):
        raise RedcubeError(f"The question {text!r} has no words.")
    if program and not program.question_type:
        raise RedcubeError(f"The program ends in {program.function}, which gives no answer.")
    question = Question(
        text,
        canonicalize_answer(answer) or None,
        program,
        parse_family(family),
        None if question_id is None else fields.parse_index("question_index", question_id),
        None if source_id is None else fields.parse_text("source_id", str(source_id)),
    )
    return serialize_question(question)


def parse_family(value: Any) -> int | None:
    return None if value is None else fields.parse_index("question family", value, MAX_FAMILY)


def parse_integer_id(value: Any) -> int | None:
    """Return `value` as an int if it is a plain integer (7, "7" or 7.0, but not "007")."""
    match = re.fullmatch(r"(0|[1-9][0-9]{0,18})(?:[.,]00?)?", str(value))
    return int(match[1]) if match and int(match[1]) <= fields.MAX_ID else None


def assign_question_ids(questions: Sequence[Json], ids: Sequence[Any] | None) -> None:
    """Store the user's `ids` in the `questions` of one split, which are in file order.

    Plain integers become `id`. Any others become `source_id`, and `id` is then the row number, as
    it is if there are no `ids`.
    """
    if ids is None or all(value is None for value in ids):
        for row, question in enumerate(questions):
            question["id"] = row
        return
    numbers = [parse_integer_id(value) for value in ids]
    are_integers = None not in numbers
    seen: set[int | str | None] = set()
    for row, (question, value, number) in enumerate(zip(questions, ids, numbers, strict=True)):
        if value is None:
            raise RedcubeError(f"The question {question['text']!r:.80} has no id, but others do.")
        key = number if are_integers else fields.parse_text("question id", str(value))
        if key in seen:
            raise RedcubeError(
                f"The question_index {key} is used twice. Make the ids unique, or import "
                "files that repeat them one at a time."
            )
        seen.add(key)
        question |= {"id": key} if are_integers else {"id": row, "source_id": key}
