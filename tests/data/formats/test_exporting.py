"""Export to the CLEVR, Parquet and HDF5 formats, and round trips through import."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from redcube.data.formats import h5 as h5_export
from redcube.data.formats.exporting import export
from redcube.data.formats.importing import import_data
from redcube.data.formats.parquet import writer as parquet_export
from redcube.data.generate import generate
from redcube.data.store import Dataset, Example, Question
from redcube.data.writer import SplitWriter, finish_dataset
from redcube.logic import Program
from redcube.storage.directories import lock_output_directory
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.task import ClevrTask
from redcube.worlds.task import combinations


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    task = ClevrTask(
        colors={"orange": [255, 110, 0]}, held_out=combinations(color="orange", material="metal")
    )
    output_directory = tmp_path_factory.mktemp("generated")
    return Dataset(generate(task, out=output_directory, images=6, size="48x32").data)


@pytest.fixture(scope="module")
def incomplete(generated, tmp_path_factory):
    """A dataset with missing fields, unsorted example ids and unsorted split names."""
    complete = generated["train"][0]
    program = Program.parse("scene filter_color[red] count scene count less_than")
    splits = {
        "z-last": [
            replace(complete, id=9, filename="../cats/é 1.jpg", questions=[]),
            replace(complete, id=2, image=None, mask=None),
            Example(id=4, filename="nothing.png"),
            Example(
                id=0, filename="a.png", image=complete.image, questions=[Question("Why?", id=77)]
            ),
        ],
        "empty": [],
        "a": [
            replace(complete, mask=None, questions=[Question("Few,  or not?", "no", program, 1)])
        ],
    }
    return write_dataset(tmp_path_factory.mktemp("incomplete"), splits, generated.image_size)


def write_dataset(output_directory, splits, image_size):
    sizes = {}
    with lock_output_directory(output_directory, "data", {}, resume=False):
        for name, examples in splits.items():
            writer = SplitWriter(output_directory / name, len(examples), image_size, has_masks=True)
            for rows in writer.allocate_parts():
                writer.write_part(rows, examples)
            sizes[name] = writer.finish_split()
        finish_dataset(output_directory, sizes, image_size=image_size, schema=None, world="generic")
    return Dataset(output_directory)


def serialize_dataset(data):
    def serialize_example(example):
        pixels = {"image": example.image, "mask": example.mask}
        return vars(example) | {key: np.asarray(value).tolist() for key, value in pixels.items()}

    splits = [(split.name, list(map(serialize_example, split))) for split in data]
    return data.image_size, data.schema, data.held_out, splits


@pytest.mark.parametrize("format", ["clevr", "parquet"])
@pytest.mark.parametrize("fixture", ["generated", "incomplete"])
def test_a_round_trip_is_lossless(request, fixture, format, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_export, "GROUP_BYTES", 100_000)
    data = request.getfixturevalue(fixture)
    files = export(data.path, format=format, out=tmp_path / "export").files
    assert all(file.exists() and file.suffix != ".png" for file in files)
    reimported = import_data(tmp_path / "export", out=tmp_path / "back")
    assert serialize_dataset(Dataset(reimported.data)) == serialize_dataset(data)


def read_exported_scenes(directory, split_name):
    if (path := directory / f"{split_name}.parquet").exists():
        rows = pq.read_table(path, columns=["image_index", "scene"]).to_pylist()
        return {row["image_index"]: json.loads(row["scene"]) for row in rows if row["scene"]}
    stored = json.loads((directory / f"scenes/CLEVR_{split_name}_scenes.json").read_text())
    return {scene["image_index"]: scene for scene in stored["scenes"]}


@pytest.mark.parametrize("format", ["clevr", "parquet"])
@pytest.mark.parametrize("size", ["96x64", "64x96"])
def test_pixel_coords_index_the_exported_image(format, size, tmp_path):
    data = generate("clevr-ref", out=tmp_path / "data", images=4, size=size).data
    export(data, format=format, out=tmp_path / "first")
    stretched = import_data(tmp_path / "first", out=tmp_path / "stretched", size="200x64").data
    export(stretched, format=format, out=tmp_path / "second")
    for original, name in ((data, "first"), (stretched, "second")):
        scenes = read_exported_scenes(tmp_path / name, "train")
        hits = [
            example.mask[item["pixel_coords"][1], item["pixel_coords"][0]] == index + 1
            for example in Dataset(original)["train"]
            for index, item in enumerate(scenes[example.id]["objects"])
        ]
        assert np.mean(hits) > 0.8  # another object can hide a center
        reimported = import_data(tmp_path / name, out=tmp_path / f"back-{name}").data
        assert serialize_dataset(Dataset(reimported)) == serialize_dataset(Dataset(original))


@pytest.mark.parametrize("format", ["clevr", "parquet"])
@pytest.mark.parametrize(
    ("file_size", "expected"),
    [((480, 320), [90, 60]), ((320, 240), [135, 80]), ((48, 32), [90, 60])],
)
def test_pixel_coords_of_imported_clevr_are_scaled(format, file_size, expected, tmp_path):
    item = {"size": "small", "color": "red", "material": "metal", "shape": "cube"}
    scene = {"image_index": 0, "image_filename": "CLEVR_val_000000.png"}
    scene["objects"] = [item | {"pixel_coords": [300, 200, 9.5]}]
    (tmp_path / "source/images/val").mkdir(parents=True)
    Image.new("RGB", file_size).save(tmp_path / "source/images/val" / scene["image_filename"])
    (tmp_path / "source/CLEVR_val_scenes.json").write_text(json.dumps({"scenes": [scene]}))
    data = import_data(tmp_path / "source", out=tmp_path / "data").data
    export(data, format=format, out=tmp_path / "export")
    [exported] = read_exported_scenes(tmp_path / "export", "val")[0]["objects"]
    assert exported["pixel_coords"] == [*expected, 9.5]
    reimported = import_data(tmp_path / "export", out=tmp_path / "back").data
    assert serialize_dataset(Dataset(reimported)) == serialize_dataset(Dataset(data))


def test_a_resized_mask_contains_only_object_labels(generated, tmp_path):
    export(generated.path, format="parquet", out=tmp_path / "export")
    reimported = import_data(
        tmp_path / "export" / "val.parquet", out=tmp_path / "back", size="96x64"
    )
    doubled = generated["val"].masks.repeat(2, axis=1).repeat(2, axis=2)
    assert list(reimported.splits) == ["val"]
    assert np.array_equal(Dataset(reimported.data)["val"].masks, doubled)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return pytest.importorskip("datasets")


def test_datasets_does_not_return_an_earlier_export_from_its_cache(generated, datasets, tmp_path):
    for answer in ("yes", "no"):
        example = replace(generated["train"][0], questions=[Question("Is it?", answer)])
        data = write_dataset(tmp_path / f"data-{answer}", {"test": [example]}, generated.image_size)
        output_directory = tmp_path / answer / "export"
        export(data.path, format="parquet", out=output_directory)
        loaded = datasets.load_dataset(str(output_directory), cache_dir=str(tmp_path / "cache"))
        assert list(loaded["test"]["solution"]) == [answer]


def test_source_ids_are_exported(generated, datasets, tmp_path):
    example = generated["train"][0]
    questions = [Question("Is it?", "no", source_id="q-7"), Question("Why?", "no")]
    splits = {"train": [example], "empty": [], "test": [replace(example, questions=questions)]}
    data = write_dataset(tmp_path / "data", splits, generated.image_size)
    export(data.path, format="parquet", out=tmp_path / "parquet")
    loaded = datasets.load_dataset(str(tmp_path / "parquet"), cache_dir=str(tmp_path / "cache"))
    assert list(loaded["test"]["source_id"]) == ["q-7", None]
    export(data.path, format="clevr", out=tmp_path / "clevr")
    stored = json.loads((tmp_path / "clevr/questions/CLEVR_test_questions.json").read_text())
    assert [entry.get("source_id") for entry in stored["questions"]] == ["q-7", None]


def test_parquet_round_trips_through_the_datasets_library(generated, datasets, tmp_path):
    export(generated.path, format="parquet", out=tmp_path / "export")
    loaded = datasets.load_dataset(str(tmp_path / "export"), cache_dir=str(tmp_path / "cache"))
    assert tuple(loaded) == generated.split_names
    example = generated["train"][5]
    row = loaded["train"][-1]
    question = example.questions[-1]
    assert np.array_equal(row["image"], example.image) and np.array_equal(row["mask"], example.mask)
    assert (row["problem"], row["solution"]) == (question.text, question.answer)
    assert (row["type"], row["question_index"]) == (question.program.question_type, question.id)
    assert Program.parse(row["program"]) == question.program
    assert json.loads(row["scene"])["objects"][0]["box"] == list(example.scene.objects[0].box)

    loaded["train"].select_columns(["image", "problem", "solution"]).to_parquet(
        tmp_path / "external.parquet"
    )
    reimported = Dataset(
        import_data(tmp_path / "external.parquet", out=tmp_path / "b", size="48x32").data
    )
    assert np.array_equal(reimported["train"].images, generated["train"].images)
    assert (
        reimported["train"].question_table["answer"] == generated["train"].question_table["answer"]
    )


def test_parquet_rows_that_were_shuffled_are_refused(generated, tmp_path):
    export(generated.path, format="parquet", out=tmp_path / "export")
    table = pq.read_table(tmp_path / "export" / "train.parquet")
    pq.write_table(table.take([0, len(table) - 1, 1]), tmp_path / "shuffled.parquet")
    with pytest.raises(RedcubeError, match="image_index 0 is used twice"):
        import_data(tmp_path / "shuffled.parquet", out=tmp_path / "back")


def decode_tokens(vocabulary, token_ids):
    tokens = {token_id: token for token, token_id in vocabulary.items()}
    return [tokens[token_id] for token_id in token_ids if token_id]


def test_h5_contains_every_question_and_image(generated, tmp_path, monkeypatch):
    monkeypatch.setattr(h5_export, "BLOCK_EXAMPLES", 4)
    export(generated.path, format="h5", out=tmp_path)
    vocab = json.loads((tmp_path / "vocab.json").read_text())
    split = generated["train"]
    questions = [question for example in split for question in example.questions]
    with h5py.File(tmp_path / "train_questions.h5") as file:
        assert file["questions"].dtype == np.int32 and file["answers"].dtype == np.int64
        assert list(file["image_idxs"]) == list(split.example_rows)
        assert list(file["question_families"]) == [question.family for question in questions]
        assert decode_tokens(vocab["answer_token_to_idx"], file["answers"]) == [
            question.answer for question in questions
        ]
        last_functions = [question.program.token for question in questions]
        assert decode_tokens(vocab["program_token_to_idx"], file["types"]) == last_functions
    with h5py.File(tmp_path / "train_features.h5") as file:
        assert file["features"].shape == (6, 3, 224, 224)
        expected = Image.fromarray(split.images[5]).resize((224, 224), Image.Resampling.BICUBIC)
        assert np.allclose(file["features"][5].transpose(1, 2, 0) * 255, expected, atol=1e-3)


def test_h5_tokens_follow_film(incomplete, tmp_path):
    export(incomplete.path, format="h5", out=tmp_path)
    vocab = json.loads((tmp_path / "vocab.json").read_text())
    assert list(vocab["question_token_to_idx"]) == [
        *("<NULL>", "<START>", "<END>", "<UNK>", "Why"),
        *("", ",", "Few", "not", "or"),
    ]
    with h5py.File(tmp_path / "a_questions.h5") as file:
        assert list(file["questions"][0]) == [1, 7, 6, 5, 9, 8, 2]
        assert " ".join(decode_tokens(vocab["program_token_to_idx"], file["programs"][0])) == (
            "<START> less_than count filter_color[red] scene count scene <END>"
        )
    with h5py.File(tmp_path / "z-last_questions.h5") as file:
        assert set(file) == {"questions", "image_idxs", "orig_idxs"}
        assert (list(file["image_idxs"]), list(file["orig_idxs"])) == ([1], [77])


def test_h5_has_no_placeholder_program_or_answer(generated, tmp_path):
    example = generated["train"][0]
    program = Program.parse("scene count")
    questions = [Question("A?", "1", program), Question("B?", None, program), Question("C?", "2")]
    splits = {"train": [replace(example, questions=questions)] * 2, "empty": []}
    data = write_dataset(tmp_path / "data", splits, generated.image_size)
    export(data.path, format="h5", out=tmp_path / "h5")
    vocab = json.loads((tmp_path / "h5/vocab.json").read_text())
    with h5py.File(tmp_path / "h5/train_questions.h5") as file:
        assert set(file) == {"questions", "image_idxs", "orig_idxs", "answers", "raw_programs"}
        assert decode_tokens(vocab["answer_token_to_idx"], file["answers"]) == ["1", "2", "1", "2"]
        assert list(file["image_idxs"]) == [0, 0, 1, 1]
        assert list(file["raw_programs"][:, 0]) == [1, 0, 1, 0]
    with h5py.File(tmp_path / "h5/train_questions_unanswered.h5") as file:
        assert set(file) == {"questions", "image_idxs", "orig_idxs", "programs", "types"}
        assert (list(file["image_idxs"]), list(file["orig_idxs"])) == ([0, 1], [1, 4])
    with h5py.File(tmp_path / "h5/empty_questions.h5") as file:
        assert len(file["questions"]) == len(file["image_idxs"]) == 0


def test_h5_hides_shapeworld_programs_from_films_reader(tmp_path):
    data = generate("shapeworld-relational", out=tmp_path / "data", images=2, size="32x32").data
    export(data, format="h5", out=tmp_path / "h5")
    with h5py.File(tmp_path / "h5/train_questions.h5") as file:
        assert "raw_programs" in file and "programs" not in file


def test_an_export_never_overwrites(generated, tmp_path):
    (tmp_path / "README.md").write_text("existing")
    with pytest.raises(RedcubeError, match="already holds"):
        export(generated.path, format="parquet", out=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing"]
