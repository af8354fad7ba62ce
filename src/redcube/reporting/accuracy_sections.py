"""Report sections on accuracy: the summary, its breakdowns, and example predictions."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redcube.evaluation.accuracy import Accuracy
from redcube.evaluation.diagnostics import MAX_EVALUATION_IMAGES, group_rows_by_outcome
from redcube.reporting.blocks import (
    Block,
    Card,
    CardEntry,
    Cell,
    Gallery,
    GapChart,
    Panel,
    Panels,
    Section,
    Table,
    Text,
    build_heatmap,
    encode_image_uri,
)
from redcube.reporting.comparison import Comparison, EvaluatedRun
from redcube.reporting.formatting import (
    describe_held_out,
    format_count,
    format_grid_name,
    format_list,
    format_percent,
)

CARDS_PER_OUTCOME = 4
SATURATION_ERROR_RATE = 0.6


def build_accuracy_sections(comparison: Comparison) -> list[Section]:
    if not comparison.splits:
        reason = "no validation or test split has questions with both images and answers"
        return [Section.create_omitted("Accuracy", reason)]
    return [
        build_section(comparison)
        for build_section in (
            _build_summary_section,
            _build_question_type_section,
            _build_object_section,
        )
    ]


def create_accuracy_cell(score: Accuracy | None) -> Cell:
    if score is None:
        return Cell()
    return Cell(
        format_percent(score.accuracy), "–".join(f"{100 * bound:.1f}" for bound in score.interval)
    )


def _build_summary_section(comparison: Comparison) -> Section:
    scores = [
        (
            evaluated_run.name,
            {
                condition: evaluation.scores
                for condition, evaluation in evaluated_run.evaluations.items()
            },
        )
        for evaluated_run in comparison.evaluated_runs
    ]
    min_lower_bound = min(score.interval[0] for _, row in scores for score in row.values())
    labels = {condition: comparison.format_label(condition) for condition in comparison.splits}
    columns = [
        _build_summary_columns(comparison, evaluated_run)
        for evaluated_run in comparison.evaluated_runs
    ]
    rows = [(name, list(row.values())) for (name, _), row in zip(scores, columns, strict=True)]
    blocks: list[Block] = [
        Text(_describe_conditions(comparison)),
        *_create_seen_image_notices(comparison),
        # The axis starts at a multiple of 20%, so that its quarters are round numbers.
        GapChart(
            labels, [(name, dict(row)) for name, row in scores], math.floor(5 * min_lower_bound) / 5
        ),
        Table(["Run", *columns[0]], rows),
        Text(" ".join(_generate_footnotes(comparison)), "aside"),
    ]
    for evaluated_run in comparison.evaluated_runs:
        result = evaluated_run.run.manifest["result"]
        if evaluated_run.method and not evaluated_run.selected_step:
            reason = result.get("warning") or "No later checkpoint was judged better."
            blocks.append(Text(f"{evaluated_run.name} kept its starting model. {reason}", "notice"))
        elif result.get("warning"):
            blocks.append(Text(f"{evaluated_run.name}: {result['warning']}", "notice"))
    return Section("The gap from A to B" if len(labels) == 2 else "Accuracy", blocks)


def _build_summary_columns(comparison: Comparison, evaluated_run: EvaluatedRun) -> dict[str, Cell]:
    scores = {
        condition: evaluation.scores for condition, evaluation in evaluated_run.evaluations.items()
    }
    columns = {
        comparison.format_label(condition): create_accuracy_cell(score)
        for condition, score in scores.items()
    }
    for condition, counts in evaluated_run.seen_counts.items():
        if counts.images_seen_in_training or counts.images_seen_in_adaptation:
            label = comparison.format_label(condition)
            columns[label] = replace(columns[label], text=f"{columns[label].text} (seen images)")
    if len(scores) == 2:
        gap = 100 * (scores["A"].accuracy - scores["B"].accuracy)
        columns["Gap"] = Cell(f"{gap:z.1f}".replace("-", "−"), "points")
    if "B" in scores and scores["B"].held_out:
        columns["B, held-out"] = create_accuracy_cell(scores["B"].held_out)
    return columns


def _create_seen_image_notices(comparison: Comparison) -> Iterator[Text]:
    """Yield a notice where a run is evaluated on images it has seen, or where that is unknown."""
    for evaluated_run in comparison.evaluated_runs:
        unknown_labels = []
        for condition, counts in evaluated_run.seen_counts.items():
            label = comparison.format_label(condition)
            image_count = evaluated_run.evaluations[condition].image_count
            by_stage = {
                "trained": counts.images_seen_in_training,
                "adapted": counts.images_seen_in_adaptation,
            }
            if clauses := [f"{verb} on {count:,}" for verb, count in by_stage.items() if count]:
                yield Text(
                    f"{evaluated_run.name} was {format_list(clauses)} of the "
                    f"{format_count(image_count, 'image')} "
                    f"of {label}, so its accuracy there may overstate that on new images.",
                    "notice",
                )
            elif None in by_stage.values():
                unknown_labels.append(label)
        if unknown_labels:
            yield Text(
                f"It is unknown whether {evaluated_run.name} has seen the images of "
                f"{format_list(unknown_labels)}: its record cannot decide.",
                "aside",
            )


def _describe_conditions(comparison: Comparison) -> str:
    descriptions = {
        "A": "Condition A is validation images like those of the training split.",
        "B": "Condition B is the target images.",
    }
    evaluations = comparison.evaluated_runs[0].evaluations
    if "B" in evaluations and evaluations["B"].scores.held_out:
        descriptions["B"] = (
            "Condition B shows familiar attributes in held-out combinations. A model that has "
            "learned each attribute in its own right does as well on B as on A."
        )
    return " ".join(
        [*map(descriptions.__getitem__, comparison.splits), describe_held_out(comparison.data)]
    )


def _generate_footnotes(comparison: Comparison) -> Iterator[str]:
    evaluations = comparison.evaluated_runs[0].evaluations
    yield "Whiskers and small figures are 95% confidence intervals."
    if "B" in evaluations and (held_out := evaluations["B"].scores.held_out):
        yield (
            f"“B, held-out” counts only the {format_count(held_out.questions, 'question')} whose "
            "answer depends on a held-out combination."
        )
    sample_sizes = (
        f"{format_count(evaluation.scores.questions, 'question')} about "
        f"{format_count(evaluation.image_count, 'image')} for {condition}"
        for condition, evaluation in evaluations.items()
    )
    yield (
        f"Measured on at most the first {MAX_EVALUATION_IMAGES:,} images of a split: "
        f"{format_list(sample_sizes)}."
    )
    for condition, split_role in (("A", "validation"), ("B", "test")):
        if condition not in evaluations:
            yield f"{condition} is left out: no {split_role} split has both images and answers."


def _build_question_type_section(comparison: Comparison) -> Section:
    title = "By question type"
    condition = comparison.primary_condition
    by_run = {}
    for evaluated_run in comparison.evaluated_runs:
        scores = evaluated_run.evaluations[condition].scores
        queries = {f"query {name}": score for name, score in scores.by_queried_attribute.items()}
        by_run[evaluated_run.name] = scores.by_type | queries | scores.by_construction
    first_run_scores = next(iter(by_run.values()))
    if not first_run_scores:
        return Section.create_omitted(title, "the questions have no programs to tell their type by")
    rows = [
        (
            question_type,
            [
                Cell(f"{score.questions:,}"),
                *(create_accuracy_cell(by_type[question_type]) for by_type in by_run.values()),
            ],
        )
        for question_type, score in first_run_scores.items()
    ]
    caption = f"Accuracy on {comparison.format_label(condition)}, with 95% confidence intervals."
    return Section(title, [Text(caption), Table(["Type", "Questions", *by_run], rows)])


def _build_object_section(comparison: Comparison) -> Section:
    data = comparison.data
    condition = comparison.primary_condition
    title = f"By {format_grid_name(data)}"
    if not comparison.evaluated_runs[0].evaluations[condition].scores.by_object:
        reason = "it needs scenes, and programs that ask about one object with these attributes"
        return Section.create_omitted(title, reason)

    def build_panel(evaluated_run: EvaluatedRun) -> Panel:
        by_object = evaluated_run.evaluations[condition].scores.by_object
        cells = {
            (row, column): Cell(
                format_percent(score.accuracy),
                f"of {score.questions:,}",
                min(1.0, (1 - score.accuracy) / SATURATION_ERROR_RATE),
            )
            for row, scores in by_object.items()
            for column, score in scores.items()
        }
        table = build_heatmap(data, cells, lambda *pair: cells.get(pair, Cell()), "errors")
        return Panel(evaluated_run.name, table)

    held_out_note = " Outlined cells are held out." if data.held_out else ""
    caption = (
        f"Accuracy on {comparison.format_label(condition)} by the object that a question asks "
        "about, and the "
        f"number of such questions. Darker means more errors.{held_out_note} A dash means that no "
        "question asks about such an object."
    )
    return Section(
        title, [Text(caption), Panels(list(map(build_panel, comparison.evaluated_runs)))]
    )


def build_examples_section(comparison: Comparison) -> Section:
    condition = comparison.primary_condition
    evaluated_runs = comparison.evaluated_runs
    split = comparison.splits[condition]
    outcomes = group_rows_by_outcome(
        [evaluated_run.evaluations[condition] for evaluated_run in evaluated_runs]
    )
    question_count = sum(map(len, outcomes.values()))

    def build_card(row: int) -> Card:
        lines = [CardEntry("truth", split.question_table["answer"][row].as_py())]
        for evaluated_run in evaluated_runs:
            evaluation = evaluated_run.evaluations[condition]
            _, prediction, entropy = evaluation.predicted[row]
            lines.append(
                CardEntry(evaluated_run.name, prediction, f"{entropy:.2f}", evaluation.correct[row])
            )
        question = split.question_table["text"][row].as_py()
        return Card(encode_image_uri(split.image(split.example_rows[row])), question, lines)

    def build_gallery(outcome: str, rows: list[int]) -> Gallery:
        sampled_rows = np.random.default_rng(0).permutation(rows)[:CARDS_PER_OUTCOME].tolist()
        count_text = (
            f"{format_count(len(rows), 'question')} ({format_percent(len(rows) / question_count)})"
        )
        return Gallery(f"{outcome.capitalize()}: {count_text}", list(map(build_card, sampled_rows)))

    grouping = (
        f"what changed from {evaluated_runs[0].name} to {evaluated_runs[-1].name}"
        if len(evaluated_runs) > 1
        else "whether the answer is right"
    )
    caption = (
        f"Questions of {comparison.format_label(condition)}, grouped by {grouping}. Up to "
        f"{CARDS_PER_OUTCOME} "
        "are drawn at random from each group, however large or small it is. Beside each answer is "
        "its entropy in nats: 0 is certain, and 0.69 is a coin toss between two answers."
    )
    return Section(
        "Examples", [Text(caption), *(build_gallery(*group) for group in outcomes.items())]
    )
