"""The report section with execution traces of one correct and one incorrect answer per run."""

from collections.abc import Iterator

from redcube.evaluation.diagnostics import group_rows_by_outcome
from redcube.evaluation.predictions import predict_with_trace
from redcube.evaluation.trace_images import render_trace_step
from redcube.reporting.blocks import (
    Block,
    Card,
    CardEntry,
    Gallery,
    Section,
    Text,
    encode_image_uri,
)
from redcube.reporting.comparison import Comparison, EvaluatedRun
from redcube.utils.errors import RedcubeError


def build_trace_sections(comparison: Comparison) -> list[Section]:
    blocks = [
        block
        for evaluated_run in comparison.evaluated_runs
        for block in _generate_trace_blocks(comparison, evaluated_run)
    ]
    caption = (
        "For each run, the first question of "
        f"{comparison.format_label(comparison.primary_condition)} that it answers "
        "rightly, and the first that it does not. Each picture is one step of the question's "
        "program, lit where the step attends or selects."
    )
    return [Section("Step by step", [Text(caption), *blocks])] if blocks else []


def _generate_trace_blocks(comparison: Comparison, evaluated_run: EvaluatedRun) -> Iterator[Block]:
    split = comparison.splits[comparison.primary_condition]
    predictor = evaluated_run.run.load_predictor(comparison.device)
    outcomes = group_rows_by_outcome([evaluated_run.evaluations[comparison.primary_condition]])
    for row in [*outcomes["right"][:1], *outcomes["wrong"][:1]]:
        question, label = (split.question_table[key][row].as_py() for key in ("text", "answer"))
        pixels = split.images[split.example_rows[row]]
        try:
            result = predict_with_trace(predictor, pixels, question)
        except RedcubeError as error:  # The question cannot be parsed.
            yield Text(f"Left out for {evaluated_run.name}: {error}", "aside")
            continue
        if not (trace := result.trace):
            return
        cards = [
            Card(
                encode_image_uri(render_trace_step(pixels, trace, step)),
                step.token,
                [CardEntry("gives", step.outcome)] if step.outcome else [],
            )
            for step in trace.steps
        ]
        yield Gallery(f"{evaluated_run.name}: {question}", cards)
        object_descriptions = "".join(
            f" {number}: {detected.description}."
            for number, detected in enumerate(trace.objects, 1)
        )
        objects_note = (
            object_descriptions and f" The objects, as it sees them:{object_descriptions}"
        )
        yield Text(
            f"It answers “{result.answer}”, and the truth is “{label}”.{objects_note}", "aside"
        )
