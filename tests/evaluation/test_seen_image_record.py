"""The record of seen images reports 0 only with proof, and is refused if it is malformed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import redcube
from redcube import Dataset, Run
from redcube.evaluation.seen_images import (
    SEEN_IMAGES_FILENAME,
    load_seen_images,
    record_seen_images,
)
from redcube.storage.records import DamagedFileError

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1"
CLEVR = FORMAT1 / "data/clevr"


def count_seen(run, data, split):
    result = redcube.evaluate(run, data=data, split=split)
    return result.images_seen_in_training, result.images_seen_in_adaptation


def import_photographs(directory, size, **images_by_split):
    directory.mkdir()
    table_path = directory / "questions.csv"
    with table_path.open("w") as table:
        print("split,image,question,answer", file=table)
        for split, images in images_by_split.items():
            for index, pixels in enumerate(images):
                filename = f"{split}-{index}.png"
                Image.fromarray(pixels).save(directory / filename)
                print(split, filename, "Is it noise?", "yes", sep=",", file=table)
    return redcube.import_data(table_path, out=directory / "data", size=size).data


def test_photographs_stored_at_another_size_are_never_reported_as_unseen(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, 100, 100, 3), dtype=np.uint8)
    splits = {"train": images[:4], "val": images[4:6], "test": images[2:6]}
    small = import_photographs(tmp_path / "small", "48x32", **splits)
    large = import_photographs(tmp_path / "large", "144x96", **splits)
    for trained_on, other in ((small, large), (large, small)):
        run = redcube.train(trained_on, out=trained_on.with_name("run"), model="blind", steps=1).run
        assert count_seen(run, trained_on, "test") == (2, 0)
        assert count_seen(run, trained_on, "val") == (0, 0)
        assert count_seen(run, other, "test") == (None, 0)


def test_a_zero_at_another_size_requires_scenes_on_both_sides(tmp_path):
    run = redcube.train(CLEVR, out=tmp_path / "run", model="blind", steps=1).run
    redcube.export(CLEVR, out=tmp_path / "export", format="clevr")
    resized = redcube.import_data(tmp_path / "export", out=tmp_path / "data", size="50x34").data
    options = {"method": "disco", "steps": 1, "select": "last"}
    pool = tmp_path / "export/images/unseen"
    adapted = redcube.adapt(run, unlabeled=pool, out=tmp_path / "adapted", **options).run
    assert count_seen(adapted, CLEVR, "unseen") == (0, 16)
    assert count_seen(adapted, resized, "unseen") == (0, None)
    without_scenes = import_photographs(
        tmp_path / "a", "50x34", test=Dataset(CLEVR)["train"].images
    )
    assert count_seen(run, without_scenes, "test") == (None, 0)


@pytest.mark.parametrize(
    "damage",
    [
        "weights",
        "truncation",
        {"training/fingerprints": np.zeros(3, np.float32)},
        {"training/image_sizes": np.ones(2, np.int64)},
        {"training/stored_sizes": np.zeros((1, 2), np.int64)},
        {"adaptation/is_complete": np.ones(2, bool)},
    ],
)
def test_a_malformed_record_is_one_damaged_file_error(damage, tmp_path):
    run = Run(shutil.copytree(FORMAT1 / "runs/blind", tmp_path / "run"))
    record_seen_images(run.path, (24, 16))
    path = run.path / SEEN_IMAGES_FILENAME
    if damage == "weights":
        shutil.copy(run.path / "model.safetensors", path)
    elif damage == "truncation":
        path.write_bytes(path.read_bytes()[:-5])
    else:
        save_file(load_file(path) | damage, path)
    with pytest.raises(DamagedFileError, match=SEEN_IMAGES_FILENAME):
        load_seen_images(run)
