"""Registering adaptation methods, and setting, storing and resuming their hyperparameters."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import redcube
from redcube import AdaptationMethod, RedcubeError, Run, register_method
from redcube.adaptation.base import Estimate
from redcube.adaptation.registry import METHODS
from redcube.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
TOY_METHOD = Path(__file__).parents[2] / "examples" / "toy_method.py"
DATA = FIXTURES / "data/clevr"
START = FIXTURES / "runs/film"


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 4)
    monkeypatch.setattr(METHODS, "_entries", dict(METHODS))


@pytest.fixture
def adapt(tmp_path):
    defaults = {"unlabeled": f"{DATA}:test", "steps": 1, "batch_size": 4, "views": []}
    return lambda name="run", **options: redcube.adapt(
        START, out=tmp_path / name, **defaults | options
    )


def read_weights(run):
    return (run / "model.safetensors").read_bytes()


class CustomMethod(AdaptationMethod):
    name = "custom"
    SELECTION_METRIC = "score"
    EXTRA_METRICS = ("score",)

    @dataclass(frozen=True)
    class Config:
        best_step: int = 1
        bounds: tuple[float, float] = (0.0, 1.0)

    def compute_loss(self, step, rng):
        return self.compute_supervised_loss(rng)

    def add_final_metrics(self, history):
        return [entry | {"score": -abs(entry["step"] - self.config.best_step)} for entry in history]

    def estimate_accuracy(self, history, step):
        return Estimate(step / 10)


def test_toy_method_runs_from_the_command_line(tmp_path, monkeypatch, request, capsys):
    monkeypatch.setenv("REDCUBE_PLUGINS", str(TOY_METHOD))
    monkeypatch.setattr(METHODS, "_has_extensions", False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    request.addfinalizer(lambda: sys.modules.pop("toy_method", None))

    def run_command(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    options = ["--method", "self-training", "--unlabeled", f"{DATA}:test", "--steps", 2]
    runs = {power: tmp_path / f"power{power}" for power in (0, 4)}
    for power, run in runs.items():
        run_command("adapt", START, *options, "--out", run, "--config", f"confidence_power={power}")
        assert Run(run).config["method_config"] == {"confidence_power": power}
    assert len({read_weights(run) for run in (START, *runs.values())}) == 3

    monkeypatch.delenv("REDCUBE_PLUGINS")
    del METHODS._entries["self-training"]  # An adapted run opens without its method.
    scores = run_command("evaluate", runs[4], "--data", DATA)
    assert scores["questions"] == redcube.Dataset(DATA).manifest["splits"]["test"]["questions"]
    run_command("report", runs[4], "--data", DATA, "--out", tmp_path / "report.html")
    assert "adapted by self-training" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_custom_method_selects_by_its_metric_and_estimates_accuracy(adapt):
    assert register_method(CustomMethod) is CustomMethod
    options = {"method": "custom", "steps": 3, "config": {"best_step": 2}}
    result = adapt(**options)
    assert result.selected_step == 2
    assert result.estimated_accuracy == 0.2
    assert Run(result.run).config["method_config"] == {"best_step": 2, "bounds": [0, 1]}
    assert adapt(**options, resume=True) == result


@dataclass(frozen=True)
class ConfigWithoutDefault:
    weight: float


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (object, {"name": "new"}, "not a subclass of AdaptationMethod"),
        (AdaptationMethod, {"name": "new"}, "must override compute_loss"),
        (CustomMethod, {}, "must set the class attribute `name`"),
        (CustomMethod, {"name": "disco"}, "'disco' is built in"),
        (CustomMethod, {"name": "new", "Config": dict}, "Config must be a dataclass"),
        (CustomMethod, {"name": "new", "Config": ConfigWithoutDefault}, "weight must have a def"),
    ],
)
def test_invalid_method_is_rejected(base, attributes, message):
    with pytest.raises(RedcubeError, match=message):
        register_method(type("Invalid", (base,), attributes))
    assert "new" not in METHODS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "unknown"}, "crosscheck, disco"),
        ({"method": "disco", "select": "agreement"}, "disco cannot select by 'agreement'"),
        ({"method": "disco", "config": {"confidence_threshold": 0.5}}, "confidence_threshold"),
        ({"method": "fixmatch", "config": {"confidence_threshold": 2}}, "confidence_threshold 2"),
        ({"method": "tent", "weight_decay": -1}, "Invalid weight_decay -1"),
    ],
)
def test_invalid_option_is_rejected_before_any_output(adapt, tmp_path, options, message):
    with pytest.raises(RedcubeError, match=message):
        adapt(**options)
    assert not list(tmp_path.iterdir())


def test_fixmatch_threshold_changes_the_weights(adapt):
    runs = [
        adapt(str(threshold), method="fixmatch", config={"confidence_threshold": threshold}).run
        for threshold in (0, 1)
    ]
    assert read_weights(runs[0]) != read_weights(runs[1])
    assert Run(runs[1]).config["method_config"] == {"confidence_threshold": 1}


def test_tent_defaults_are_stored_only_in_the_optimization_config(adapt):
    config = Run(adapt(method="tent", config=["use_lr_schedule=true"]).run).config
    expected = {"optimizer": "adam", "rate": 1e-3, "weight_decay": 0, "decays": True}
    assert config["recipe"].items() >= expected.items()
    assert config["method_config"] == {}


@pytest.mark.parametrize("stored_entry", [{}, {"method_config": {}}])
@pytest.mark.parametrize("is_finished", [False, True])
def test_absent_method_config_means_the_defaults(
    adapt, tmp_path, stop_at, stored_entry, is_finished
):
    options = {"method": "fixmatch", "steps": 2, "resume": True}
    with stop_at(2 if is_finished else 1, expected=not is_finished):
        adapt(**options)
    path = tmp_path / "run/manifest.json"
    manifest = json.loads(path.read_text())
    assert manifest["config"].pop("method_config") == {"confidence_threshold": 0.95}
    manifest["config"] |= stored_entry
    path.write_text(json.dumps(manifest))

    with pytest.raises(RedcubeError, match="method_config"):
        adapt(**options, config={"confidence_threshold": 0.5})
    with stop_at(0, expected=False):
        assert adapt(**options).selected_step == 2


def test_resuming_with_defaults_is_rejected_after_an_override(adapt):
    adapt(method="fixmatch", config={"confidence_threshold": 0.5})
    with pytest.raises(RedcubeError, match=r"confidence_threshold: 0.5 is stored, 0.95 is"):
        adapt(method="fixmatch", resume=True)


def test_finished_format_1_run_is_accepted_by_resume(tmp_path):
    run = shutil.copytree(FIXTURES / "runs/adapted", tmp_path / "run")
    result = redcube.adapt(
        START, unlabeled=f"{DATA}:test", out=run, steps=1, select="last", resume=True
    )
    assert result.selected_step == 1
    assert read_weights(run) == read_weights(FIXTURES / "runs/adapted")
