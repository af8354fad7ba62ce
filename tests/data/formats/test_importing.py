import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from redcube.data.check import CheckCounts, Disagreement, check
from redcube.data.clevr_format import parse_clevr_program
from redcube.data.formats.exporting import export
from redcube.data.formats.h5 import TOKENIZERS
from redcube.data.formats.importing import import_data
from redcube.data.formats.pixel_coords import restore_pixel_coords
from redcube.data.store import Dataset
from redcube.data.writer import SplitSize
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.task import COGENT

fuzz = settings(max_examples=60, deadline=None, derandomize=True, database=None)
any_text = st.text(st.characters(), max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=2),
    max_leaves=4,
)

TABLE = """image,question,answer
a.png,"Is it red, or not?",Yes
b.png,How many?,3
a.png,How many?,3.0
"""
EXPECTED_QUESTIONS = [
    ("a.png", "Is it red, or not?", "yes", 0),
    ("a.png", "How many?", "3", 2),
    ("b.png", "How many?", "3", 1),
]


def create_png(shade, size=(40, 20)):
    encoded = io.BytesIO()
    Image.new("RGB", size, (shade, 0, 0)).save(encoded, "PNG")
    return encoded.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, bytes | str):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_table(directory, content, name="table.csv"):
    write_file(directory / "a.png", create_png(10))
    write_file(directory / "images" / "b.png", create_png(20))
    return write_file(directory / name, content)


def create_clevr_lists(split):
    """The lists of a CLEVR directory with one image, whose one question has the answer 1."""
    image = {"image_index": 7, "image_filename": f"CLEVR_{split}_000007.png"}
    cube = {"size": "large", "color": "red", "material": "metal", "shape": "cube"}
    program = [
        {"function": "scene", "inputs": [], "value_inputs": []},
        {"type": "filter_color", "inputs": [0], "side_inputs": ["red"]},
        {"function": "count", "inputs": [1], "value_inputs": []},
    ]
    question = {"question": "How many red things?", "answer": 1, "program": program}
    family = {"template_filename": "zero_hop.json", "question_family_index": 0}
    objects = [cube | {"3d_coords": [0, 0, 0.7]}]
    return {
        "scenes": [image | {"objects": objects, "relationships": {"left": [[]]}}],
        "questions": [image | question | family | {"question_index": 5}],
    }


def write_clevr(directory, split="val", lists=None):
    write_file(directory / "images" / split / f"CLEVR_{split}_000007.png", create_png(7))
    for list_key, entries in (lists or create_clevr_lists(split)).items():
        write_file(directory / list_key / f"CLEVR_{split}_{list_key}.json", {list_key: entries})
    return directory


def list_questions(data, split="train"):
    return [
        (example.filename, question.text, question.answer, question.id)
        for example in Dataset(data)[split]
        for question in example.questions
    ]


@pytest.fixture(scope="module")
def real_import(real_clevr, tmp_path_factory):
    return import_data(real_clevr, out=tmp_path_factory.mktemp("real"))


def test_every_real_answer_is_confirmed(real_import):
    assert real_import.splits == {"train": SplitSize(100, 1000), "val": SplitSize(12, 1400)}
    result = check(real_import.data)
    assert (result.questions, result.agree, result.unchecked) == (2400, 2400, 0)
    assert result.splits["val"] == CheckCounts(1400, 1400, 0)


def test_real_images_stay_with_their_scenes(real_import, real_clevr):
    data = Dataset(real_import.data)
    assert data.image_size == (144, 96) and not data.held_out
    assert data["val"].ids[data["val"].has_image].tolist() == [3, *range(10, 20), 43]
    example = data["train"][57]
    original = Image.open(real_clevr / "images" / "train" / f"CLEVR_train_{example.id:06d}.png")
    expected = original.convert("RGB").resize((144, 96), Image.Resampling.BOX)
    assert np.array_equal(example.image, expected)


def test_real_files_round_trip_through_export(real_import, real_clevr, tmp_path):
    export(real_import.data, format="clevr", out=tmp_path)

    def read_original_and_export(split, list_key):
        name = f"{list_key}/CLEVR_{split}_{list_key}.json"
        return [json.loads((root / name).read_text())[list_key] for root in (real_clevr, tmp_path)]

    for original, exported in zip(*read_original_and_export("val", "scenes"), strict=True):
        assert exported.pop("setting") == {"source_image_size": [480, 320]}
        exported["objects"] = list(map(restore_pixel_coords, exported["objects"]))
        assert exported == original
    for original, exported in zip(*read_original_and_export("val", "questions"), strict=True):
        assert parse_clevr_program(exported.pop("program")) == parse_clevr_program(
            original.pop("program")
        )
        assert exported == original
    for original, exported in zip(*read_original_and_export("train", "questions"), strict=True):
        if original["template_filename"] == "one_hop.json":
            assert exported["question_family_index"] == 72 + original["question_family_index"]


def test_real_questions_give_the_published_vocabulary_sizes(real_import):
    questions = [
        question for example in Dataset(real_import.data)["val"] for question in example.questions
    ]
    for field, size in (("question", 93), ("program", 44)):
        tokens = {token for question in questions for token in TOKENIZERS[field](question)}
        assert len(tokens | {"<NULL>", "<UNK>"}) == size


def test_cogent_keeps_its_names_and_its_unlabeled_splits(tmp_path):
    for split in ("valB", "trainA"):
        write_clevr(tmp_path / "in", split)
    entry = {"image_index": 7, "image_filename": "CLEVR_testA_000007.png", "question": "What?"}
    write_clevr(tmp_path / "in", "testA", {"questions": [entry]})
    write_file(tmp_path / "in/images/testB/CLEVR_testB_000003.png", create_png(3))
    summary = import_data(tmp_path / "in", out=tmp_path / "out")
    assert list(summary.splits) == ["trainA", "valB", "testA", "testB"]
    assert summary.splits["testB"] == SplitSize(1, 0)
    assert Dataset(summary.data).held_out == COGENT
    assert check(summary.data).splits["testA"] == CheckCounts(0, 0, 1)


def test_public_generator_directory_is_imported(tmp_path):
    lists = create_clevr_lists("new")
    lists["scenes"][0]["objects"][0]["color"] = "pink"
    for list_key, entries in lists.items():
        write_file(tmp_path / "in" / f"CLEVR_{list_key}.json", {list_key: entries})
    write_file(tmp_path / "in/images/CLEVR_new_000007.png", create_png(7))
    summary = import_data(tmp_path / "in", out=tmp_path / "out")
    assert summary.splits == {"train": SplitSize(1, 1)}
    assert Dataset(summary.data).schema.attributes["color"][-1] == "pink"
    assert check(summary.data).disagreements == [
        Disagreement("train", 5, "CLEVR_new_000007.png", "How many red things?", "1", "0")
    ]


def test_clevr_humans_beside_the_release(tmp_path):
    write_clevr(tmp_path / "CLEVR_v1.0")
    write_file(tmp_path / "CLEVR_v1.0/images/val/CLEVR_val_000008.png", create_png(8))
    entry = {"image_index": 7, "image_filename": "CLEVR_val_000007.png", "question": "Any dice?"}
    write_file(tmp_path / "humans/CLEVR-Humans-val.json", {"questions": [entry | {"answer": True}]})
    summary = import_data(tmp_path / "humans", out=tmp_path / "out")
    assert summary.splits == {"val": SplitSize(1, 1)}
    assert list_questions(summary.data, "val") == [("CLEVR_val_000007.png", "Any dice?", "yes", 0)]
    assert Dataset(summary.data)["val"].scene(0)


def create_exponential_program(levels):
    """A short list of nodes whose tree has 2**levels of them."""
    unions = [{"function": "union", "inputs": [level, level]} for level in range(levels)]
    return [{"function": "scene", "inputs": []}, *unions]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_filename": "other.png"}, "image_index 7 is both"),
        ({"image_index": -1}, r"questions\[1\]: The image_index"),
        ({"question": " "}, "question is empty"),
        ({"question": "why " * 1000}, "limit is 2,000"),
        ({"question_index": 5}, "question_index 5 is used twice"),
    ],
)
def test_a_bad_clevr_question_is_named(tmp_path, change, message):
    lists = create_clevr_lists("val")
    lists["questions"].append(lists["questions"][0] | {"question_index": 6} | change)
    with pytest.raises(RedcubeError, match=message):
        import_data(write_clevr(tmp_path / "in", "val", lists), out=tmp_path / "out")


@pytest.mark.parametrize(
    "program",
    [
        create_exponential_program(0),
        create_exponential_program(60),
        [{"function": "count", "inputs": [-1]}],
        [*create_exponential_program(0), {"function": "subtraction", "inputs": [0, 0]}],
        "scene filter_partname[wheel] count",
        "scene filter_shape[car] count",
    ],
)
def test_unsupported_program_is_counted_and_its_question_kept(tmp_path, program):
    lists = create_clevr_lists("val")
    lists["questions"].append(lists["questions"][0] | {"question_index": 6, "program": program})
    result = import_data(write_clevr(tmp_path / "in", "val", lists), out=tmp_path / "out")
    supported, unsupported = Dataset(result.data)["val"].questions(0)
    assert supported.program and (unsupported.program, unsupported.answer) == (None, "1")
    assert result.unsupported_programs == 1


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "My questions,,\n\n" + TABLE + ",,\n\n",
        TABLE.replace("image,question,answer", "Image Path, QUESTION ,Answer,"),
        TABLE.replace(",", ";").replace("red;", "red,").replace("3.0", "3,0"),
        TABLE.replace(",", "\t").replace("red\t", "red,").replace("Yes", "TRUE"),
        TABLE.replace("How many", "How\u00a0many"),
        TABLE.replace("\nb.png", "\nimage,question,answer\nb.png"),
    ],
)
def test_csv_dialects_are_imported(tmp_path, content):
    import_data(write_table(tmp_path, content), out=tmp_path / "out")
    assert list_questions(tmp_path / "out") == EXPECTED_QUESTIONS


def test_json_lines_with_splits_and_programs(tmp_path):
    rows = [
        {"image": "b.png", "question": "Any?", "answer": True, "split": "fit"},
        {"image": "a.png", "question": "Many?", "answer": 3.0, "split": "held-back"},
        {"image": "a.png", "question": "Any?", "split": "fit", "program": "scene exist"},
    ]
    write_table(tmp_path / "in", "\n".join(map(json.dumps, rows)), "table.jsonl")
    data = Dataset(import_data(tmp_path / "in", out=tmp_path / "out").data)
    assert data.split_names == ("fit", "held-back") and data.image_size == (168, 80)
    assert list_questions(data.path, "fit") == [
        ("b.png", "Any?", "yes", 0),
        ("a.png", "Any?", None, 1),
    ]
    assert list_questions(data.path, "held-back") == [("a.png", "Many?", "3", 0)]
    assert str(data["fit"].questions(1)[0].program) == "scene exist"
    assert data["fit"].images[:, 0, 0, 0].tolist() == [20, 10]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace('"', ""), "line 2: There are 4 cells under 3 headers"),
        (TABLE.replace('?"', "?"), "line 2: Check the quotes"),
        (TABLE.replace("b.png", "c.png"), "line 3: There is no image c.png"),
        (TABLE.replace("b.png", "table.csv"), "Cannot read the image .*table.csv"),
        (TABLE.replace("question", "text"), "needs a column named question"),
        (TABLE.replace("question", "Answer"), "two columns named answer"),
        (TABLE.partition("\n")[2], "no header row"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        ("image,question,answer\n", "no rows"),
        ("image,question,split\na.png,Any?,../up", "cannot name a split"),
        ("image,question,split\na.png,Any?,val\na.png,Any?,", "line 3: The split is empty"),
        ("image,question,split\na.png,Any?,fit\na.png,Any?,Fit", "letter case"),
    ],
)
def test_invalid_table_reports_the_cause_and_allows_a_retry(tmp_path, content, message):
    with pytest.raises(RedcubeError, match=message):
        import_data(write_table(tmp_path, content), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    import_data(write_table(tmp_path, TABLE), out=tmp_path / "out")


def test_only_partial_output_of_a_killed_import_is_replaced(tmp_path):
    table = write_table(tmp_path, TABLE)
    out = tmp_path / "out"
    write_file(out / ".partial" / "old" / "images.npy", b"half")
    with FileLock(out / ".lock"), pytest.raises(RedcubeError, match="Another command"):
        import_data(table, out=out)
    assert (out / ".partial" / "old").exists()
    import_data(table, out=out)
    assert sorted(entry.name for entry in out.iterdir()) == ["manifest.json", "train"]
    with pytest.raises(RedcubeError, match="already holds"):
        import_data(table, out=out)
    assert list_questions(out) == EXPECTED_QUESTIONS


def test_plain_parquet_in_shards(tmp_path):
    def write_shard(name, *rows):
        rows = [
            {
                "image": {"bytes": create_png(shade), "path": None},
                "problem": "Many?",
                "solution": answer,
            }
            for shade, answer in rows
        ]
        pq.write_table(pa.Table.from_pylist(rows), write_file(tmp_path / "in/data" / name, b""))

    write_shard("train-00000-of-00002.parquet", (1, "<answer> 3 </answer>"), (1, "Yes"))
    write_shard("train-00001-of-00002.parquet", (2, "4"))
    write_shard("test.parquet", (3, "5"))
    summary = import_data(tmp_path / "in", out=tmp_path / "out", size="32x16")
    assert summary.splits == {"train": SplitSize(2, 3), "test": SplitSize(1, 1)}
    assert [answer for _, _, answer, _ in list_questions(summary.data)] == ["3", "yes", "4"]
    assert Dataset(summary.data)["train"].images[:, 15, 31, 0].tolist() == [1, 2]


def assert_imports_or_raises_redcube_error(path):
    """Import and use `path`. Only a `RedcubeError` is caught."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            data = import_data(path, out=Path(scratch, "data"), size="16x16").data
        except RedcubeError:
            assert not Path(scratch, "data").exists()
        else:
            check(data)
            export(data, format="clevr", out=Path(scratch, "export"))


def iterate_json_keys(value):
    """Yield each (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_json_keys(value[key])


@fuzz
@given(st.data(), json_values)
def test_broken_clevr_never_crashes(tmp_path_factory, data, replacement):
    lists = create_clevr_lists("val")
    container, key = data.draw(st.sampled_from(list(iterate_json_keys(lists))))
    container[key] = replacement
    assert_imports_or_raises_redcube_error(
        write_clevr(tmp_path_factory.mktemp("clevr"), "val", lists)
    )


@fuzz
@given(st.sampled_from(["image", "question", "answer", "split", "program", "qid"]), json_values)
def test_broken_json_lines_never_crash(tmp_path_factory, column, replacement):
    row = {"image": "a.png", "question": "Any?", column: replacement}
    assert_imports_or_raises_redcube_error(
        write_table(tmp_path_factory.mktemp("table"), row, "table.jsonl")
    )


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid")
    write_table(directory / "table", TABLE)
    data = import_data(write_clevr(directory / "source"), out=directory / "data", size="16x16").data
    for format_name in ("clevr", "parquet"):
        export(data, format=format_name, out=directory / format_name)
    return directory


@fuzz
@given(st.sampled_from(["table", "clevr", "parquet"]), st.data(), st.binary(max_size=3))
def test_damaged_bytes_never_crash(valid_files, tmp_path_factory, format_name, data, replacement):
    directory = shutil.copytree(
        valid_files / format_name, tmp_path_factory.mktemp("damaged") / format_name
    )
    names = sorted(str(file.relative_to(directory)) for file in directory.rglob("*.*"))
    file = directory / data.draw(st.sampled_from(names))
    content = file.read_bytes()
    offset = data.draw(st.integers(0, len(content)))
    file.write_bytes(
        content[:offset]
        + replacement
        + (content[offset + len(replacement) :] if replacement else b"")
    )
    assert_imports_or_raises_redcube_error(directory)
