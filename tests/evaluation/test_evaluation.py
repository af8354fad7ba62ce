import json
from dataclasses import fields

import numpy as np
import pytest
from scipy.stats import binomtest

import redcube
from redcube import Dataset, RedcubeError
from redcube.evaluation.accuracy import Accuracy
from redcube.evaluation.metrics import Scores, compute_scores
from redcube.logic import find_referents
from redcube.worlds.clevr.task import COGENT


@pytest.mark.parametrize("correct_count", [0, 7, 49, 50])
def test_interval_equals_wilson_with_one_question_per_image(correct_count):
    accuracy = Accuracy.from_outcomes(np.arange(50) < correct_count, np.arange(50))
    assert accuracy.interval == pytest.approx(
        binomtest(correct_count, 50).proportion_ci(method="wilson"), abs=1e-6
    )


def test_repeating_each_question_does_not_narrow_the_interval():
    correct = np.arange(50) < 30
    images = np.arange(50)
    repeated = Accuracy.from_outcomes(correct.repeat(6), images.repeat(6))
    assert repeated.interval == pytest.approx(Accuracy.from_outcomes(correct, images).interval)


def test_breakdowns_isolate_injected_errors(tiny_ref):
    split = Dataset(tiny_ref)["unseen"]
    answers = []
    held_out_count = 0
    for example in split:
        for question in example.questions:
            (index,) = find_referents(question.program, example.scene)
            scene_object = example.scene.objects[index]
            used_attributes = {node.attribute for node in question.program.iterate_nodes()} & {
                "color",
                "shape",
            }
            held_out_count += bool(used_attributes) and any(
                map(scene_object.has_combination, COGENT)
            )
            answers.append(
                "?"
                if scene_object.has_combination({"color": "red", "shape": "cube"})
                else question.answer
            )
    scores = compute_scores(split, answers)
    assert scores.accuracy == pytest.approx(1 - answers.count("?") / len(answers))
    cells = {
        (color, shape): cell.accuracy
        for color, row in scores.by_object.items()
        for shape, cell in row.items()
    }
    assert cells.pop(("red", "cube")) == 0
    assert set(cells.values()) == {1}
    assert scores.held_out.questions == held_out_count


def test_predictions_score_as_evaluate_does_and_omissions_count_as_wrong(
    tiny_ref, tiny_run, tmp_path
):
    file = redcube.predict(tiny_run, data=tiny_ref, out=tmp_path / "answers.jsonl").file
    scores = redcube.evaluate(tiny_run, data=tiny_ref)
    scored = redcube.score(file, data=tiny_ref)
    assert all(
        getattr(scored, field.name) == getattr(scores, field.name) for field in fields(Scores)
    )

    labels = Dataset(tiny_ref)["test"].question_table["answer"].to_pylist()
    lines = file.read_text().splitlines()
    correct_lines = [
        line
        for line, label in zip(lines, labels, strict=True)
        if json.loads(line)["answer"] == label
    ]
    file.write_text("\n".join(correct_lines))
    subset_scores = redcube.score(file, data=tiny_ref)
    assert (subset_scores.accuracy, subset_scores.unanswered) == (
        scores.accuracy,
        len(lines) - len(correct_lines),
    )


def test_predict_never_replaces_another_file(tiny_ref, tiny_run, tmp_path):
    (tmp_path / "notes.jsonl").write_text('{"mine": 1}')
    with pytest.raises(RedcubeError, match="something else"):
        redcube.predict(tiny_run, data=tiny_ref, out=tmp_path / "notes.jsonl")


@pytest.mark.parametrize(
    ("question", "cause"), [(" ? ", "no words"), ("What color is the giraffe?", "giraffe")]
)
def test_ask_rejects_empty_questions_and_unknown_words(question, cause, tiny_ref, tiny_run):
    with pytest.raises(RedcubeError, match=cause):
        redcube.ask(tiny_run, Dataset(tiny_ref)["val"].images[0], question)
