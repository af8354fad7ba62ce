"""Print a command's result, as tables or as JSON."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from rich import box
from rich.columns import Columns
from rich.console import RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from redcube.evaluation.accuracy import Accuracy
from redcube.evaluation.metrics import Scores
from redcube.evaluation.scoring import ScoreResult
from redcube.logic.traces import AskResult, Trace, TraceStep
from redcube.utils.logging import PipeSafeConsole

TEXT_COLUMNS = ("verdict", "evidence", "gives", "unit")
SHADES = " ░▒▓█"


def print_result(result: Any, *, as_json: bool) -> None:
    console = PipeSafeConsole(markup=False, highlight=False, emoji=False)
    if as_json:
        console.out(json.dumps(asdict(result), default=os.fspath))
        return
    for part in _render_result(result):
        console.print(part, soft_wrap=isinstance(part, str))


def _render_result(result: Any) -> Iterable[RenderableType]:
    if isinstance(result, Scores):
        return _render_scores(result)
    if isinstance(result, AskResult) and result.trace:
        return [*_render_trace(result.trace), *_render_fields(replace(result, trace=None))]
    return _render_fields(result)


def _render_fields(result: Any) -> Iterator[Table | str]:
    """Render dataclass fields as tables, and the other fields one per line."""
    fields = {name: value for name, value in vars(result).items() if value not in (None, [], {})}
    if records := {name: value for name, value in fields.items() if is_dataclass(value)}:
        yield _render_records(records)
    for value in fields.values():
        if isinstance(value, Mapping):
            yield _render_records(value)
        elif isinstance(value, list):
            yield from map(_format_line, value)
    for name, value in fields.items():
        if name not in records and not isinstance(value, Mapping | list):
            yield f"{name.replace('_', ' ')}: {_format_cell(value)}"


def _format_line(value: Any) -> str:
    if not is_dataclass(value):
        return str(value)
    return ", ".join(f"{name}: {item}" for name, item in vars(value).items())


def _render_records(records: Mapping[str, Any]) -> Table:
    if not is_dataclass(next(iter(records.values()))):
        return _create_table(["", "val"], map(list, records.items()))
    columns = [name.replace("_", " ") for name in vars(next(iter(records.values())))]
    return _create_table(
        ["", *columns], ([name, *vars(record).values()] for name, record in records.items())
    )


def _render_scores(scores: Scores) -> Iterator[Table | str]:
    rows: dict[str, Accuracy | None] = {"all": scores, "held-out pairs": scores.held_out}
    subgroups = scores.by_queried_attribute | scores.by_construction
    queries = {f"  {name}": row for name, row in subgroups.items()}
    yield _create_table(
        ["", "accuracy", "95% interval", "questions"],
        (
            [name, row.accuracy, " to ".join(map(_format_cell, row.interval)), row.questions]
            for name, row in (rows | scores.by_type | queries).items()
            if row
        ),
    )
    if columns := sorted({name for row in scores.by_object.values() for name in row}):
        yield _create_table(
            ["asked about", *columns],
            (
                [name, *(row[column].accuracy if column in row else None for column in columns)]
                for name, row in scores.by_object.items()
            ),
        )
    yield f"Split: {scores.split}."
    if isinstance(scores, ScoreResult):
        yield f"Graded the column {scores.prediction_column}, matched by {scores.matched_by}."
        if scores.missing:
            yield f"The file has no row for {scores.missing:,} questions."
        if scores.rows_of_other_splits:
            yield f"Not graded: {scores.rows_of_other_splits:,} rows of other splits."
    for stage in ("training", "adaptation"):
        # Importing the result type of `evaluate` would load torch.
        count = getattr(scores, f"images_seen_in_{stage}", 0)
        if count is None:
            yield f"Unknown whether the run saw these images in {stage}: its record cannot decide."
        elif count:
            yield f"Not a held-out evaluation: the run saw {count:,} of these images in {stage}."
    if scores.unanswered:
        yield f"Counted as wrong: {scores.unanswered:,} questions with no single answer."
    if scores.skipped:
        yield f"Not graded: {scores.skipped:,} questions that lack an image or a true answer."


def _render_trace(trace: Trace) -> Iterator[RenderableType]:
    if any(step.attention for step in trace.steps):
        yield Columns(map(_render_attention, trace.steps))
        return
    objects = (
        [f"{number} {detected.description}", *detected.box]
        for number, detected in enumerate(trace.objects, 1)
    )
    yield _create_table(["object", "left", "top", "right", "bottom"], objects)
    yield _create_table(["step", "gives"], ([step.token, step.outcome] for step in trace.steps))


def _render_attention(step: TraceStep) -> Panel:
    rows = (
        "".join(2 * SHADES[round(cell * (len(SHADES) - 1))] for cell in row)
        for row in step.attention or []
    )
    return Panel(Text("\n".join([step.token, *rows])), padding=0)


def _create_table(header: list[str], rows: Iterable[list[Any]]) -> Table:
    table = Table(header[0], box=box.SIMPLE_HEAD)
    for name in header[1:]:
        table.add_column(name, justify="left" if name in TEXT_COLUMNS else "right")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    return table


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value < 100 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)
