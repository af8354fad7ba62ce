"""Held-out rows never reach `train`, and each row gets the image of its own split."""

import base64
import json
from io import BytesIO
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from redcube.data.formats.exporting import export
from redcube.data.formats.importing import import_data
from redcube.data.store import Dataset
from redcube.utils.errors import RedcubeError


def encode_image(level):
    buffer = BytesIO()
    Image.new("L", (16, 16), level).save(buffer, "PNG")
    return buffer.getvalue()


def create_row(image, **cells):
    """Return a table row. An int `image` is an embedded image of that gray level."""
    if isinstance(image, int):
        image = base64.b64encode(encode_image(image)).decode()
    return {"image": image, "question": "Any?", "answer": "yes"} | cells


def create_workbook(title, row):
    workbook = openpyxl.Workbook()
    workbook.active.title = title
    workbook.active.append(list(row))
    workbook.active.append(list(row.values()))
    buffer = BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


@pytest.fixture
def import_files(tmp_path, monkeypatch):
    """Write `files` (an int is an image of that gray level), and import the relative `path`."""
    (tmp_path / "input").mkdir()
    monkeypatch.chdir(tmp_path / "input")

    def write_and_import(files, path=".", **options):
        for name, content in files.items():
            file = Path(name)
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, int | bytes):
                file.write_bytes(encode_image(content) if isinstance(content, int) else content)
            elif file.suffix == ".parquet":
                pq.write_table(pa.Table.from_pylist(content), file)
            else:
                file.write_text(content if isinstance(content, str) else json.dumps(content))
        return import_data(path, out=tmp_path / "out", size="16x16", **options)

    return write_and_import


def list_gray_levels(result):
    """Return the gray level of each question's image, by split."""
    return {
        split.name: [
            None if example.image is None else example.image[0, 0, 0]
            for example in split
            for _ in example.questions
        ]
        for split in Dataset(result.data)
    }


def list_questions(result, split="train"):
    return [question for example in Dataset(result.data)[split] for question in example.questions]


TRAIN_AND_TEST = {"train": [1], "test": [2]}
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: a.parquet}
  - {split: test, path: ["b*"]}
---
"""
ID_TABLE = "image_id,question\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"seen.parquet": 1, "unseen.parquet": 2}, {"seen": [1], "unseen": [2]}),
        ({"fit/0.parquet": 1, "other/0.parquet": 2}, {"fit": [1], "other": [2]}),
        ({"vqa-0.parquet": 1, "vqa-1.parquet": 2}, {"train": [1, 2]}),
        ({"train/a.parquet": 1, "train/b.parquet": 2}, {"train": [1, 2]}),
        ({"a.parquet": 1, "b.parquet": 2, "README.md": CARD}, TRAIN_AND_TEST),
        ({"test_easy.json": 1, "test_hard.json": 2}, {"test_easy": [1], "test_hard": [2]}),
        ({"train_all_questions.json": 1, "train.json": 2}, {"train_all": [1], "train": [2]}),
        ({"train/qa.json": 1, "ood/qa.json": 2}, {"train": [1], "ood": [2]}),
        ({"train_0_vqa.json": 1, "train_1_vqa.json": 2}, {"train": [1, 2]}),
        ({"fold1.parquet": 1, "fold2.parquet": 2}, {"fold1": [1], "fold2": [2]}),
        ({"train/a.json": 1, "train/ood.json": 2}, {"train": [1], "train_ood": [2]}),
        ({"holdout.json": 1}, {"holdout": [1]}),
    ],
)
def test_only_shards_are_merged(import_files, files, expected):
    tables = {
        name: [create_row(level, question_id=level)] if isinstance(level, int) else level
        for name, level in files.items()
    }
    assert list_gray_levels(import_files(tables)) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"stage": "train"}, {"stage": "Test"}, TRAIN_AND_TEST),
        ({"x": "train_v1"}, {"x": "test_v1"}, {"train_v1": [1], "test_v1": [2]}),
        ({"extra_info": {"split": "train"}}, {"extra_info": {"split": "test"}}, TRAIN_AND_TEST),
        ({"is_test": False}, {"is_test": True}, TRAIN_AND_TEST),
        ({"split": "train", "x": "train"}, {"split": "train", "x": "test"}, TRAIN_AND_TEST),
        ({"x": "seen"}, {"x": "unseen"}, {"seen": [1], "unseen": [2]}),
        ({"topic": "bus"}, {"topic": "test"}, {"train": [1, 2]}),
        ({"answer": "train"}, {"answer": "test"}, {"train": [1, 2]}),
    ],
)
def test_split_column_is_recognized_by_its_values(import_files, first, second, expected):
    rows = [create_row(1, **first), create_row(2, **second)]
    assert list_gray_levels(import_files({"qa.json": rows})) == expected


def test_constant_column_does_not_override_image_directories(import_files):
    rows = [create_row(name, split="train") for name in ("train/a.png", "test/b.png")]
    result = import_files({"qa.json": rows, "train/a.png": 1, "test/b.png": 2})
    assert list_gray_levels(result) == TRAIN_AND_TEST


def test_constant_column_does_not_override_the_filename(import_files):
    files = {"train.json": [create_row(1)], "test.json": [create_row(2, dataset="train")]}
    assert list_gray_levels(import_files(files)) == TRAIN_AND_TEST


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("test.json", {"split": "train"}, {"split": "val"}),
        ("qa.json", {"x": "train", "y": "test"}, {"x": "test", "y": "train"}),
    ],
)
def test_conflicting_splits_are_refused(import_files, name, first, second):
    with pytest.raises(RedcubeError, match="`columns` split="):
        import_files({name: [create_row(1, **first), create_row(2, **second)]})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("qa.json", {"test": [create_row(2)]}),
        ("train.json", {"info": {"split": "test"}, "questions": [create_row(2)]}),
        ("qa.json", {"dataset_type": "test", "data": [create_row(2)]}),
        ("qa.xlsx", create_workbook("test", create_row(2))),
    ],
    ids=["list key", "info", "dataset_type", "sheet"],
)
def test_split_declared_inside_the_file(import_files, name, content):
    assert list_gray_levels(import_files({name: content})) == {"test": [2]}


@pytest.mark.parametrize(
    ("directory", "first", "second", "expected"),
    [
        ("training_data", "train/a.png", "test/b.png", TRAIN_AND_TEST),
        ("vqa_eval", "train/a.png", "test/b.png", TRAIN_AND_TEST),
        ("vqa", "CLEVR_train_000000.png", "CLEVR_test_000000.png", TRAIN_AND_TEST),
        ("vqa", "images/train/a.png", "images/novel/b.png", {"train": [1], "novel": [2]}),
        ("vqa", "train_station.png", "eye_test.png", {"train": [1, 2]}),
        ("test", "train2014/a.png", "train2014/b.png", {"test": [1, 2]}),
    ],
)
def test_image_paths_give_the_split(import_files, directory, first, second, expected):
    files = {"qa.json": [create_row(first), create_row(second)], first: 1, second: 2}
    files = {f"{directory}/{name}": content for name, content in files.items()}
    assert list_gray_levels(import_files(files, directory)) == expected


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("test/v1/qa.json", None, "test"),
        ("test/photos/qa.json", None, "test"),
        ("holdout/qa.json", "holdout", "holdout"),
        ("dev/train.json", None, "train"),
        ("dev/clevr_train.parquet", None, "train"),
        ("dev/project/qa.json", None, "train"),
        ("dev/data/qa.json", "dev/data", "train"),
        ("vqa_eval/train.json", "vqa_eval", "train"),
    ],
)
def test_enclosing_directories(import_files, name, path, expected):
    assert list(import_files({name: [create_row(1)]}, path or name).splits) == [expected]


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ({"test.json": [create_row("a.png")], "images/a.png": 1, "test/a.png": 2}, ".", [2]),
        ({"test.json": [create_row("a.png")], "a.png": 1, "test/a.png": 2}, "test.json", [2]),
        ({"val.json": [create_row("a.png")], "train/a.png": 1, "validation/a.png": 2}, ".", [2]),
        ({"validation.json": [create_row("a.png")], "train/a.png": 1, "val/a.png": 2}, ".", [2]),
        ({"train.csv": ID_TABLE + "1,A?\n2,B?", "train/1.png": 1, "test/2.png": 2}, ".", [1, None]),
        ({"train.csv": ID_TABLE + "007,A?", "img_007.png": 7}, ".", [7]),
        ({"test.csv": ID_TABLE + "2,A?", "x_train_2.png": 1, "x_test_2.png": 2}, ".", [2]),
        ({"qa.json": [create_row(str([create_row(3)["image"]]))]}, ".", [3]),
    ],
)
def test_row_gets_the_image_of_its_split(import_files, files, path, expected):
    assert list(list_gray_levels(import_files(files, path)).values()) == [expected]


def test_image_of_another_split_is_refused(import_files):
    with pytest.raises(RedcubeError, match="belongs to another split"):
        import_files({"test.json": [create_row("sub/a.png")], "train/sub/a.png": 1})


CONVERSATION = [{"from": "human", "value": "Color?"}, {"from": "gpt", "value": "red"}]


@pytest.mark.parametrize(
    ("cells", "text", "answer", "ignored_columns"),
    [
        ({"answer": "['blue' 'red'\n \"it's\" 'red']"}, "Any?", "red", []),
        ({"options": "['red' 'blue']", "answer": 0}, "Any?\nA. red\nB. blue", "a", []),
        ({"options": ["7", "8"], "answer": 8}, "Any?\nA. 7\nB. 8", "8", []),
        ({"choices": ["3", "2", "1", "0"], "answer": 0}, "Any?", "0", ["choices"]),
        ({"choices": ["x", "y", "z"], "answer": 1}, "Any?", "1", ["choices"]),
        ({"options": "red|blue", "answer": "red"}, "Any?", "red", ["options"]),
        ({"a": 1, "b": 1, "answer": 2}, "Any?", "2", ["a", "b"]),
        ({"question": json.dumps(CONVERSATION), "answer": None}, "Color?", "red", []),
        ({"answer": -1}, "Any?", "-1", []),
    ],
)
def test_cells_are_decoded_or_reported(import_files, cells, text, answer, ignored_columns):
    result = import_files({"qa.json": [create_row(1, **cells)]})
    assert [(item.text, item.answer) for item in list_questions(result)] == [(text, answer)]
    assert result.columns[0].ignored_columns == ignored_columns


@pytest.mark.parametrize(("labels", "expected"), [([-1, -1], [None, None]), ([-1, 1], ["-1", "1"])])
def test_hidden_label_is_not_an_answer(import_files, labels, expected):
    rows = [{"image": encode_image(1), "question": "Any?", "label": label} for label in labels]
    assert [item.answer for item in list_questions(import_files({"qa.parquet": rows}))] == expected


def test_unique_index_replaces_duplicate_id(import_files):
    result = import_files({"qa.json": [create_row(1, id=7, index=index) for index in (100, 101)]})
    assert [question.id for question in list_questions(result)] == [100, 101]
    assert result.columns[0].ignored_columns == ["id"]


def test_unsupported_files_are_reported(import_files):
    names = ["test.csv.gz", "test.txt"]
    result = import_files(
        {"train.json": [create_row(1)], "README.txt": ""} | dict.fromkeys(names, "")
    )
    assert [file.ignored_file.name for file in result.ignored_files] == names


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/state.json": {"_split": "train"}, "train/data.arrow": b""}, "save_to_disk"),
        ({"qa.json": [create_row(1, question=["A?", "B?"])]}, "its own row"),
    ],
)
def test_unsupported_input_names_the_cause(import_files, files, message):
    with pytest.raises(RedcubeError, match=message):
        import_files(files)


def create_entry(index, **keys):
    """Return a CLEVR question about the image `x_INDEX.png`."""
    image = {"image_index": index, "image_filename": f"x_{index}.png"}
    return image | {"question": "Any?", "answer": "yes"} | keys


def create_questions(*entries, **header):
    return {"questions": list(entries)} | header


def create_scenes(*indices):
    cube = {"size": "large", "color": "red", "material": "metal", "shape": "cube"}
    return {"scenes": [create_entry(index, objects=[cube]) for index in indices]}


FLAT_IMAGES = {"images/x_1.png": 1, "images/x_2.png": 2, "scenes.json": create_scenes(1, 2)}


@pytest.mark.parametrize(
    ("first", "second", "keys"),
    [
        ("train", "ood", {}),
        ("train", "novel", {"split": "novel"}),
        ("train", "novel", {"split": "train"}),
        ("fit", "novel", {}),
        ("test_easy", "test_hard", {}),
    ],
)
def test_clevr_directories_are_separate_splits(import_files, first, second, keys):
    files = {}
    for level, name in enumerate((first, second), 1):
        files[f"{name}/images/x_0.png"] = level
        files[f"{name}/scenes.json"] = create_scenes(0)
        files[f"{name}/questions.json"] = create_questions(
            create_entry(0, **keys) if name == second else create_entry(0)
        )
    result = import_files(files)
    assert list_gray_levels(result) == {first: [1], second: [2]}
    assert all(split.scene(0) for split in Dataset(result.data))


@pytest.mark.parametrize(
    "files",
    [
        {"questions.json": [create_entry(1, split="train"), create_entry(2, split="holdout")]},
        {"CLEVR_train_questions.json": [create_entry(1), create_entry(2, split="holdout")]},
        {"train_questions.json": [create_entry(1)], "holdout_questions.json": [create_entry(2)]},
        {"train.json": [create_entry(1)], "other.json": [create_entry(2, split="holdout")]},
    ],
)
def test_clevr_entries_and_files_keep_their_own_split_names(import_files, files):
    files = {name: create_questions(*entries) for name, entries in files.items()}
    result = import_files(files | FLAT_IMAGES)
    assert list_gray_levels(result) == {"train": [1], "holdout": [2]}
    assert [[bool(example.scene) for example in split] for split in Dataset(result.data)] == [
        [True],
        [True],
    ]


@pytest.mark.parametrize("header", [{"info": {"split": "test"}}, {"dataset_type": "test"}])
def test_clevr_header_declares_the_split(import_files, header):
    questions = create_questions(create_entry(1, split="new"), create_entry(2), **header)
    assert list_gray_levels(import_files({"questions.json": questions} | FLAT_IMAGES)) == {
        "test": [1, 2]
    }


@pytest.mark.parametrize(
    ("name", "content"), [("val_questions.json", [create_entry(1)]), ("val.jsonl", create_entry(1))]
)
def test_bare_question_list_is_joined_with_scenes(import_files, name, content):
    result = import_files({name: content, "images/x_1.png": 1, "val_scenes.json": create_scenes(1)})
    assert list_gray_levels(result) == {"val": [1]}
    assert Dataset(result.data)["val"].scene(0)


def test_truncated_question_file_is_refused(import_files):
    truncated = json.dumps(create_questions(create_entry(1)))[:40]
    with pytest.raises(RedcubeError, match=r"val_questions\.json is not valid JSON"):
        import_files({"val_questions.json": truncated} | FLAT_IMAGES)


@pytest.mark.parametrize(
    ("columns", "answer", "ignored_columns"),
    [([], None, ["final_ans"]), (["answer=final_ans"], "no", [])],
)
def test_unknown_clevr_answer_key(import_files, columns, answer, ignored_columns):
    entry = create_entry(1, final_ans="no")
    del entry["answer"]
    result = import_files(
        {"questions.json": create_questions(entry)} | FLAT_IMAGES, columns=columns
    )
    assert list_questions(result)[0].answer == answer
    assert result.columns[0].ignored_columns == ignored_columns
    assert Dataset(result.data)["train"].scene(0)


@pytest.mark.parametrize(
    ("format_name", "name"),
    [("parquet", "test.parquet"), ("clevr", "questions/CLEVR_test_questions.json")],
)
def test_missing_file_of_an_export_is_reported(import_files, tmp_path, format_name, name):
    data = import_files({"train.json": [create_row(1)], "test.json": [create_row(2)]}).data
    export(data, format=format_name, out=tmp_path / "export")
    (tmp_path / "export" / name).unlink()
    result = import_data(tmp_path / "export", out=tmp_path / "again")
    assert [file.ignored_file for file in result.ignored_files] == [tmp_path / "export" / name]


@pytest.mark.parametrize(
    ("files", "world"),
    [
        ({"qa.json": [create_row(1)]}, "generic"),
        ({"questions.json": create_questions(create_entry(1))} | FLAT_IMAGES, "clevr"),
    ],
)
def test_only_clevr_format_has_the_clevr_world(import_files, files, world):
    assert Dataset(import_files(files).data).world == world
