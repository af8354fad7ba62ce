import io
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import redcube
from redcube import Dataset, RedcubeError

IMAGES = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
TEXTS = ["there is a cross .", "a shape is red .", "there is a circle ."]


def write_shard(directory, images="bmp"):
    directory.mkdir(parents=True)
    (directory / "caption.txt").write_text("\n".join(TEXTS) + "\n")
    (directory / "agreement.txt").write_text("1.0\n0.0\n1.0\n")
    if images == "array":
        np.save(directory / "world.npy", (IMAGES + 0.5) / 255)
    elif images == "tiled":
        rows = [np.hstack(IMAGES[:2]), np.hstack([IMAGES[2], 0 * IMAGES[2]])]
        Image.fromarray(np.vstack(rows)).save(directory / "world.png")
    else:
        for index, image in enumerate(IMAGES):
            Image.fromarray(image).save(directory / f"world-{index}.{images}")
    return directory


def import_dataset(path):
    return Dataset(redcube.import_data(path, out=path.with_name("out")).data)


def assert_split_is_complete(split, shards=1):
    assert (split.images == np.concatenate([IMAGES] * shards)).all()
    actual = [(q.text, q.answer) for example in split for q in example.questions]
    assert actual == list(zip(TEXTS, ["yes", "no", "yes"], strict=True)) * shards


@pytest.mark.parametrize("images", ["bmp", "png", "tiled", "array"])
def test_every_image_storage_format_is_read(tmp_path, images):
    data = import_dataset(write_shard(tmp_path / "set", images))
    assert data.world == "shapeworld"
    assert_split_is_complete(data["train"])


@pytest.mark.parametrize("format_name", ["zip", "gztar", "bztar", "xztar"])
def test_splits_of_archived_shards_are_read_even_inside_an_archive(tmp_path, format_name):
    for name in ("train/shard0", "train/shard10", "validation/shard0"):
        directory = write_shard(tmp_path / "set" / "agreement" / "existential" / name)
        shutil.make_archive(directory, format_name, directory)
        shutil.rmtree(directory)
    data = import_dataset(
        Path(shutil.make_archive(tmp_path / "all", format_name, tmp_path / "set"))
    )
    assert data.split_names == ("train", "val")
    assert_split_is_complete(data["train"], shards=2)
    assert sorted(path.name for path in data.path.iterdir()) == ["manifest.json", "train", "val"]


def test_single_shard_keeps_its_split_and_a_table_has_precedence_over_archives(tmp_path):
    assert import_dataset(write_shard(tmp_path / "set" / "test" / "shard0")).split_names == (
        "test",
    )
    (write_shard(tmp_path / "own" / "train") / "part1.zip").write_text("not an archive")
    (tmp_path / "own" / "t.csv").write_text("image,question,answer\ntrain/world-0.bmp,Why?,no")
    assert import_dataset(tmp_path / "own").world == "generic"


def test_text_files_may_have_a_byte_order_mark_windows_line_ends_and_empty_rows(tmp_path):
    for file in write_shard(tmp_path / "set").glob("*.txt"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert_split_is_complete(import_dataset(tmp_path / "set")["train"])


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("caption.txt", "one .\n", "has 1 entries, but agreement.txt needs 3"),
        ("caption.txt", None, "has no caption.txt"),
        ("agreement.txt", "1.0\n0.5\n1.0", "scene 1: A label in agreement.txt is 1.0 or 0.0"),
        ("world-2.bmp", None, "has no image world-2"),
        ("world_model.json", '[{"entities": [{}]}, {}, {}]', "scene 0: 'color' is missing"),
        ("caption_model.json", "[", "not valid JSON"),
    ],
)
def test_invalid_shard_reports_the_cause_and_writes_nothing(tmp_path, file, content, message):
    path = write_shard(tmp_path / "set") / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(RedcubeError, match=message):
        import_dataset(tmp_path / "set")
    assert not (tmp_path / "out").exists()


def test_archive_path_traversal_and_excess_size_are_rejected(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../../../escaped"), io.BytesIO())
    with pytest.raises(RedcubeError, match="Cannot unpack"):
        import_dataset(tmp_path / "set.tar")
    assert not list(tmp_path.rglob("escaped"))
    shutil.make_archive(tmp_path / "big", "zip", write_shard(tmp_path / "set"))
    monkeypatch.setattr("redcube.data.formats.archives.MAX_BYTES", 1_000)
    with pytest.raises(RedcubeError, match="the limit"):
        import_dataset(tmp_path / "big.zip")


@pytest.mark.parametrize("format_name", ["clevr", "parquet"])
def test_export_round_trip_is_lossless(tmp_path, format_name):
    data = Dataset(redcube.generate("shapeworld-quantifiers", out=tmp_path / "a", images=4).data)
    redcube.export(data.path, format=format_name, out=tmp_path / "b")
    reimported = import_dataset(tmp_path / "b")
    assert (reimported.world, reimported.schema, reimported.held_out) == (
        data.world,
        data.schema,
        data.held_out,
    )
    for original, restored in zip(data["train"], reimported["train"], strict=True):
        assert (original.scene, original.questions) == (restored.scene, restored.questions)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(st.sampled_from(["png", "tiled", "array", "zip", "gztar"]), st.data(), st.binary(max_size=3))
def test_damaged_bytes_never_crash(tmp_path_factory, format_name, data, replacement):
    source = tmp_path_factory.mktemp("damaged") / "set"
    files = sorted(
        write_shard(source, "png" if format_name in ("zip", "gztar") else format_name).iterdir()
    )
    if format_name in ("zip", "gztar"):
        files = [source := Path(shutil.make_archive(source, format_name, source))]
    file = files[data.draw(st.integers(0, len(files) - 1))]
    content = file.read_bytes()
    offset = data.draw(st.integers(0, 999)) * len(content) // 1000
    file.write_bytes(
        content[:offset]
        + replacement
        + (content[offset + len(replacement) :] if replacement else b"")
    )
    with suppress(RedcubeError):
        assert len(import_dataset(source)["train"])
