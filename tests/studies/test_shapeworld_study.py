import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

import redcube
from redcube.adaptation.crosscheck.config import CrosscheckConfig
from redcube.storage.directories import read_json
from redcube.studies.shapeworld.claims import CLAIMS
from redcube.studies.shapeworld.design import (
    BROAD_MIXTURES,
    MULTI_SEED_EXPERIMENTS,
    NEGATION_TASK,
    SPATIAL_TASK,
    create_mixture,
    create_spatial_mixture,
    plan_trials,
)
from redcube.studies.shapeworld.results import ShapeWorldResults
from redcube.studies.shapeworld.summary import MODELS, PUBLISHED_ACCURACIES
from redcube.studies.trials import Profile, Trial

RESULTS_DIRECTORY = Path(__file__).parents[2] / "results" / "shapeworld"
TRIALS = plan_trials(Trial(profile=Profile(), directory=RESULTS_DIRECTORY, device="cpu"))


def select_one_trial_per_type():
    """Return one trial name per group of trials that differ only in their tasks."""
    names_by_type = {}
    for trial in TRIALS:
        experiment = trial.experiment
        trial_type = replace(
            experiment, tasks=len(experiment.tasks) > 1, weights=bool(experiment.weights)
        )
        names_by_type.setdefault(replace(trial_type, parent=bool(experiment.parent)), trial.name)
    return sorted(names_by_type.values())


def test_each_trial_type_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("redcube.models.layers.resnet.INPUT_SIZE", 32)
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 4)
    monkeypatch.setitem(CrosscheckConfig.__init__.__kwdefaults__, "caption_layouts", 2)
    monkeypatch.setattr("redcube.loaders.streaming.MAX_SAMPLE_IMAGES", 12)
    monkeypatch.setattr("redcube.loaders.streaming.VAL_IMAGES", 4)
    monkeypatch.setattr("redcube.studies.shapeworld.time_estimate.SAMPLE_IMAGE_COUNT", 4)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "resnet")
    profile = Profile(seeds=(1,), images=12, steps=1, encoder=str(tmp_path / "resnet"))
    names = select_one_trial_per_type()
    redcube.study("shapeworld", profile=profile, only=names, out=tmp_path, workers=1)
    for name in names:
        actual, expected = (
            read_json(directory / f"{name}.json")
            for directory in (tmp_path / RESULTS_DIRECTORY.name, RESULTS_DIRECTORY)
        )
        assert actual.keys() == expected.keys()
        assert actual["tasks"].keys() == expected["tasks"].keys()


def test_committed_tables_match_stored_results(tmp_path):
    assert {path.stem for path in RESULTS_DIRECTORY.glob("*.json")} == {
        trial.name for trial in TRIALS
    }
    shutil.copytree(
        RESULTS_DIRECTORY,
        tmp_path / RESULTS_DIRECTORY.name,
        ignore=shutil.ignore_patterns("work", "*.md"),
    )
    summary = redcube.study("shapeworld", only=[], out=tmp_path)
    assert summary.tables.read_bytes() == (RESULTS_DIRECTORY / "tables.md").read_bytes()
    assert list(summary.claims) == [f"S{number}" for number in range(1, 19)]
    assert "not run" not in summary.tables.read_text(encoding="utf-8")


def get_published_accuracies(experiment, task):
    """Return (validation, test) accuracies that are consistent with the paper."""
    failing_experiments = [
        create_mixture(SPATIAL_TASK, NEGATION_TASK),
        create_spatial_mixture(45),
        create_spatial_mixture(60),
        *BROAD_MIXTURES[3],
    ]
    if experiment.model == "blind":
        return 0.5, 0.5
    if experiment.stem:
        return (1, 1) if experiment.stem.endswith("control") else (0.68, 0.68)
    if len(experiment.tasks) > 1 or experiment.parent:
        is_at_chance = experiment in failing_experiments and task in ("relational", NEGATION_TASK)
        return (0.51, 0.51) if is_at_chance else (0.95, 0.95)
    if task in PUBLISHED_ACCURACIES and experiment.model in MODELS:
        return PUBLISHED_ACCURACIES[task][MODELS.index(experiment.model)]
    return (0.997, 0.997) if task.startswith("existential") else (0.55, 0.55)


def build_results(get_accuracies):
    def build_task_metrics(experiment, task):
        val, test = get_accuracies(experiment, task)
        early_accuracy = 0.7 if task == SPATIAL_TASK else val
        return {"val": val, "test": test, "curve": [0.5, early_accuracy, early_accuracy, val]}

    def build_result(experiment):
        tasks = {task: build_task_metrics(experiment, task) for task in experiment.tasks}
        return {"steps": [0, 10, 50, 100], "tasks": tasks}

    return ShapeWorldResults({trial: build_result(trial.experiment) for trial in TRIALS})


@pytest.mark.parametrize("name", CLAIMS)
def test_claim_holds_for_published_accuracies_and_fails_for_constant_ones(name):
    assert CLAIMS[name].check(build_results(get_published_accuracies))[0]
    assert not CLAIMS[name].check(build_results(create_constant_accuracies(blind_accuracy=0.5)))[0]


def create_constant_accuracies(blind_accuracy):
    return lambda experiment, task: (
        (blind_accuracy, blind_accuracy) if experiment.model == "blind" else (0.7, 0.7)
    )


PARTIAL_FAILURES = {
    "FiLM is worse on test": ("S8", lambda experiment, task: experiment.model == "film", 1, 0.5),
    "attention is at chance": (
        "S9",
        lambda experiment, task: experiment.model == "cnn-lstm-sa",
        0.5,
        0.5,
    ),
    "the balanced mixture is also at chance": (
        "S13",
        lambda experiment, task: experiment == MULTI_SEED_EXPERIMENTS[1],
        0.58,
        0.58,
    ),
    "pretraining has no effect": ("S18", lambda experiment, task: experiment.parent, 0.58, 0.58),
}


@pytest.mark.parametrize("case", PARTIAL_FAILURES)
def test_claim_fails_if_one_condition_fails(case):
    name, is_changed, *changed_accuracies = PARTIAL_FAILURES[case]

    def get_accuracies(experiment, task):
        return (
            changed_accuracies
            if is_changed(experiment, task)
            else get_published_accuracies(experiment, task)
        )

    assert not CLAIMS[name].check(build_results(get_accuracies))[0]


@pytest.mark.parametrize("name", ["S4", "S14"])
def test_chance_level_is_the_blind_model_accuracy(name):
    assert CLAIMS[name].check(build_results(create_constant_accuracies(blind_accuracy=0.65)))[0]
