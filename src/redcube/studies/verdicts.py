"""Claim verdicts and report output, shared by the DisCo and ShapeWorld studies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev

from redcube.reporting.blocks import Cell, Chapter, Section, Table
from redcube.reporting.markdown import render_markdown
from redcube.reporting.page import write_page
from redcube.storage.atomic import write_atomically

NOT_RUN = "not run"

ClaimOutcome = tuple[bool, str]
"""Whether a claim holds, and the evidence as text."""


class NotRunError(LookupError):
    """A requested trial has no stored result. The argument is the trial's name."""


@dataclass(frozen=True)
class Verdict:
    verdict: str
    evidence: str


@dataclass(frozen=True)
class StudySummary:
    claims: dict[str, Verdict]
    tables: Path
    report: Path
    results: Path


def evaluate_claim(check: Callable[[], ClaimOutcome]) -> Verdict:
    """Call `check` and convert its outcome, or a NotRunError, to a verdict."""
    try:
        holds, evidence = check()
    except NotRunError as error:
        return Verdict(NOT_RUN, f"It needs the cell {error}.")
    return Verdict("holds" if holds else "does not hold", f"{evidence}.")


def format_table_cell(values: Iterable[float], published_value: float | None = None) -> Cell:
    """Format `values` as mean ± standard deviation.

    Args:
        values: One value per seed. Must be lazy, so that a NotRunError is raised and caught here.
        published_value: The paper's value, shown in parentheses.
    """
    text = NOT_RUN
    with suppress(NotRunError):
        measured = list(values)
        text = f"{mean(measured):.3f}" if measured else "–"
        text += f" ± {stdev(measured):.3f}" if len(measured) > 1 else ""
    return Cell(text, "" if published_value is None else f"({published_value:.3f})")


def format_trial_count(stored_results: Mapping) -> str:
    finished_count = sum(result is not None for result in stored_results.values())
    trial_count = len(stored_results)
    return f"Written by redcube from the results of {finished_count} of the {trial_count} cells."


def build_claims_table(claim_texts: Mapping[str, str], verdicts: Mapping[str, Verdict]) -> Table:
    rows = [
        (name, [Cell(text) for text in (claim_texts[name], verdict.verdict, verdict.evidence)])
        for name, verdict in verdicts.items()
    ]
    return Table(["", "Claim", "Verdict", "Evidence"], rows, "words")


def write_summary(
    title: str,
    verdicts: dict[str, Verdict],
    tables: Sequence[Section],
    figures: Sequence[Section],
    directory: Path,
) -> StudySummary:
    """Write tables.md (`tables`) and report.html (`tables` and `figures`) in `directory`."""
    summary = StudySummary(verdicts, directory / "tables.md", directory / "report.html", directory)
    with write_atomically(summary.tables) as temporary_path:
        temporary_path.write_text(render_markdown(Chapter(title, tables)), encoding="utf-8")
    write_page([Chapter(title, [*tables, *figures])], summary.report)
    return summary
