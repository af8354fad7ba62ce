"""Directories written by commit 2171e05 stay usable. Never regenerate `fixtures/format1`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import redcube

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
DATA_BY_RUN = {
    "film": "clevr",
    "cnn-lstm": "shapeworld",
    "cnn-lstm-sa": "shapeworld",
    "graph": "shapeworld",
    "tbd": "clevr",
    "nscl": "clevr",
    "blind": "clevr",
    "imported-blind": "imported",
    "adapted": "clevr",
}


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    """The expected outputs were computed without bfloat16."""
    monkeypatch.setattr("redcube.runtime.device.has_bfloat16", lambda device: False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("stored") / "format1")


@pytest.fixture(scope="module")
def expected():
    return load_file(FIXTURES / "expected.safetensors")


def compute_log_probabilities(run, data):
    split = redcube.Dataset(data)["val"]
    questions = [question for example in split for question in example.questions]
    predictor = redcube.Run(run).load_predictor("cpu")
    return predictor.predict_log_probs(split.images, split.example_rows, questions)


@pytest.mark.parametrize("name", ["clevr", "shapeworld", "imported"])
def test_stored_data_opens_with_every_example(root, name):
    data = redcube.Dataset(root / "data" / name)
    for split in data:
        examples, sizes = list(split), data.manifest["splits"][split.name]
        assert len(examples) == sizes["images"]
        assert sum(len(example.questions) for example in examples) == sizes["questions"]
        assert all(example.image.any() for example in examples)
        object_counts = [len(e.scene.objects) if e.scene else 0 for e in examples]
        assert split.object_counts.tolist() == object_counts


@pytest.mark.parametrize("name", ["clevr", "shapeworld"])
def test_stored_programs_give_the_stored_answers(root, name):
    result = redcube.check(root / "data" / name)
    assert result.agree == result.questions > 0


@pytest.mark.parametrize("name", DATA_BY_RUN)
def test_stored_run_gives_the_same_logits(root, expected, name):
    actual = compute_log_probabilities(root / "runs" / name, root / "data" / DATA_BY_RUN[name])
    torch.testing.assert_close(actual, expected[name], atol=1e-3, rtol=1e-3)


def test_stored_snapshots_open(root):
    run = redcube.Run(root / "runs/adapted")
    assert [entry["step"] for entry in run.history] == [0, 1]
    start = redcube.Run(root / "runs/film").load_predictor("cpu").model.state_dict()
    torch.testing.assert_close(run.load_predictor("cpu", step=0).model.state_dict(), start)


def test_stored_gan_gives_the_same_samples(root, expected):
    actual = redcube.Gan(root / "gan").sample(2)
    np.testing.assert_allclose(actual.astype(int), expected["gan"].int().numpy(), atol=1)


def test_unfinished_training_resumes_from_its_checkpoint(root, expected, stop_at):
    data, run = root / "data/clevr", root / "unfinished/train"
    with stop_at(0, expected=False):
        redcube.train(data, out=run, model="blind", steps=4, resume=True)
    actual = compute_log_probabilities(run, data)
    torch.testing.assert_close(actual, expected["resumed"], atol=1e-2, rtol=1e-2)


def test_unfinished_training_keeps_its_tokenizer(root, tmp_path):
    run = shutil.copytree(root / "runs/imported-blind", tmp_path / "run")
    expected_words = redcube.Run(run).vocabulary.words
    manifest = json.loads((run / "manifest.json").read_text())
    header = {key: manifest[key] for key in ("kind", "format", "redcube", "config")}
    (run / "manifest.json").write_text(json.dumps(header | {"finished": False}))
    redcube.train(root / "data/imported", out=run, model="blind", steps=3, resume=True)
    assert redcube.Run(run).vocabulary.words == expected_words
    assert "<" not in expected_words and "<" in redcube.vocabulary_of(root / "data/imported").words


def test_unfinished_adaptation_resumes_from_its_checkpoint(root, stop_at):
    run, unlabeled = root / "unfinished/adapt", f"{root}/data/clevr:test"
    with stop_at(0, expected=False):
        redcube.adapt(root / "runs/blind", unlabeled=unlabeled, out=run, steps=4, resume=True)
    assert [entry["step"] for entry in redcube.Run(run).history] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("name", "method"), [("film", "crosscheck"), ("adapted", "disco")])
def test_stored_run_adapts(root, tmp_path, name, method):
    run, unlabeled = root / "runs" / name, f"{root}/data/clevr:test"
    result = redcube.adapt(
        run, unlabeled=unlabeled, out=tmp_path, method=method, steps=1, select="last"
    )
    assert result.selected_step == 1
    weights = [(directory / "model.safetensors").read_bytes() for directory in (run, tmp_path)]
    assert weights[0] != weights[1]


def test_stored_run_initializes_training_and_is_reported(root, tmp_path):
    start = root / "runs/film"
    result = redcube.train(root / "data/clevr", out=tmp_path / "run", init=start, steps=1)
    assert redcube.Run(result.run).vocabulary == redcube.Run(start).vocabulary
    page = redcube.report(start, root / "runs/adapted", out=tmp_path / "report.html").report
    assert "adapted" in page.read_text(encoding="utf-8")
