"""The toy world and model in `examples/` go through every command, with no change to `src/`."""

import json
import os
import sys
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import redcube
from redcube.cli import main
from redcube.models.registry import MODELS
from redcube.utils.registry import Registry
from redcube.worlds.registry import WORLDS

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN_NAMES = ("toy_world", "toy_model")


@pytest.fixture
def plugins(monkeypatch):
    """Name the examples in REDCUBE_PLUGINS, and restore the registries afterwards."""
    paths = (str(EXAMPLES / f"{name}.py") for name in PLUGIN_NAMES)
    for registry in (MODELS, WORLDS):
        monkeypatch.setattr(registry, "_entries", dict(registry))
        monkeypatch.setattr(registry, "_has_extensions", False)
    monkeypatch.setenv("REDCUBE_PLUGINS", os.pathsep.join(paths))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in PLUGIN_NAMES:
        sys.modules.pop(name, None)


def test_crosscheck_raises_a_trained_models_accuracy_on_b(plugins, tmp_path, monkeypatch, capsys):
    def run_command(line):
        main([*line.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    run_command("generate symbols --out data")
    assert run_command("check data")["agree"] == 4 * 400 * 3
    assert run_command("train data --model gated --out base")["val"] == 1
    run_command("adapt base --unlabeled data:test --out adapted --steps 400")
    base, adapted = (
        run_command(f"evaluate {run} --data data --split unseen") for run in ("base", "adapted")
    )
    assert base["accuracy"] < 0.7
    assert adapted["accuracy"] > 0.95
    assert "adapted" in Path(run_command("report base adapted")["report"]).read_text("utf-8")


def test_a_registered_task_is_streamed_and_is_another_world(plugins, tiny_ref, tmp_path):
    run = redcube.train("symbols", out=tmp_path, model="gated", steps=2).run
    with pytest.raises(redcube.RedcubeError, match=r"trained on symbols data.*CLEVR"):
        redcube.evaluate(run, data=tiny_ref)


def test_entry_points_add_entries(plugins, monkeypatch):
    monkeypatch.delenv("REDCUBE_PLUGINS")
    monkeypatch.syspath_prepend(EXAMPLES)
    entry_point = EntryPoint("gated", "toy_model:SPEC", "redcube.models")
    monkeypatch.setattr(
        "redcube.utils.registry.entry_points",
        lambda group: [entry_point] if group == entry_point.group else [],
    )
    assert list(Registry("model", ["redcube.models.film:SPEC"])) == ["film", "gated"]


def test_a_built_in_name_cannot_be_replaced():
    with pytest.raises(redcube.RedcubeError, match="'film' is built in"):
        redcube.register_model(replace(MODELS["film"]))
