"""Damaged data, run and GAN directories, and concurrent writers."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import redcube
from redcube import Dataset, RedcubeError
from redcube.data import generate as generation
from redcube.data import integrity
from redcube.gan.train import Gan
from redcube.storage.atomic import write_atomically, write_bytes

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1"


def generate_data(output_directory, seed=0):
    return redcube.generate(
        "clevr-ref", out=output_directory, images=8, size="24x16", seed=seed
    ).data


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return [generate_data(tmp_path_factory.mktemp("data"), seed) for seed in (0, 1)]


@pytest.fixture
def data(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "data")


def expect_error_naming(path):
    return pytest.raises(RedcubeError, match=re.escape(str(path)))


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 9)


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "deleted": Path.unlink,
    "truncated": truncate_file,
    "emptied": lambda path: path.write_bytes(b""),
    "overwritten": lambda path: path.write_bytes(b"[1]"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("filename", [*integrity.STORE_FILENAMES, "../manifest.json"])
def test_damaged_store_file_is_named(data, tmp_path, filename, damage):
    for directory in (data, shutil.copytree(FORMAT1 / "data/clevr", tmp_path / "format1")):
        path = (directory / "val" / filename).resolve()
        DAMAGES[damage](path)
        with expect_error_naming(path.name if path.suffix == ".json" else path):
            Dataset(directory)


@pytest.mark.parametrize("filename", integrity.STORE_FILENAMES)
def test_swapped_file_of_the_same_shape_is_named(data, originals, filename):
    assert Dataset(data)["val"].images.shape == Dataset(data)["test"].images.shape
    for source in (data / "test", originals[1] / "val"):
        shutil.copy(source / filename, data / "val")
        with expect_error_naming(data / "val" / filename):
            Dataset(data)
        with expect_error_naming(data / "val" / filename):
            generate_data(data)


@pytest.mark.parametrize("filename", integrity.STORE_FILENAMES)
def test_format1_file_of_another_shape_is_named(tmp_path, filename):
    data = shutil.copytree(FORMAT1 / "data/clevr", tmp_path / "data")
    shutil.copy(data / "train" / filename, data / "val")
    with expect_error_naming(data / "val" / filename):
        Dataset(data)


def test_check_verifies_the_bytes_that_opening_does_not_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "SAMPLE_BLOCK_BYTES", 16)
    path = generate_data(tmp_path) / "train/images.npy"
    flip_byte(path, 200)
    Dataset(tmp_path)
    with expect_error_naming(path):
        redcube.check(tmp_path)
    flip_byte(path, -1)
    with expect_error_naming(path):
        Dataset(tmp_path)


def test_check_verifies_a_format1_import(tmp_path):
    data = shutil.copytree(FORMAT1 / "data/imported", tmp_path / "data")
    assert not redcube.check(data).passed  # it has no programs
    flip_byte(data / "train/images.npy", -1)
    with pytest.raises(RedcubeError, match="changed after the import"):
        redcube.check(data)


def test_check_passes_only_if_every_answer_agrees(data):
    result = redcube.check(data)
    assert result.passed
    assert not replace(result, agree=result.agree - 1).passed


def test_resumed_generation_replaces_damaged_parts(originals, contents, tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generation, "finish_dataset", interrupt)
        generate_data(tmp_path)
    (tmp_path / "train/images.npy").unlink()
    truncate_file(tmp_path / "unseen/masks.npy")
    np.save(tmp_path / "val/images.npy", np.load(tmp_path / "test/images.npy"))
    truncate_file(tmp_path / "test/parts/questions-0.arrow")
    assert contents(generate_data(tmp_path)) == contents(originals[0])


@pytest.mark.parametrize(
    ("directory", "open_directory", "keys"),
    [
        (
            "data/clevr",
            Dataset,
            ["format", "finished", "splits", "image_size", "held_out", "schema"],
        ),
        (
            "runs/blind",
            lambda path: redcube.Run(path).load_predictor(),
            ["vocabulary", "image_size"],
        ),
        ("gan", Gan, ["config"]),
    ],
)
def test_missing_or_invalid_manifest_key_is_named(tmp_path, directory, open_directory, keys):
    path = shutil.copytree(FORMAT1 / directory, tmp_path / "copy") / "manifest.json"
    manifest = json.loads(path.read_text())
    for key in keys:
        without_key = {name: value for name, value in manifest.items() if name != key}
        for damaged in (without_key, manifest | {key: "x"}, manifest | {key: {"x": 1}}):
            path.write_text(json.dumps(damaged))
            with expect_error_naming(path):
                open_directory(path.parent)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("filename", ["history.json", "model.safetensors"])
def test_damaged_run_file_is_named(tmp_path, filename, damage):
    run = redcube.Run(shutil.copytree(FORMAT1 / "runs/blind", tmp_path / "run"))
    DAMAGES[damage](run.path / filename)
    with expect_error_naming(run.path / filename):
        assert run.history and run.load_predictor()


def test_damaged_checkpoint_is_named(tmp_path):
    run = shutil.copytree(FORMAT1 / "unfinished/train", tmp_path / "run")
    path = run / "checkpoint.safetensors"
    for content in (path.read_bytes()[:-9], (run / "model.safetensors").read_bytes()):
        path.write_bytes(content)
        with expect_error_naming(path):
            redcube.train(FORMAT1 / "data/clevr", out=run, model="blind", steps=4, resume=True)


def test_concurrent_writers_do_not_mix_their_rows(tmp_path):
    path = tmp_path / "rows.txt"
    with write_atomically(path) as first:
        first.write_text("first\n")
        with write_atomically(path) as second:
            second.write_text("second\n")
        assert path.read_text() == "second\n"
    assert path.read_text() == "first\n"
    assert list(tmp_path.iterdir()) == [path]


def test_next_writer_deletes_the_scratch_files_of_a_killed_writer(tmp_path):
    path = tmp_path / "rows.txt"
    script = (
        "import os, pathlib, sys\n"
        "from redcube.storage.atomic import write_atomically\n"
        "path = pathlib.Path(sys.argv[1])\n"
        "with write_atomically(path) as first, write_atomically(path) as second:\n"
        "    first.write_text('partial')\n"
        "    second.write_text('partial')\n"
        "    os._exit(0)\n"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert list(tmp_path.iterdir())
    write_bytes(path, b"complete")
    assert list(tmp_path.iterdir()) == [path]
