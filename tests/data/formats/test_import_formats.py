"""Other projects' layouts, split detection and question ids."""

import base64
import json
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from redcube.data.check import check
from redcube.data.formats.clevr.render import render
from redcube.data.formats.importing import import_data
from redcube.data.formats.splits import find_file_split
from redcube.data.store import Dataset
from redcube.utils.errors import RedcubeError

CUBE = {"size": "large", "color": "red", "material": "metal", "shape": "cube"}
COUNT_RED = [
    {"type": "scene", "inputs": []},
    {"type": "filter_color", "inputs": [0], "value_inputs": ["red"]},
    {"type": "count", "inputs": [1]},
]
ROW = {"image": "a.png", "question": "Any?", "answer": "yes"}


def encode_image(level):
    buffer = BytesIO()
    Image.new("L", (16, 16), level).save(buffer, "PNG")
    return buffer.getvalue()


def create_scene(filename, index=0, **changes):
    objects = [CUBE | {"3d_coords": [0, 0, 0.7]} | changes]
    return {"image_index": index, "image_filename": filename, "objects": objects}


def create_questions(filename, index=0, **changes):
    question = {"question": "How many?", "answer": 1, "program": COUNT_RED, "question_index": 0}
    return {"questions": [{"image_index": index, "image_filename": filename} | question | changes]}


@pytest.fixture
def import_files(tmp_path):
    """Write `files` (an int is an image of that gray level), and import `path` among them."""

    def write_and_import(files, path="", **options):
        for name, content in files.items():
            file = tmp_path / "input" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, int):
                file.write_bytes(encode_image(content))
            elif file.suffix == ".parquet":
                table = content if isinstance(content, pa.Table) else pa.Table.from_pylist(content)
                pq.write_table(table, file)
            else:
                file.write_text(content if isinstance(content, str) else json.dumps(content))
        return import_data(tmp_path / "input" / path, out=tmp_path / "out", size="16x16", **options)

    return write_and_import


def summarize_splits(result):
    """Return (gray level, answer, user's id) for each question, by split."""
    return {
        split.name: [
            (
                None if example.image is None else example.image[0, 0, 0],
                question.answer,
                question.source_id or question.id,
            )
            for example in split
            for question in example.questions
        ]
        for split in Dataset(result.data)
    }


@pytest.mark.parametrize(
    "names",
    [
        ["clevr_train.csv", "clevr_test.csv", "clevr-valid.csv", "dev0.csv"],
        ["training/part-0.csv", "my_eval/part-0.csv", "a/val2014/b.csv"],
        ["data/train-00000-of-00001.csv", "data/test_hard-00000-of-00001.csv"],
        ["train.csv", "contest.csv", "medieval.csv", "testing 1.csv"],
    ],
)
def test_file_splits_match_datasets(tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("a\n1\n")
    splits = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path))
    expected = {
        file: str(split).replace("validation", "val") for split in splits for file in splits[split]
    }
    for path in (tmp_path / name for name in names):
        assert find_file_split(path.relative_to(tmp_path)) == expected.get(path.as_posix())


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("test/metadata.json", "test", "test"),
        ("Valid/metadata.json", "Valid/metadata.json", "val"),
        ("my_test/data/rows.json", "my_test/data/rows.json", "test"),
        ("train/clevrTest.json", "", "test"),
        ("Clevr_ValB/data/train-00000-of-00001.json", "Clevr_ValB", "valB"),
        ("train_val.json", "train_val.json", "val"),
        ("rows.json", "rows.json", "train"),
    ],
)
def test_evaluation_keyword_keeps_rows_out_of_train(import_files, name, path, expected):
    row = ROW | {"image": base64.b64encode(encode_image(1)).decode()}
    assert list(import_files({name: [row]}, path).splits) == [expected]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.json"])
@pytest.mark.parametrize("column", ["split", "Subset"])
def test_split_column_and_ids_are_kept(import_files, name, column):
    values = {9: "Train", 4: "valid", 7: "TEST", 2: "train"}
    rows = [ROW | {column: value, "question_id": key} for key, value in values.items()]
    assert summarize_splits(import_files({name: rows, "a.png": 1})) == {
        "train": [(1, "yes", 9), (1, "yes", 2)],
        "val": [(1, "yes", 4)],
        "test": [(1, "yes", 7)],
    }


def test_imagefolder_reads_each_directory_and_reports_other_files(import_files):
    result = import_files(
        {
            "train/metadata.csv": "file_name,question,ground_truth,source\na.png,Any?,2,web",
            "test/metadata.jsonl": ROW | {"split": "train"},
            "holdout/metadata.jsonl": ROW,
            "replies.jsonl": {"question_id": 0, "prediction": "2"},
            **{"train/a.png": 1, "test/a.png": 2, "holdout/a.png": 3},
        }
    )
    assert summarize_splits(result) == {
        "train": [(1, "2", 0)],
        "test": [(2, "yes", 0)],
        "holdout": [(3, "yes", 0)],
    }
    assert [file.ignored_file.name for file in result.ignored_files] == ["replies.jsonl"]
    assert ["source"] in [usage.ignored_columns for usage in result.columns]


def test_image_directories_decide_when_nothing_else_does(import_files):
    rows = [ROW | {"image": "train/a.png"}, ROW | {"image": "test/a.png"}]
    result = import_files({"rows.json": rows, "train/a.png": 1, "test/a.png": 2})
    assert summarize_splits(result) == {"train": [(1, "yes", 0)], "test": [(2, "yes", 0)]}


def test_column_overrides(import_files):
    files = {"rows.csv": "Photo,Caption,answer,Mine\na.png,Any?,no,yes", "a.png": 1}
    columns = {"image": "Photo", "question": "Caption"}
    with pytest.raises(RedcubeError, match="needs a column named typo"):
        import_files(files, columns=columns | {"answer": "typo"})
    result = import_files(files, columns=columns | {"answer": "Mine"})
    assert summarize_splits(result) == {"train": [(1, "yes", 0)]}


@pytest.mark.parametrize("path", ["", "v2_OpenEnded_mscoco_val2014_questions.json"])
def test_vqa_v2_joins_annotations(import_files, path):
    questions = [{"image_id": n, "question": "Any?", "question_id": 1000 * n} for n in (7, 8)]
    annotations = [
        {"image_id": n, "question_id": 1000 * n, "multiple_choice_answer": str(n)}
        for n in (9, 8, 7)
    ]
    files = {
        "v2_OpenEnded_mscoco_val2014_questions.json": {"questions": questions},
        "v2_mscoco_val2014_annotations.json": {"annotations": annotations},
        "val2014/COCO_val2014_000000000007.jpg": 7,
    }
    result = import_files(files, path)
    assert summarize_splits(result) == {"val": [(7, "7", 7000), (None, "8", 8000)]}
    assert (result.examples_without_image, result.ignored_annotations) == (1, 1)
    assert Dataset(result.data)["val"].ids.tolist() == [7, 8]


def test_gqa_keeps_leading_zeros(import_files):
    row = {"imageId": "n7", "question": "Any?", "answer": "no", "fullAnswer": "No, none."}
    name = "questions/testdev_balanced_questions.json"
    result = import_files({name: {"071": row, "71": row}, "images/n7.jpg": 7}, name)
    assert summarize_splits(result) == {"testdev": [(7, "no", "071"), (7, "no", "71")]}


def test_llava_turns_become_questions(import_files):
    texts = ["<image>\nHow many?", "2", "Any red?\n<image>", "No."]
    turns = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]
    rows = [
        {"id": "text", "conversations": turns[:2]},
        {"id": "x", "image": "coco/a.png", "conversations": turns},
    ]
    result = import_files({"llava.json": rows, "coco/a.png": 1})
    expected = [(None, "2", "text"), (1, "2", "x#1"), (1, "no", "x#2")]
    assert summarize_splits(result) == {"train": expected}
    assert [q.text for q in Dataset(result.data)["train"].questions(1)] == ["How many?", "Any red?"]


def test_vlmevalkit_options_and_shared_images(import_files):
    image = base64.b64encode(encode_image(5)).decode()
    lines = ["index\tquestion\tA\tB\tC\tanswer\timage", "9\tWhich café?\tx\ty\t\tB\t4"]
    result = import_files({"bench.tsv": "\n".join([*lines, f"4\tWhich?\t1\t2\t3\tC\t{image}"])})
    assert summarize_splits(result) == {"train": [(5, "b", 9), (5, "c", 4)]}
    assert Dataset(result.data)["train"].questions(0)[0].text == "Which café?\nA. x\nB. y"


def test_numeric_image_name_is_not_a_row_index(import_files):
    rows = "index,image,question\n0,1,Any?\n1,2,Any?"
    result = import_files({"rows.csv": rows, "1.png": 1, "2.png": 2})
    assert summarize_splits(result) == {"train": [(1, None, 0), (2, None, 1)]}


def test_class_labels_and_option_indices_are_decoded(import_files):
    image = {"bytes": encode_image(1), "path": None}
    features = {"info": {"features": {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    table = pa.Table.from_pylist([{"image": image, "problem": "Any?", "label": 1}])
    files = {
        "val.parquet": table.replace_schema_metadata({"huggingface": json.dumps(features)}),
        "test.parquet": [ROW | {"image": image, "choices": ["red", "blue"], "answer": 0}],
    }
    assert summarize_splits(import_files(files)) == {"val": [(1, "yes", 0)], "test": [(1, "a", 0)]}


def test_ns_cl_layout(import_files):
    files = {"val/vocab.json": {"idx2word": ["a"]}}
    for level, split in enumerate(("train", "val")):
        files |= {
            f"{split}/images/0.png": level,
            f"{split}/questions.json": create_questions("0.png"),
            f"{split}/scenes.json": {"scenes": [create_scene("0.png", color="Red")]},
            f"{split}/scenes-raw.json": {"scenes": [create_scene("0.png", color="blue")]},
        }
    result = import_files(files)
    assert summarize_splits(result) == {"train": [(0, "1", 0)], "val": [(1, "1", 0)]}
    assert check(result.data).agree == 2
    ignored = {file.ignored_file.name for file in result.ignored_files}
    assert ignored == {"scenes-raw.json", "vocab.json"}


@pytest.mark.parametrize("path", ["", "closure"])
def test_closure_has_one_split_per_file(import_files, path):
    image = "CLEVR_val_000003.png"
    names = ["and_mat_spa_val", "or_mat_test", "or_mat_val"]
    files = {f"closure/{name}.json": create_questions(image, 3, split="val") for name in names}
    files |= {
        f"images/val/{image}": 3,
        "scenes/CLEVR_val_scenes.json": {"scenes": [create_scene(image, 3)]},
    }
    result = import_files(files, path)
    splits = {name: rows for name, rows in summarize_splits(result).items() if rows}
    assert splits == {name: [(3, "1", 0)] for name in ("test", "and_mat_spa_val", "or_mat_val")}
    assert check(result.data).agree == 3


def test_super_clevr_is_divided_by_image_index(import_files):
    names = {index: f"superCLEVR_new_{index:06d}.png" for index in (1, 20_000, 25_000)}
    scenes = [create_scene(name, index, shape="road bike") for index, name in names.items()]
    questions = [create_questions(name, index)["questions"][0] for index, name in names.items()]
    files = {f"images/{name}": level for level, name in enumerate(names.values())}
    files["superCLEVR_scenes.json"] = {"scenes": scenes}
    files["superCLEVR_questions_30k.json"] = {"questions": questions}
    result = import_files(files)
    expected = {name: [(level, "1", 0)] for level, name in enumerate(("train", "val", "test"))}
    assert summarize_splits(result) == expected
    assert check(result.data).agree == 3


def test_per_image_scenes_with_invalid_optional_metadata(import_files, tmp_path):
    image = "CLEVR_val_000000.png"
    family = {"template_filename": "mine.json", "question_family_index": 3}
    files = {
        f"images/{image}": 1,
        "scenes/CLEVR_val_000000.json": create_scene(image, pixel_coords=[[1, 2, 3], [4, 5]]),
        "questions/my_benchmark.json": create_questions(image, **family),
    }
    result = import_files(files)
    assert summarize_splits(result) == {"val": [(1, "1", 0)]}
    assert (result.invalid_metadata, check(result.data).agree) == (2, 1)
    assert render(tmp_path / "input/scenes", out=tmp_path / "images", size="16x16").images == 1


def test_shapeworld_clevr_format(import_files):
    entry = create_questions("world_0.png", program=None)["questions"][0]
    captions = {"questions": [entry | {"answer": "true"}, entry | {"answer": "false"}]}
    names = ("train/captions.json", "train/captions1.json", "test/captions.json")
    result = import_files(dict.fromkeys(names, captions) | {"train/world_0.png": 1})
    assert summarize_splits(result) == {
        "train": [(1, "yes", 0), (1, "no", 1)],
        "test": [(None, "yes", 0), (None, "no", 1)],
    }
    assert Dataset(result.data).world == "shapeworld"


def test_shapeworld_array_beside_its_shard(import_files, tmp_path):
    (tmp_path / "input/test").mkdir(parents=True)
    np.save(tmp_path / "input/test/shard0-world.npy", np.ones((1, 16, 16, 3), np.float32))
    files = {"test/shard0/agreement.txt": "1.0", "test/shard0/caption.txt": "a shape is red ."}
    assert summarize_splits(import_files(files)) == {"test": [(255, "yes", 0)]}
