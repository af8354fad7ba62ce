"""Compute accuracy and its breakdowns from a split's predicted answers, from any source."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from redcube.data.store import Dataset, Split
from redcube.evaluation.accuracy import Accuracy
from redcube.logic import Combination, Program, Scene, compute_answer, find_referents
from redcube.utils.errors import RedcubeError

GroupKey = tuple[str, ...]


@dataclass(frozen=True)
class Scores(Accuracy):
    split: str
    by_type: dict[str, Accuracy]
    by_queried_attribute: dict[str, Accuracy]
    by_construction: dict[str, Accuracy]
    """By each relation, selector, quantifier or connective that a caption uses."""
    grid: tuple[str, str]
    """The two attributes of `by_object`: those that are held out, or else color and shape."""
    by_object: dict[str, dict[str, Accuracy]]
    """By the object that a question asks about."""
    held_out: Accuracy | None
    """Accuracy on the questions whose answer depends on an object's held-out attributes."""
    unanswered: int
    """Questions with no reply, or no single answer in their reply. They count as wrong."""
    skipped: int
    """Questions that were not graded because they have no image or no label."""


def require_answers(split: Split) -> None:
    answers = split.question_table["answer"]
    if answers.null_count == len(answers):
        raise RedcubeError(
            f"{split} has no answers to compare with, so it cannot be scored. "
            "`predict` writes a model's answers to its questions."
        )


def compute_scores(split: Split, answers: Sequence[str | None]) -> Scores:
    """Score `answers`, which has one entry per question of `split`.

    None excludes a question, and an empty string counts as unanswered.
    """
    labels = split.question_table["answer"].to_pylist()
    pairs = list(zip(answers, labels, strict=True))
    is_graded = np.array([None not in pair for pair in pairs])
    correct = np.array([predicted == label for predicted, label in pairs])
    if not is_graded.any():
        raise RedcubeError(f"No question of {split} has both a label and a predicted answer.")

    def compute_accuracy(rows: Sequence[int] | np.ndarray) -> Accuracy:
        return Accuracy.from_outcomes(correct[rows], split.example_rows[rows])

    grid = get_grid_attributes(split.data)
    groups: dict[GroupKey, list[int]] = defaultdict(list)
    for row, key in _generate_group_keys(split, is_graded, grid):
        groups[key].append(row)

    def compute_breakdown(category: str) -> dict[str, Accuracy]:
        return {
            key[1]: compute_accuracy(groups[key]) for key in sorted(groups) if key[0] == category
        }

    by_object: dict[str, dict[str, Accuracy]] = defaultdict(dict)
    for key in sorted(groups):
        if key[0] == "object":
            by_object[key[1]][key[2]] = compute_accuracy(groups[key])
    return Scores(
        **vars(compute_accuracy(np.flatnonzero(is_graded))),
        split=split.name,
        by_type=compute_breakdown("type"),
        by_queried_attribute=compute_breakdown("query"),
        by_construction=compute_breakdown("construction"),
        grid=grid,
        by_object=dict(by_object),
        held_out=compute_accuracy(groups["held out",]) if ("held out",) in groups else None,
        unanswered=sum(predicted == "" and label is not None for predicted, label in pairs),
        skipped=int((~is_graded).sum()),
    )


def get_grid_attributes(data: Dataset) -> tuple[str, str]:
    first, second, *_ = sorted(data.held_out[0]) if data.held_out else ("color", "shape")
    return first, second


def _generate_group_keys(
    split: Split, is_graded: np.ndarray, grid: Sequence[str]
) -> Iterator[tuple[int, GroupKey]]:
    programs = split.question_table["program"].to_pylist()
    question_starts = split.question_starts.tolist()
    for example_row in np.unique(split.example_rows[is_graded]).tolist():
        scene = split.scene(example_row)
        masked_scene = scene and _mask_held_out(scene, split.data.held_out)
        for row in range(question_starts[example_row], question_starts[example_row + 1]):
            if not (is_graded[row] and programs[row]):
                continue
            program = Program.parse(programs[row])
            yield row, ("type", program.question_type or "other")
            for construction in program.constructions:
                yield row, ("construction", construction)
            if program.op == "query":
                yield row, ("query", program.attribute)
            if not scene or (label := compute_answer(program, scene)) is None:
                continue
            if masked_scene and compute_answer(program, masked_scene) != label:
                yield row, ("held out",)
            referent_indices = find_referents(program, scene)
            if program.op == "query" or len(referent_indices) == 1:
                attributes = scene.objects[referent_indices[-1]].attributes
                if all(name in attributes for name in grid):
                    yield row, ("object", *(attributes[name] for name in grid))


def _mask_held_out(scene: Scene, held_out: Sequence[Combination]) -> Scene | None:
    """Replace the values of held-out combinations with placeholders. Return None if none occurs."""
    objects = []
    for index, scene_object in enumerate(scene.objects):
        masked_values = {
            name: f"?{index}"
            for combination in filter(scene_object.has_combination, held_out)
            for name in combination
        }
        objects.append(
            replace(scene_object, attributes={**scene_object.attributes, **masked_values})
            if masked_values
            else scene_object
        )
    return None if tuple(objects) == scene.objects else replace(scene, objects=tuple(objects))
