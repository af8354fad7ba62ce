import csv
import json

import pytest
from PIL import Image

import redcube
from redcube import RedcubeError
from redcube.evaluation.prediction_files import PredictionRow, write_rows

PARSERS = {
    ".jsonl": lambda file: list(map(json.loads, file)),
    ".JSON": json.load,
    ".csv": lambda file: list(csv.DictReader(file)),
    ".tsv": lambda file: list(csv.DictReader(file, delimiter="\t")),
}
ROW = PredictionRow(0, "a.png", "Why?", "first", 0.5, "test")


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return PARSERS[path.suffix](file)


@pytest.mark.parametrize("suffix", PARSERS)
def test_each_format_is_rewritten_and_scores_as_evaluate_does(suffix, tiny_ref, tiny_run, tmp_path):
    path = tmp_path / f"answers{suffix}"
    redcube.predict(tiny_run, data=tiny_ref, split="test", out=path)
    result = redcube.predict(tiny_run, data=tiny_ref, split="val", out=path)
    assert [row["split"] for row in read_rows(path)] == ["val"] * result.questions
    scores = redcube.score(path, data=tiny_ref)
    assert scores.by_object == redcube.evaluate(tiny_run, data=tiny_ref, split="val").by_object
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["answers.xlsx", "answers"])
def test_another_extension_is_refused_before_the_run_is_opened(name, tmp_path):
    with pytest.raises(RedcubeError, match=r"\.jsonl, \.json, \.csv, \.tsv"):
        redcube.predict(tmp_path / "no-run", data=tmp_path / "no-data", out=tmp_path / name)


@pytest.mark.parametrize("answer", ["=sum(a1)", "@home", "+", "-3"])
def test_formulas_are_written_as_text_and_still_score(answer, tmp_path):
    with (tmp_path / "table.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "question", "answer"])
        for index, prefix in enumerate("=+-@"):
            Image.new("RGB", (16, 16), (index, 0, 0)).save(tmp_path / f"{prefix}a.png")
            writer.writerow([f"{prefix}a.png", f'{prefix}f("é",\t1)?', answer])
    data = redcube.import_data(tmp_path / "table.csv", out=tmp_path / "data", size="16x16").data
    run = redcube.train(data, out=tmp_path / "run", model="blind", steps=1).run
    for name in ("answers.csv", "answers.tsv"):
        path = redcube.predict(run, data=data, split="train", out=tmp_path / name).file
        cells = {cell for row in read_rows(path) for cell in row.values()}
        assert {cell for cell in cells if cell[0] in "=+-@"} == {answer} & {"-3"}
        assert redcube.score(path, data=data).accuracy == 1


def test_a_second_writer_is_refused_and_leaves_the_first_intact(tmp_path):
    path = tmp_path / "answers.jsonl"

    def generate_rows():
        for _ in range(2):
            yield ROW
            with pytest.raises(RedcubeError, match="Another command is writing"):
                write_rows(path, PredictionRow, [ROW._replace(answer="second")])

    write_rows(path, PredictionRow, generate_rows())
    assert read_rows(path) == [ROW._asdict()] * 2


def test_a_file_that_appears_during_prediction_is_kept(tmp_path):
    path = tmp_path / "answers.csv"

    def generate_rows():
        yield ROW
        path.write_text("notes")

    with pytest.raises(RedcubeError, match="something else"):
        write_rows(path, PredictionRow, generate_rows())
    assert path.read_text() == "notes"
