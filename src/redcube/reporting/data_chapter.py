"""The report chapter for a data directory. This module must not import torch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from redcube.data.store import Dataset, Split
from redcube.evaluation.metrics import get_grid_attributes
from redcube.reporting.blocks import (
    Card,
    CardEntry,
    Cell,
    Chapter,
    Gallery,
    Panel,
    Panels,
    Section,
    Table,
    Text,
    build_heatmap,
    encode_image_uri,
)
from redcube.reporting.formatting import (
    describe_held_out,
    format_count,
    format_grid_name,
    format_percent,
)

MAX_SAMPLED_EXAMPLES = 1_000
CARDS_PER_SPLIT = 4
QUESTIONS_PER_CARD = 3
MAX_LISTED_ANSWERS = 16
MAX_NARROW_COLUMNS = 4
SAMPLING_NOTE = (
    f"A split of more than {MAX_SAMPLED_EXAMPLES:,} examples is represented by "
    f"{MAX_SAMPLED_EXAMPLES:,} of them, drawn at random."
)


@dataclass(frozen=True)
class SplitStatistics:
    """Counts over a random sample of a split's examples."""

    split: Split
    example_count: int
    answers: dict[str, Counter[str]]
    """Answer counts, keyed by question type."""
    objects: Counter[tuple[str, str]]
    """Object counts, keyed by the values of the two grid attributes."""

    @classmethod
    def from_split(cls, split: Split) -> Self:
        rows = _sample_rows(np.arange(len(split)), MAX_SAMPLED_EXAMPLES)
        answers: dict[str, Counter[str]] = defaultdict(Counter)
        objects: Counter[tuple[str, str]] = Counter()
        row_attribute, column_attribute = get_grid_attributes(split.data)
        for row in rows:
            for question in split.questions(row):
                if question.answer is not None:
                    question_type = question.program and question.program.question_type
                    answers[question_type or "untyped"][question.answer] += 1
            scene = split.scene(row)
            for scene_object in scene.objects if scene else ():
                if {row_attribute, column_attribute} <= scene_object.attributes.keys():
                    objects[
                        scene_object.attributes[row_attribute],
                        scene_object.attributes[column_attribute],
                    ] += 1
        return cls(split, len(rows), dict(answers), objects)


def build_data_chapter(data: Dataset, name: str) -> Chapter:
    split_statistics = [SplitStatistics.from_split(split) for split in data]
    sections = [
        _build_splits_section(data),
        _build_examples_section(data),
        _build_objects_section(data, split_statistics),
        _build_answers_section(split_statistics),
    ]
    return Chapter(f"Data: {name}", sections)


def _sample_rows(rows: np.ndarray, max_count: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(rows)[:max_count].tolist())


def _build_splits_section(data: Dataset) -> Section:
    def build_count_cells(split: Split) -> list[Cell]:
        questions = split.question_table
        columns = (
            split.example_table["scene"],
            *(questions[name] for name in ("text", "answer", "program")),
        )
        counts = [split.has_image.sum(), *(len(column) - column.null_count for column in columns)]
        return [Cell(f"{count:,}") for count in counts]

    width, height = data.image_size
    header = ["Split", "Images", "Scenes", "Questions", "Answers", "Programs"]
    return Section(
        "Splits",
        [
            Text(f"Images are stored at {width}×{height} pixels. {describe_held_out(data)}"),
            Table(header, [(split.name, build_count_cells(split)) for split in data]),
        ],
    )


def _build_examples_section(data: Dataset) -> Section:
    def build_card(split: Split, row: int) -> Card:
        example = split[row]
        questions = example.questions[:QUESTIONS_PER_CARD]
        lines = [CardEntry(question.text, question.answer or "") for question in questions]
        return Card(encode_image_uri(example.image), "", lines)

    def build_gallery(split: Split) -> Gallery:
        rows = np.flatnonzero(split.has_image) if split.has_image.any() else np.arange(len(split))
        return Gallery(
            split.name, [build_card(split, row) for row in _sample_rows(rows, CARDS_PER_SPLIT)]
        )

    caption = f"Drawn at random, each with up to {QUESTIONS_PER_CARD} questions and their answers."
    return Section("Examples", [Text(caption), *map(build_gallery, data)])


def _build_objects_section(data: Dataset, split_statistics: Sequence[SplitStatistics]) -> Section:
    title = f"Objects by {format_grid_name(data)}"
    pairs = {pair for statistics in split_statistics for pair in statistics.objects}
    if not pairs:
        return Section.create_omitted(title, "no split has scenes with these attributes")

    def build_panel(statistics: SplitStatistics) -> Panel:
        counts = statistics.objects
        max_count = max(statistics.objects.values())
        table = build_heatmap(
            data,
            pairs,
            lambda *pair: Cell(f"{counts[pair]:,}", "", counts[pair] / max_count),
            "counts",
        )
        return Panel(
            statistics.split.name, table, f"In {format_count(statistics.example_count, 'example')}."
        )

    held_out_note = " Outlined cells are held out." if data.held_out else ""
    caption = (
        f"How many objects of each kind the scenes hold; darker is more.{held_out_note} "
        f"{SAMPLING_NOTE}"
    )
    panels = [build_panel(statistics) for statistics in split_statistics if statistics.objects]
    column_counts = (
        len({column for _, column in statistics.objects}) for statistics in split_statistics
    )
    is_wide = any(count > MAX_NARROW_COLUMNS for count in column_counts)
    return Section(title, [Text(caption), Panels(panels, wide=is_wide)])


def _build_answers_section(split_statistics: Sequence[SplitStatistics]) -> Section:
    title = "Answers by question type"
    pairs = {
        (question_type, answer)
        for statistics in split_statistics
        for question_type, counts in statistics.answers.items()
        for answer in counts
    }
    distinct_answer_counts = Counter(question_type for question_type, _ in sorted(pairs))
    # Sorted by answer count, so that tables of similar height are in the same grid row.
    question_types = [question_type for question_type, _ in distinct_answer_counts.most_common()]
    if not question_types:
        return Section.create_omitted(title, "no question has an answer")
    caption = (
        "Each answer's share of the questions of its type, in each split. The more even the bars, "
        f"the less a model gains by guessing. {SAMPLING_NOTE}"
    )
    panels = [
        _build_distribution_panel(question_type, split_statistics)
        for question_type in question_types
    ]
    return Section(title, [Text(caption), Panels(panels)])


def _build_distribution_panel(
    question_type: str, split_statistics: Sequence[SplitStatistics]
) -> Panel:
    by_split = {
        statistics.split.name: statistics.answers[question_type]
        for statistics in split_statistics
        if question_type in statistics.answers
    }
    total_counts = sum(by_split.values(), Counter[str]())
    fractions = {
        answer: [counts[answer] / counts.total() for counts in by_split.values()]
        for answer, _ in total_counts.most_common(MAX_LISTED_ANSWERS)
    }
    max_fraction = max(map(max, fractions.values()))
    rows = [
        (
            answer,
            [Cell(format_percent(fraction), intensity=fraction / max_fraction) for fraction in row],
        )
        for answer, row in fractions.items()
    ]
    footnote = f"From {format_count(total_counts.total(), 'question')}."
    if unlisted_count := len(total_counts) - len(fractions):
        footnote += f" Not listed: {format_count(unlisted_count, 'rarer answer')}."
    return Panel(question_type, Table(["", *by_split], rows, "bars"), footnote)
