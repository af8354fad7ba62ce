"""Write the study's verdicts, tables and figures from its stored results."""

from collections.abc import Mapping
from pathlib import Path

from redcube.reporting.blocks import Section, Text
from redcube.studies.disco.claims import CLAIMS
from redcube.studies.disco.design import REF_MAIN, REF_MATCHED
from redcube.studies.disco.figures import build_figures
from redcube.studies.disco.results import DiscoResults
from redcube.studies.disco.tables import build_tables
from redcube.studies.trials import Trial
from redcube.studies.verdicts import (
    StudySummary,
    build_claims_table,
    format_trial_count,
    write_summary,
)
from redcube.utils.types import Json


def summarize_results(stored_results: Mapping[Trial, Json | None], directory: Path) -> StudySummary:
    results = DiscoResults(stored_results)
    verdicts = {name: claim.evaluate(results) for name, claim in CLAIMS.items()}
    matched_verdicts = {
        name: claim.evaluate(results, [REF_MATCHED])
        for name, claim in CLAIMS.items()
        if REF_MAIN in claim.columns
    }
    claim_texts = {name: claim.text for name, claim in CLAIMS.items()}
    method_caption = (
        f"{format_trial_count(stored_results)} Differences "
        "are in points of accuracy. A gain is measured from the best rival, and training on with "
        "labelled data alone is always among those. It must pass half a point, for S or for G. "
        "D5 and D11 ask only for the sign of a difference, since the paper's own are that small."
    )
    matched_caption = (
        f"The same tests on {REF_MATCHED}, where the base model starts near the paper's 0.93."
    )
    sections = [
        Section("Claims", [Text(method_caption), build_claims_table(claim_texts, verdicts)]),
        Section(
            "Claims in the paper's regime",
            [Text(matched_caption), build_claims_table(claim_texts, matched_verdicts)],
        ),
        *build_tables(results),
    ]
    return write_summary("The DisCo study", verdicts, sections, build_figures(results), directory)
