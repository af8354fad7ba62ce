"""Images that a run has seen are counted, kept out of validation, and of the run's world."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import redcube
from redcube import Dataset, RedcubeError, Run
from redcube.evaluation.seen_images import SEEN_IMAGES_FILENAME
from redcube.inference.world_matching import require_matching_world
from redcube.loaders import prefetch as feeder
from redcube.loaders.labeled import TrainingData
from redcube.loaders.mixture import open_training_data

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1"
CLEVR, SHAPEWORLD = FORMAT1 / "data/clevr", FORMAT1 / "data/shapeworld"


@pytest.fixture(autouse=True)
def single_measurement(monkeypatch):
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 1)


def train_blind(data, output_directory, **options):
    return redcube.train(data, out=output_directory, model="blind", steps=1, **options)


def count_seen(run, data, split):
    result = redcube.evaluate(run, data=data, split=split)
    return result.images_seen_in_training, result.images_seen_in_adaptation


def import_images(directory, size="16x16", **images_by_split):
    directory.mkdir()
    rows = ["image,question,answer,split"]
    for split, images in images_by_split.items():
        for index, image in enumerate(images):
            Image.fromarray(image).save(directory / f"{split}{index}.png")
            rows.append(f"{split}{index}.png,Is it bright?,yes,{split}")
    (directory / "table.csv").write_text("\n".join(rows))
    return redcube.import_data(directory / "table.csv", out=directory / "data", size=size).data


def create_noise(count, side=16):
    return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def get_contents(labeled):
    return {labeled.images[row].tobytes() for row in labeled.rows}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_blind(CLEVR, tmp_path_factory.mktemp("run")).run


def test_only_the_training_images_count_as_seen(run):
    counts = [count_seen(run, CLEVR, split) for split in ("train", "val", "unseen")]
    assert counts == [(16, 0), (0, 0), (0, 0)]


def test_copies_are_recognized_under_another_split_and_size(run, tmp_path):
    images = np.concatenate([Dataset(CLEVR)["train"].images[:3], Dataset(CLEVR)["val"].images])
    enlarged = images.repeat(2, axis=1).repeat(2, axis=2)
    assert count_seen(run, import_images(tmp_path / "a", "48x32", test=enlarged), "test") == (3, 0)


def test_scenes_are_recognized_at_another_size_and_after_export(run, tmp_path):
    data = redcube.generate("clevr-onehop", out=tmp_path / "data", images=20, size="30x20").data
    redcube.export(data, out=tmp_path / "export", format="clevr")
    imported = redcube.import_data(tmp_path / "export", out=tmp_path / "imported").data
    assert count_seen(run, data, "train") == count_seen(run, imported, "train") == (16, 0)


def test_pretraining_init_and_mixes_are_inherited(tmp_path):
    (tmp_path / "pool").mkdir()
    for index, image in enumerate(Dataset(CLEVR)["unseen"].images[:5]):
        Image.fromarray(image).save(tmp_path / f"pool/{index}.png")
    start = redcube.pretrain(CLEVR, unlabeled=tmp_path / "pool", out=tmp_path / "0", steps=1).run
    assert count_seen(start, CLEVR, "train") == (0, 0)
    mixed = redcube.train([CLEVR, SHAPEWORLD], init=start, out=tmp_path / "1", steps=1).run
    last = redcube.train(CLEVR, init=mixed, out=tmp_path / "2", steps=1).run
    assert count_seen(last, CLEVR, "unseen") == (0, 5)
    assert count_seen(last, SHAPEWORLD, "train") == (12, None)
    assert count_seen(last, SHAPEWORLD, "test") == (0, None)


def test_a_run_adapted_twice_has_seen_both_pools(run, tmp_path):
    for split in ("test", "unseen"):
        options = {"method": "disco", "steps": 1, "select": "last"}
        run = redcube.adapt(run, unlabeled=f"{CLEVR}:{split}", out=tmp_path / split, **options).run
    counts = [count_seen(run, CLEVR, split) for split in ("train", "val", "test", "unseen")]
    assert counts == [(16, 0), (0, 0), (0, 4), (0, 16)]


@pytest.mark.parametrize(("model", "expected_count"), [("blind", 0), ("nscl", 10)])
def test_only_a_detector_sees_the_stored_examples_of_a_stream(
    model, expected_count, tmp_path, monkeypatch
):
    monkeypatch.setattr("redcube.loaders.streaming.MAX_SAMPLE_IMAGES", 10)
    monkeypatch.setattr("redcube.loaders.streaming.VAL_IMAGES", 2)
    indices, order = [], feeder.ExamplePrefetcher.request_batch

    def record_order(self, name, requested):
        indices.extend(requested)
        return order(self, name, requested)

    monkeypatch.setattr(feeder.ExamplePrefetcher, "request_batch", record_order)
    streamed = redcube.train("clevr-ref", out=tmp_path, model=model, steps=1).run
    assert min(indices) >= 16
    assert count_seen(streamed, CLEVR, "train") == (expected_count, 0)


def test_a_run_without_a_record_reports_what_its_config_proves(tmp_path):
    assert count_seen(FORMAT1 / "runs/blind", CLEVR, "train") == (16, 0)
    assert count_seen(FORMAT1 / "runs/blind", CLEVR, "test") == (0, 0)
    assert count_seen(FORMAT1 / "runs/adapted", CLEVR, "test") == (None, 4)
    assert count_seen(FORMAT1 / "runs/adapted", CLEVR, "unseen") == (None, None)
    data = import_images(tmp_path / "a", train=create_noise(4), val=create_noise(5)[4:])
    orphan = train_blind(data, tmp_path / "orphan").run
    (orphan / SEEN_IMAGES_FILENAME).unlink()
    shutil.rmtree(data)
    child = train_blind(CLEVR, tmp_path / "child", init=orphan).run
    assert count_seen(orphan, CLEVR, "test") == count_seen(child, CLEVR, "test") == (None, 0)


def test_the_report_labels_seen_and_unknown_images(run, tmp_path):
    def create_page(source, split):
        page = redcube.report(source, split=split, out=tmp_path / "page.html").report
        return page.read_text(encoding="utf-8")

    assert "was trained on 16 of the 16 images of B (train)" in create_page(run, "train")
    assert "seen images" not in create_page(run, "test")
    page = create_page(FORMAT1 / "runs/adapted", "test")
    assert "was adapted on 4 of the 4 images of B (test)" in page
    assert "unknown whether adapted has seen the images of A (val)" in page


def test_images_shared_with_train_are_left_out_of_val_and_counted(tmp_path):
    images = create_noise(12)
    data = import_images(tmp_path / "a", train=images[:10], val=images[7:])
    assert get_contents(TrainingData(data).val) == {image.tobytes() for image in images[10:]}
    assert train_blind(data, tmp_path / "run").excluded_val_images == 3


@pytest.mark.parametrize(
    ("train_rows", "val_rows"),
    [([*range(30), *range(0, 30, 3)], []), ([*range(10)] * 4, []), (range(20), range(5))],
)
def test_held_out_images_have_no_copy_in_training(train_rows, val_rows, tmp_path):
    images = create_noise(30)
    splits = {"train": images[list(train_rows)], "val": images[list(val_rows)]}
    source = TrainingData(import_images(tmp_path / "a", **splits))
    assert get_contents(source.val)
    assert get_contents(source.val).isdisjoint(get_contents(source.train))
    assert len(source.train.rows) + len(source.val.rows) == len(train_rows)


def test_the_held_out_tenth_of_distinct_images_is_unchanged(tmp_path):
    source = TrainingData(import_images(tmp_path / "a", train=create_noise(30)))
    assert source.val.rows.tolist() == sorted(np.random.default_rng(0).permutation(30)[:3])
    assert source.excluded_val_image_count == 0


def test_a_mix_does_not_validate_on_the_training_images_of_another_part(tmp_path):
    images = create_noise(12)
    first = import_images(tmp_path / "a", train=images[:4], val=images[4:8])
    second = import_images(tmp_path / "b", train=images[5:10], val=images[10:])
    with open_training_data([first, second], seed=0) as source:
        assert get_contents(source.components[str(first)].val) == {images[4].tobytes()}
        assert source.excluded_val_image_count == 3


@pytest.mark.parametrize(("name", "data"), [("film", SHAPEWORLD), ("cnn-lstm", CLEVR)])
def test_data_of_the_other_world_is_refused(name, data, tmp_path):
    stored = FORMAT1 / "runs" / name
    for command in (
        lambda: redcube.evaluate(stored, data=data),
        lambda: redcube.predict(stored, data=data, out=tmp_path / "answers.csv"),
        lambda: redcube.report(stored, data=data, out=tmp_path / "page.html"),
        lambda: redcube.train(data, init=stored, out=tmp_path / "run"),
    ):
        with pytest.raises(RedcubeError, match="same world"):
            command()
    assert not list(tmp_path.iterdir())


def test_photographs_belong_to_neither_world_and_imported_clevr_does(tmp_path):
    shapeworld_run = Run(FORMAT1 / "runs/graph")
    require_matching_world(shapeworld_run, Dataset(FORMAT1 / "data/imported"))
    require_matching_world(Run(FORMAT1 / "runs/imported-blind"), Dataset(SHAPEWORLD))
    redcube.export(CLEVR, out=tmp_path / "export", format="clevr")
    imported = redcube.import_data(tmp_path / "export", out=tmp_path / "data").data
    with pytest.raises(RedcubeError, match="is CLEVR data"):
        require_matching_world(shapeworld_run, Dataset(imported))
    with pytest.raises(RedcubeError, match="trained on CLEVR"):
        require_matching_world(
            Run(train_blind(imported, tmp_path / "run").run), Dataset(SHAPEWORLD)
        )
