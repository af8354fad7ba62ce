import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean

import pytest

import redcube
from redcube import RedcubeError, Run
from redcube.studies.crosscheck import COMPARISON_TREATMENTS, plan_trials
from redcube.studies.trials import Profile, Trial

ROOT = Path(__file__).parents[2]
TINY_PROFILE = Profile(seeds=(0,), images=16, image_size="48x32", steps=2)


@pytest.fixture(autouse=True)
def reduce_coverage_images(monkeypatch):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 20)


def select_one_trial_per_type(trials):
    """Trials of one type differ only in task. Prefer `cogent`, so that a second task runs too."""
    trials_by_type = {}
    for trial in sorted(trials, key=lambda trial: trial.task != "cogent"):
        trials_by_type.setdefault((trial.model, trial.arm), trial)
    return list(trials_by_type.values())


def test_each_trial_type_runs_once_with_equal_steps(tmp_path, monkeypatch):
    trials = plan_trials(Trial(profile=TINY_PROFILE, directory=tmp_path, device="cpu"))
    names = [trial.name for trial in select_one_trial_per_type(trials)]
    options = {"profile": TINY_PROFILE, "only": names, "out": tmp_path, "workers": 1}
    summary = redcube.study("crosscheck", **options)
    assert len(summary.rows) == len(names)
    assert {f"ref film {treatment}" for treatment in COMPARISON_TREATMENTS} <= set(summary.rows)
    assert {"ref tbd crosscheck", "cogent nscl crosscheck"} <= set(summary.rows)
    assert {json.loads(file.read_text())["steps"] for file in summary.results.glob("*.json")} == {2}

    monkeypatch.setattr(
        "redcube.studies.study._run_trials", lambda *_: pytest.fail("a finished trial ran again")
    )
    assert redcube.study("crosscheck", **options) == summary
    with pytest.raises(RedcubeError, match="another profile"):
        redcube.study("crosscheck", profile=replace(TINY_PROFILE, steps=3), out=tmp_path)


def test_documented_table_matches_stored_results():
    stored_results = defaultdict(list)
    for file in (ROOT / "results" / "crosscheck").glob("*.json"):
        result = json.loads(file.read_text())
        stored_results[result["task"], result.get("model", "film"), result["arm"]].append(result)
    expected_rows = {
        row_key: (
            str(len(results)),
            *(f"{mean(result[key] for result in results):.3f}" for key in "AB"),
        )
        for row_key, results in stored_results.items()
    }
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"^\| `(.+?)` \| `(.+?)` \| `(.+?)` \| (\d) \| ([\d.]+).*? \| ([\d.]+)", page, re.M
    )
    assert {row[:3]: row[3:] for row in rows} == expected_rows != {}


def test_the_demo_reports_what_evaluate_measures(tmp_path, monkeypatch):
    def generate_small_dataset(task, **options):
        return redcube.generate(task, images=24, size="48x32", **options)

    monkeypatch.setattr("redcube.studies.demo.generate", generate_small_dataset)
    monkeypatch.setattr(
        "redcube.studies.demo.STEP_COUNTS", {"train": 3, "disco": 2, "crosscheck": 2}
    )
    result = redcube.demo(out=tmp_path)
    unseen = redcube.evaluate(tmp_path / "crosscheck", data=tmp_path / "data", split="unseen")
    assert result.adapted.test == unseen.accuracy
    assert Run(tmp_path / "disco").config["method"] == "disco"
    assert "crosscheck" in result.report.read_text(encoding="utf-8")
    assert redcube.demo(out=tmp_path) == result
