"""Matching the rows of answer files to questions."""

import csv
import json
import random
from contextlib import suppress

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import redcube
from redcube.data.answers.reading import read_submission
from redcube.data.store import Dataset, Example, Question
from redcube.data.writer import SplitWriter, finish_dataset
from redcube.storage.directories import lock_output_directory
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.schema import SCHEMA

QUESTIONS_BY_IMAGE = {
    "cats/1.png": [Question("How many?", "3", id=10), Question("Any cubes?", "yes", id=11)],
    "dogs/1.png": [Question("How many?", "0", id=20), Question("How many?", "0", id=21)],
    "dogs/2.png": [Question("What shape?", "sphere", id=30)],
}


def write_data(directory, questions_by_image):
    examples = [
        Example(id=index, filename=name, questions=questions)
        for index, (name, questions) in enumerate(questions_by_image.items(), 5)
    ]
    with lock_output_directory(directory, "data", {}, resume=False):
        writer = SplitWriter(directory / "val", len(examples), (16, 16), has_masks=False)
        writer.write_part(writer.allocate_parts()[0], examples)
        finish_dataset(
            directory, {"val": writer.finish_split()}, image_size=(16, 16), schema=SCHEMA
        )
    return Dataset(directory)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"), QUESTIONS_BY_IMAGE)


def read_answers(data, directory, content, name="answers.csv", columns=None):
    (directory / name).write_text(content, encoding="utf-8")
    return read_submission(directory / name, data, None, columns).answers


def write_rows(path, rows):
    names = list(rows[0])
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".json":
        path.write_text(json.dumps({"accuracy": 100.0, "results": rows}, indent=1))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for values in [["Results"], [], names, *(list(row.values()) for row in rows)]:
            workbook.active.append(values)
        workbook.save(path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def get_records(data, split):
    pairs = [(example, q) for example in Dataset(data)[split] for q in example.questions]
    return [
        {"row": row, "id": q.id, "image": example.filename, "text": q.text, "truth": q.answer}
        for row, (example, q) in enumerate(pairs)
    ]


@pytest.mark.parametrize(
    "content",
    [
        "question_index,answer\n30,a ball\n10,2 cubes\n11.0,No.\n21,1\n20,none\n10,two",
        "id;Answer;Prediction\n10;3;2\n11;yes;no\n20;0;0\n21;0;1\n30;sphere;ball",
        "solution,answer\n3,2\nyes,no\n0,0\n0,1\nsphere,sphere",
        "Results\n\nresponse\n2\nFalse\n0\n1\nsphere\n",
        "index,response\n4,ball\n0,2\n1,no\n3,1\n2,0",
        "custom_id,response\nreq-5,ball\nreq-1,2\nreq-2,no\nreq-4,1\nreq-3,0",
        "custom_id,response\nval_30,ball\nval_10,2\nval_11,no\nval_21,1\nval_20,0",
        "qid,response,answer\n10,Two.,2\n11,No.,no\n20,None.,0\n21,One.,1\n30,A ball.,sphere",
        "id,image,question,answer\n1,2.png,what shape,ball\n2,/x/dogs/1.png,How many?,0\n"
        "3,6,How many?,1\n4,cats\\1.png,How many?,2\n5,CLEVR_val_000005.png,Any cubes?,no",
    ],
)
def test_rows_are_matched_by_id_by_content_or_by_order(data, tmp_path, content):
    assert read_answers(data, tmp_path, content) == ["2", "no", "0", "1", "sphere"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question_index,answer\n10,3\n10,4", "line 3: .* same question as line 2"),
        ("question_index,answer\n12,3", "line 2: .* has no question 12"),
        ("question_index,answer\n,3", "must be a whole number"),
        ("question_index,question,answer\n10,Any cubes?,yes", "question does not fit question 10"),
        ("question_index,image,answer\n10,2.png,3", "image does not fit question 10"),
        ("question_index,gt,answer\n10,4,3", "column gt has '4', but the true answer"),
        ("question_index,split,answer\n10,val,3\n11,val,3\n12,val,3", "line 4"),
        ("image,question,answer\n1.png,How many?,3", "Several images"),
        ("image,question,answer\n9.png,How many?,3", "has no image"),
        ("image,question,answer\n2.png,How many?,3", "does not ask"),
        ("answer\n3\nyes", "2 rows for 5 questions"),
        ("answer\nyes\n3\nsphere\n0\n0", "another type of question"),
        ("n,answer\n20,0\n11,yes\n10,3\n21,0\n30,ball", "column n shows .* another order"),
        ("question_index,solution\n10,3", "needs a column named answer or prediction"),
        ("question_index,pred,response\n10,3,4", "several columns of predictions"),
        ("question_index,answer,llava\n10,3,Two.\n11,yes,No.", "column llava may hold"),
        ("question_index,answer,mine\n10,3,I cannot tell.\n11,yes,", "column mine may hold"),
        ("question_index,output,mine\n10,3,3\n11,yes,no", "column mine may hold"),
    ],
)
def test_an_ambiguous_file_is_refused(data, tmp_path, content, message):
    with pytest.raises(RedcubeError, match=message):
        read_answers(data, tmp_path, content)


@pytest.mark.parametrize(
    "columns", [["prediction=My Model", "id=N"], {"prediction": "my_model", "id": "n"}]
)
def test_columns_can_be_named(data, tmp_path, columns):
    content = "N,answer,My Model\n11,yes,No.\n10,3,Two."
    assert read_answers(data, tmp_path, content, columns=columns)[:2] == ["2", "no"]


def test_text_ids_and_option_letters_are_matched(tmp_path):
    options = "Which?\nA. a cube\nB. a ball"
    questions = [Question(options, "a", source_id="01"), Question(options, "b", source_id="0")]
    data = write_data(tmp_path / "data", {"a.png": questions})
    content = json.dumps({"0": "A ball.", "01": "(A)"})
    assert read_answers(data, tmp_path, content, "answers.json") == ["a", "b"]


def create_message(reply):
    return {"role": "assistant", "content": reply}


def create_completion(reply):
    return {"id": "chatcmpl-x", "choices": [{"index": 0, "message": create_message(reply)}]}


ROW_BUILDERS = {
    "r1-v.json": lambda record, reply: {
        "question": {"image_path": f"./images/{record['image']}", "question": record["text"]},
        "ground_truth": record["truth"],
        "model_output": f"<think>Is it 2?</think> <answer>{reply}</answer>",
        "extracted_answer": None,
    },
    "llava.jsonl": lambda record, reply: {
        "question_id": record["id"],
        "prompt": f"<image>\n{record['text']}\nAnswer the question using a single word.",
        "text": reply,
        "answer_id": "x",
        "metadata": {},
        "usage": {"completion": 3},
    },
    "lmms-eval.jsonl": lambda record, reply: {
        "doc_id": record["row"],
        "doc": {"problem": record["text"], "solution": record["truth"], "output": "x"},
        "target": record["truth"],
        "resps": [[reply]],
        "filtered_resps": [reply],
    },
    **dict.fromkeys(
        ["vlmevalkit.tsv", "vlmevalkit.xlsx"],
        lambda record, reply: {
            "index": record["id"],
            "question": record["text"],
            "answer": record["truth"],
            "prediction": reply,
        },
    ),
    "openai-batch.jsonl": lambda record, reply: {
        "id": f"batch_req_{record['row']}",
        "custom_id": f"request-{record['row'] + 1}",
        "response": {"status_code": 200, "body": create_completion(reply)},
        "error": None,
    },
    "anthropic-batch.jsonl": lambda record, reply: {
        "custom_id": f"q{record['id']}",
        "result": {
            "type": "succeeded",
            "message": create_message(
                [{"type": "thinking", "thinking": "red?"}, {"type": "text", "text": reply}]
            ),
        },
    },
    "gemini-batch.jsonl": lambda record, reply: {
        "key": str(record["id"]),
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": reply}]}}]},
    },
    "messages.jsonl": lambda record, reply: {
        "images": [{"path": record["image"]}],
        "messages": [
            {"role": "user", "content": f"<image>{record['text']}"},
            create_message(reply),
        ],
    },
    "trl.parquet": lambda record, reply: {
        "question_index": record["id"],
        "completion": [{"role": "user", "content": "blue"}, create_message(reply)],
    },
}


@pytest.mark.parametrize("name", ROW_BUILDERS)
def test_result_files_of_other_tools_are_read_in_any_order(tiny_ref, tmp_path, name):
    records = get_records(tiny_ref, "val")
    rows = [
        ROW_BUILDERS[name](record, record["truth"] if record["row"] >= 10 else "No idea.")
        for record in records
    ]
    random.Random(0).shuffle(rows)
    result = redcube.score(write_rows(tmp_path / name, rows), data=tiny_ref)
    assert (result.split, result.unanswered, result.missing) == ("val", 10, 0)
    assert result.accuracy == pytest.approx(1 - 10 / len(records))


def test_raw_chat_completions_are_matched_by_order(tiny_ref, tmp_path):
    rows = [create_completion(record["truth"]) for record in get_records(tiny_ref, "val")]
    result = redcube.score(write_rows(tmp_path / "a.jsonl", rows), data=tiny_ref)
    assert (result.accuracy, result.split) == (1, "val")
    assert (result.prediction_column, result.matched_by) == ("choices", "row order")


@pytest.fixture(scope="module")
def captions(tmp_path_factory):
    """Every answer is yes or no, and `val` and `test` have the same question ids."""
    directory = tmp_path_factory.mktemp("captions") / "data"
    return redcube.generate("shapeworld-single-shape", out=directory, images=600, size="32x32").data


@pytest.mark.parametrize("fixture", ["tiny_ref", "captions"])
def test_replies_are_never_graded_against_another_split(request, tmp_path, fixture):
    data = request.getfixturevalue(fixture)
    rows = [{"question_index": r["id"], "answer": r["truth"]} for r in get_records(data, "val")]
    file = write_rows(tmp_path / "answers.csv", rows)
    assert redcube.score(file, data=data).split == "val"
    with pytest.raises(RedcubeError, match=r"of the split val, not those of train|no question"):
        redcube.score(file, data=data, split="train")
    write_rows(file, [row | {"answer": "yes"} for row in rows[:5]])
    with pytest.raises(RedcubeError, match=r"several ways.*`split`"):
        redcube.score(file, data=data)
    assert redcube.score(file, data=data, split="val").split == "val"


def test_question_ids_that_count_from_one_are_detected(tiny_ref, tmp_path):
    rows = [{"question_id": r["row"] + 1, "text": r["truth"]} for r in get_records(tiny_ref, "val")]
    result = redcube.score(write_rows(tmp_path / "answers.csv", rows), data=tiny_ref)
    assert (result.split, result.accuracy) == ("val", 1)


def test_a_split_column_selects_rows(tiny_ref, tmp_path):
    rows = [
        {"split": split.title(), "question_index": record["id"], "answer": record["truth"]}
        for split in ("val", "test")
        for record in get_records(tiny_ref, split)
    ]
    file = write_rows(tmp_path / "answers.csv", rows)
    result = redcube.score(file, data=tiny_ref, split="val")
    assert (result.accuracy, result.rows_of_other_splits) == (1, len(rows) - result.questions)
    with pytest.raises(RedcubeError, match="test and val, so choose one with `split`"):
        redcube.score(file, data=tiny_ref)


def test_ids_that_span_splits_are_found(tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    rows = [
        {
            "question_id": 3 - index,
            "image": "a.png",
            "question": "Red?",
            "answer": "no",
            "split": split,
        }
        for index, split in enumerate(["train", "train", "train", "test"])
    ]
    data = redcube.import_data(write_rows(tmp_path / "table.csv", rows), out=tmp_path / "data").data
    replies = [{"question_id": index, "prediction": "No."} for index in range(4)]
    file = write_rows(tmp_path / "replies.csv", replies)
    for split, expected in (None, ("test", 1, 3)), ("train", ("train", 3, 1)):
        result = redcube.score(file, data=data, split=split)
        assert (result.split, result.questions, result.rows_of_other_splits) == expected


def test_odd_replies_and_missing_rows_are_counted(tiny_ref, tmp_path):
    records = get_records(tiny_ref, "val")
    odd = [
        None,
        {"error": "timeout"},
        [],
        "\0\ud800",
        float("nan"),
        ["red", "cube", "blue", "ball"],
    ]
    replies = [*odd, *(record["truth"] for record in records[len(odd) : 20])]
    rows = [{"qid": r["id"], "response": reply} for r, reply in zip(records, replies, strict=False)]
    file = write_rows(tmp_path / "answers.jsonl", rows)
    result = redcube.score(file, data=tiny_ref, split="val")
    assert (result.missing, result.unanswered) == (len(records) - 20, len(records) - 14)
    result = redcube.score(file, data=tiny_ref, split="val", only_submitted=True)
    assert (result.accuracy, result.questions, result.unanswered, result.skipped) == (0.7, 20, 6, 0)


COLUMN_NAMES = {
    "id": ["question_index", "question_id", "id", "index", "custom_id", "Sample No", "doc_id"],
    "image": ["image", "Image Path", "picture"],
    "text": ["question", "prompt", "asked"],
    "truth": ["answer", "ground_truth", "label", "output", "key answer"],
    "reply": ["prediction", "response", "text", "answer", "label", "target", "my_model"],
}


def test_reordering_renaming_or_wrapping_never_changes_the_score_silently(tiny_ref, tmp_path):
    rng = random.Random(0)
    records = get_records(tiny_ref, "val")
    for record in records:
        answer = record["truth"] if record["row"] % 3 else rng.choice(["7", "no"])
        record["reply"] = rng.choice(["{}", "It is {}.", "<answer>{}</answer>"]).format(answer)
    expected = sum(record["row"] % 3 > 0 for record in records) / len(records)
    scored_count = 0
    for _ in range(150):
        roles = ["reply", *(role for role in list(COLUMN_NAMES)[:-1] if rng.random() < 0.6)]
        names = {role: rng.choice(COLUMN_NAMES[role]) for role in rng.sample(roles, len(roles))}
        if len(set(names.values())) < len(names):
            continue
        rows = [{name: record[role] for role, name in names.items()} for record in records]
        if rng.random() < 0.7:
            rng.shuffle(rows)
        suffix = rng.choice([".csv", ".tsv", ".jsonl", ".json"])
        if "json" in suffix and rng.random() < 0.3:
            rows = [{"sample": row} for row in rows]
        file = write_rows(tmp_path / f"answers{suffix}", rows)
        with suppress(RedcubeError):
            result = redcube.score(file, data=tiny_ref, split=rng.choice([None, "val"]))
            assert (result.split, result.accuracy) == ("val", pytest.approx(expected)), rows[0]
            scored_count += 1
    assert scored_count > 30


cells = st.sampled_from([10, "How many?", "2.png", [1], {}, None, 1e400]) | st.text(st.characters())
rows = st.dictionaries(st.sampled_from(["id", "image", "question", "answer", "other"]), cells)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(rows, max_size=5), st.text('0 ,;"\n\ranswer'))
def test_malformed_files_raise_only_redcube_errors(data, tmp_path_factory, rows, text):
    directory = tmp_path_factory.getbasetemp()
    with suppress(RedcubeError):
        read_answers(data, directory, json.dumps(rows), "answers.json")
    with suppress(RedcubeError):
        read_answers(data, directory, "question_index,answer\n" + text)
