import csv
import dataclasses
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import redcube
from redcube.cli import main
from redcube.cli.commands import COMMANDS


@pytest.fixture
def run_command(capsys):
    def call(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_its_functions_arguments_and_defaults(name):
    parameters = inspect.signature(redcube.get_command_function(name)).parameters
    for field in dataclasses.fields(COMMANDS[name])[1:]:
        default = parameters[field.name].default
        if field.default is dataclasses.MISSING:
            assert default is inspect.Parameter.empty
        else:
            assert field.default == (Path(default) if isinstance(field.default, Path) else default)


def test_help_and_data_commands_do_not_import_torch():
    script = (
        "import sys, contextlib, redcube.cli.commands\n"
        "with contextlib.suppress(SystemExit): redcube.cli.main(['train', '--help'])\n"
        "assert not {'torch', 'numba', 'numpy'} & set(sys.modules)\n"
        "redcube.generate, redcube.import_data, redcube.export, redcube.score, redcube.report\n"
        "import redcube.cli.output; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_every_public_name_exists():
    assert all(getattr(redcube, name).__name__ == name for name in redcube.__all__)


def test_pipeline_runs_end_to_end_on_real_clevr(real_clevr, run_command, tmp_path):
    data = tmp_path / "data"
    base = tmp_path / "base"
    adapted = tmp_path / "adapted"
    splits = run_command("import", real_clevr, "--out", data, "--size", "72x48")["splits"]
    assert splits["val"] == {"images": 12, "questions": 1400}
    assert run_command("check", data).items() >= {"questions": 2400, "agree": 2400}.items()
    assert 0 < run_command("train", data, "--out", base, "--steps", 10)["val"] < 1
    pool = real_clevr / "images" / "val"
    assert "selected_step" in run_command(
        "adapt", base, "--unlabeled", pool, "--out", adapted, "--steps", 3
    )
    scores = run_command("evaluate", adapted, "--data", data, "--split", "val")
    assert (scores["questions"], scores["skipped"]) == (120, 1280)
    reply = run_command("ask", adapted, next(pool.iterdir()), "how many CUBES are there")
    assert reply["answer"] in redcube.Run(adapted).vocabulary.answers


def test_results_are_printed_as_tables(tiny_ref, tiny_run, capsys):
    main(["evaluate", str(tiny_run), "--data", str(tiny_ref), "--split", "unseen"])
    main(["check", str(tiny_ref)])
    printed = capsys.readouterr().out
    assert f"{redcube.evaluate(tiny_run, data=tiny_ref, split='unseen').accuracy:.3f}" in printed
    assert all(word in printed for word in ("held-out pairs", "cylinder", "agree"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trian", "Choose from"),
        ("generate clevr-rev --out {out}", "clevr-ref"),
        ("generate clevr-ref --out {out} --size 144", "WIDTHxHEIGHT"),
        ("generate clevr-ref --out {out} --shard 0/2", "K from 1 to N"),
        ("generate clevr-ref --out {out} --bias 5", "between 0 and 1"),
        ("train {run} --out {out}", "it is a run directory"),
        ("train {data} --out {data}", "something else"),
        ("train {data} --out {out} --model flim", "film"),
        ("train {data} --out {out} --steps 0", "--steps"),
        ("train {data} --out {out} --device tpu", "no device"),
        ("adapt {out} --unlabeled {data}:test --out {out}", "no run directory"),
        ("adapt {run} --unlabeled {data} --out {out}", "Name one split"),
        ("adapt {run} --unlabeled {run}/events --out {out}", "holds no images"),
        ("evaluate {run} --data {data} --split B", "unseen"),
        ("train {data} --out {out} --stesp 5", "--stesp"),
        ("ask {out} picture.png what", "no run directory"),
        ("bench --only trian", "train film"),
    ],
)
def test_bad_input_exits_2_with_its_cause(command, cause, tiny_ref, tiny_run, tmp_path, capsys):
    paths = {"out": tmp_path / "out", "run": tiny_run, "data": tiny_ref}
    with pytest.raises(SystemExit) as exit_info:
        main([word.format(**paths) for word in command.split()])
    printed = capsys.readouterr()
    assert (exit_info.value.code, printed.out) == (2, "")
    assert cause in printed.err
    assert not paths["out"].exists()


@pytest.mark.parametrize("model", ["film", "cnn-lstm", "tbd"])
def test_minimal_dataset_works_with_special_characters_in_paths(
    model, run_command, tiny_ref, tmp_path
):
    """One training question, one to validate on and one unlabeled image: batches of one."""
    directory = tmp_path / "my data.v1.2 été [x]"
    (directory / "pool").mkdir(parents=True)
    rows = ["image,question,answer,program"]
    for name, answer in ("a b.png", "yes"), ("pool/é.1.png", "no"):
        Image.fromarray(redcube.Dataset(tiny_ref)["val"].images[len(rows)]).save(directory / name)
        rows.append(f"{name},Is there a cube?,{answer},scene filter_shape[cube] exist")
    (directory / "t.csv").write_text("\n".join(rows), encoding="utf-8")
    data, base, adapted = (directory / name for name in ("data 1.0", "rün.base", "rün.adapted"))
    run_command("import", directory / "t.csv", "--out", data)
    run_command("train", data, "--out", base, "--steps", 2, "--model", model)
    options = "--method", "disco", "--percentile", 0, "--steps", 2
    run_command("adapt", base, "--unlabeled", directory / "pool", "--out", adapted, *options)
    assert run_command("evaluate", adapted, "--data", data, "--split", "train")["questions"] == 2
    questions = ("Is there a cube?", "  IS\tthere  a CUBE ")
    first, second = (
        run_command("ask", adapted, directory / "a b.png", question) for question in questions
    )
    assert first == second
    assert Path(run_command("report", base, adapted)["report"]).parent == adapted


@pytest.mark.parametrize(
    ("question", "cause"),
    [("", "no words"), (" ? ", "no words"), ("What hue is it?", "hue"), ("cube " * 1001, "limit")],
)
def test_invalid_question_is_rejected(question, cause, tiny_ref, tiny_run):
    with pytest.raises(redcube.RedcubeError, match=cause):
        redcube.ask(tiny_run, redcube.Dataset(tiny_ref)["val"].images[0], question)


@pytest.mark.parametrize(
    ("answer", "has_scene", "cause"), [("9", True, "disagrees"), ("0", False, "no question")]
)
def test_check_exits_1_unless_it_confirms_answers(answer, has_scene, cause, tmp_path, capsys):
    program = [{"function": "scene", "inputs": []}, {"function": "count", "inputs": [0]}]
    question = {"image_index": 0, "question": "How many?", "answer": answer, "program": program}
    files = {"questions": [question], "scenes": [{"image_index": 0, "objects": []}]}
    for name in files if has_scene else ["questions"]:
        path = tmp_path / "source" / name / f"CLEVR_val_{name}.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps({name: files[name]}))
    data = redcube.import_data(tmp_path / "source", out=tmp_path / "data").data
    with pytest.raises(SystemExit) as exit_info:
        main(["check", str(data), "--json"])
    printed = capsys.readouterr()
    assert (exit_info.value.code, json.loads(printed.out)["agree"]) == (1, 0)
    assert cause in printed.err


def test_details_have_one_row_per_question_and_no_formula(
    run_command, tiny_ref, tiny_run, tmp_path
):
    question = redcube.Dataset(tiny_ref)["val"][0].questions[0]
    replies = tmp_path / "replies.jsonl"
    details = tmp_path / "details.csv"
    reply = f"=1+1 <answer>{question.answer}</answer>"
    replies.write_text(json.dumps({"n": question.id, "mine": reply}))
    options = "--split", "val", "--columns", "id=n", "prediction=mine", "--only-submitted"
    assert (
        run_command("score", replies, "--data", tiny_ref, *options, "--details", details)[
            "accuracy"
        ]
        == 1
    )
    (row,) = csv.DictReader(details.read_text().splitlines())
    assert (row["reply"], row["extracted_answer"]) == (f"'{reply}", question.answer)

    scores = run_command("evaluate", tiny_run, "--data", tiny_ref, "--details", details)
    correct = [row["correct"] == "True" for row in csv.DictReader(details.read_text().splitlines())]
    assert (len(correct), np.mean(correct)) == (scores["questions"], scores["accuracy"])
    with pytest.raises(redcube.RedcubeError, match="something else"):
        redcube.score(replies, data=tiny_ref, details=replies)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_out_of_memory_is_one_error(allocate, tiny_ref, tmp_path):
    class Oversized(torch.nn.Linear):
        def forward(self, batch):
            return allocate(2**55)

    with pytest.raises(redcube.RedcubeError, match="Out of memory while allocating"):
        redcube.train(tiny_ref, out=tmp_path, model=Oversized(1, 1), steps=1)


def test_output_survives_cp1252_and_a_closed_pipe(tiny_ref, tmp_path):
    command = [sys.executable, "-m", "redcube", "export", tiny_ref, "--format", "parquet", "--out"]
    options = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "stderr": subprocess.PIPE}
    result = subprocess.run([*command, tmp_path / "数据"], stdout=subprocess.PIPE, **options)
    assert (result.returncode, result.stderr) == (0, b"")
    assert rb"\u6570\u636e" in result.stdout

    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run([*command, tmp_path / "piped"], stdout=write_end, **options)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(("arguments", "status"), [("train --help", 0), ("check absent", 2)])
def test_a_closed_pipe_does_not_change_the_exit_status(arguments, status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "redcube", *arguments.split()]
    assert subprocess.run(command, stdout=write_end, stderr=write_end).returncode == status
    os.close(write_end)


def test_errors_name_parameters_in_python_and_options_on_the_command_line(tmp_path, capsys):
    with pytest.raises(redcube.RedcubeError, match=r"^`bias` must be between 0 and 1, not 5"):
        redcube.generate("clevr-ref", out=tmp_path, bias=5)
    with pytest.raises(SystemExit):
        main(["generate", "clevr-ref", "--out", str(tmp_path), "--bias", "5"])
    assert "--bias must be between 0 and 1, not 5" in capsys.readouterr().err
