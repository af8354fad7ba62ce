import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import redcube
from redcube import RedcubeError
from redcube.storage.atomic import write_json
from redcube.storage.directories import read_json
from redcube.studies.disco import published
from redcube.studies.disco.claims import CLAIMS
from redcube.studies.disco.design import REF_MAIN, REF_UNBIASED, get_column, plan_trials
from redcube.studies.disco.results import DiscoResults
from redcube.studies.disco.tables import COMPARED_TREATMENTS
from redcube.studies.trials import Profile, Trial

RESULTS_DIRECTORY = Path(__file__).parents[2] / "results" / "disco"
TINY_PROFILE = Profile(seeds=(0,), images=12, image_size="48x32", steps=1)


def get_trial_type(trial):
    """Trials of one type differ only in task, bias or entropy percentile."""
    stores_answers = get_column(trial) == REF_UNBIASED and trial.arm in COMPARED_TREATMENTS
    return trial.model, re.sub(r"\d+$", "N", trial.arm), stores_answers


def select_one_trial_per_type(trials):
    """Prefer REF_MAIN, whose results also contain the curves and the filter statistics."""
    trials_by_type = {}
    for trial in sorted(trials, key=lambda trial: get_column(trial) != REF_MAIN):
        trials_by_type.setdefault(get_trial_type(trial), trial)
    return trials_by_type


def copy_result(source, destination):
    write_json(destination.result_file, read_json(source.result_file) | destination.settings)
    if source.arm == "gan":
        shutil.copy(*(trial.result_file.with_suffix(".png") for trial in (source, destination)))


def test_each_trial_type_runs_and_every_claim_gets_a_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 4)
    monkeypatch.setattr("redcube.evaluation.diagnostics.PROPOSAL_IMAGES", 4)
    options = {"profile": TINY_PROFILE, "out": tmp_path, "workers": 1}
    partial_summary = redcube.study("disco", only=["ref-0-base"], **options)
    assert "Estimated duration" in capsys.readouterr().err
    assert [path.name for path in partial_summary.results.glob("*.json")] == ["ref-0-base.json"]
    assert {claim.verdict for claim in partial_summary.claims.values()} == {"not run"}

    trials = plan_trials(Trial(profile=TINY_PROFILE, directory=tmp_path / "disco", device="cpu"))
    trials_by_type = select_one_trial_per_type(trials)
    redcube.study("disco", only=[trial.name for trial in trials_by_type.values()], **options)
    assert len(list(tmp_path.glob("disco/work/*/gan"))) == 1  # shared by all biases and models
    assert len({trial.gan_directory for trial in trials}) == 3  # one per task

    # The claims need every trial, so each remaining one reuses the new result of its type.
    for trial in set(trials) - set(trials_by_type.values()):
        copy_result(trials_by_type[get_trial_type(trial)], trial)
    summary = redcube.study("disco", only=[], **options)
    assert list(summary.claims) == [f"D{number}" for number in range(1, 15)]
    assert {claim.verdict for claim in summary.claims.values()} <= {"holds", "does not hold"}
    report_html = summary.report.read_text(encoding="utf-8")
    assert "not run" not in report_html
    assert "not been run" not in report_html
    with pytest.raises(RedcubeError, match="ref-0-base"):
        redcube.study("disco", only=["rev-*"], **options)


def test_committed_tables_match_stored_results(tmp_path):
    shutil.copytree(
        RESULTS_DIRECTORY, tmp_path / "disco", ignore=shutil.ignore_patterns("work", "*.md")
    )
    tables_path = redcube.study("disco", only=[], out=tmp_path).tables
    assert tables_path.read_bytes() == (RESULTS_DIRECTORY / "tables.md").read_bytes()


def build_published_results(shift=0.0):
    """Return the paper's accuracies, with DisCo-S offset by 2 * `shift` and DisCo-G by `shift`."""
    template = Trial(profile=replace(Profile(), seeds=(1,)), directory=Path(), device="cpu")
    stored_results = {}
    for trial in plan_trials(template):
        treatment = "base" if trial.arm == "control" else trial.arm
        offset = shift * {"disco": 2, "disco-g": 1}.get(treatment, 0)
        stored_results[trial] = {
            key: value + offset if key in ("test", "B") else value
            for (column, published_treatment, key), value in published.ACCURACIES.items()
            if (column, published_treatment) == (get_column(trial), treatment)
        }
    return DiscoResults(stored_results)


@pytest.mark.parametrize("name", ["D1", "D2", "D3", "D4", "D5", "D6", "D7", "D11"])
def test_claim_holds_for_published_accuracies_and_fails_for_lower_ones(name):
    assert CLAIMS[name].evaluate(build_published_results()).verdict == "holds"
    assert CLAIMS[name].evaluate(build_published_results(-0.05)).verdict == "does not hold"


@pytest.mark.parametrize(
    ("coverage", "verdict"), [([0.3, 0.5, 0.4], "holds"), ([0.3, 0.5, 0.9], "does not hold")]
)
def test_d13_fails_if_coverage_rises_while_accuracy_falls(coverage, verdict):
    result = {"seed": 1, "test": 0.8, "curve": {"test": [0.7, 0.9, 0.8], "coverage": coverage}}
    trials = plan_trials(Trial(profile=Profile(seeds=(1,)), directory=Path(), device="cpu"))
    assert CLAIMS["D13"].evaluate(DiscoResults(dict.fromkeys(trials, result))).verdict == verdict


def test_every_stored_result_belongs_to_a_planned_trial():
    names = {
        trial.name
        for trial in plan_trials(
            Trial(profile=Profile(), directory=RESULTS_DIRECTORY, device="cpu")
        )
    }
    assert {path.stem for path in RESULTS_DIRECTORY.glob("*.json")} <= names
