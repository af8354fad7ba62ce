"""Cross-check on ShapeWorld's captions."""

import random
from functools import cache

import numpy as np
import pytest
import torch

import redcube
from redcube.adaptation.crosscheck.caption_entailment import CaptionEntailments
from redcube.adaptation.crosscheck.caption_estimator import (
    CaptionPseudoLabeler,
    CaptionSceneEstimator,
    SceneHypotheses,
)
from redcube.adaptation.crosscheck.compiled_programs import ILL_POSED, NO, YES
from redcube.adaptation.crosscheck.config import DEFAULT_CONFIG
from redcube.loaders.augmentations import RECOLOR, get_concepts
from redcube.loaders.labeled import LabeledBatch
from redcube.logic import compute_answer

ALLOWED_VALUES = {"color": ["red", "green", "blue"], "shape": ["square", "circle", "cross"]}
SPATIAL = "shapeworld-simple-spatial"
TASKS = {
    **{name: name for name in ("shapeworld-single-shape", SPATIAL)},
    "two objects": redcube.ShapeWorldTask(
        counts=[2], held_out_counts=[], only=ALLOWED_VALUES, held_out=()
    ),
    "negated": redcube.ShapeWorldTask(
        form="relational",
        negation=0.5,
        counts=[2],
        held_out_counts=[],
        only=ALLOWED_VALUES,
        held_out=(),
    ),
}


@pytest.fixture(scope="module")
def get_data_and_estimator(tmp_path_factory):
    @cache
    def build_data_and_estimator(name):
        directory = tmp_path_factory.mktemp("captions")
        data = redcube.Dataset(redcube.generate(TASKS[name], out=directory, images=500).data)
        questions = [question for example in data["train"] for question in example.questions]
        reliable = [q for q in questions if not {"color", "shape"} <= get_concepts(q.program)]
        hypotheses = SceneHypotheses(data, DEFAULT_CONFIG)
        return data, CaptionSceneEstimator(reliable, hypotheses, [RECOLOR], DEFAULT_CONFIG)

    return build_data_and_estimator


def build_probabilities(estimator, scenes, predict_answer):
    probabilities = torch.zeros(len(scenes), len(estimator.programs), len(estimator.outcomes))
    for image, probe in np.ndindex(*probabilities.shape[:2]):
        if answer := predict_answer(estimator.programs[probe], scenes[image]):
            probabilities[image, probe, YES if answer == "yes" else NO] = 1
    return probabilities


@pytest.mark.parametrize("task", list(TASKS)[:2])
def test_correct_probe_answers_give_correct_pseudo_labels(get_data_and_estimator, task):
    data, estimator = get_data_and_estimator(task)
    rng = np.random.default_rng(0)
    scenes = [example.scene for example in data["test"]]
    labeler = CaptionPseudoLabeler(estimator.hypotheses)
    labels = labeler.generate_labels(
        estimator.sample_scenes(build_probabilities(estimator, scenes, compute_answer), rng), rng
    )
    is_correct = [
        expected == question.answer
        for scene, label in zip(scenes, labels, strict=True)
        if label[0, 0] != ILL_POSED
        for question in labeler.decode_labels(label)
        if (expected := compute_answer(question.program, scene))
    ]
    assert len(is_correct) > 40 and all(is_correct)


def test_contradictory_yes_answers_give_no_pseudo_label(get_data_and_estimator):
    def predict_yes_for_red_or_square(program, scene):
        names = {node.value for node in program.iterate_nodes()}
        return "yes" if names & {"red", "square"} else compute_answer(program, scene)

    data, estimator = get_data_and_estimator(SPATIAL)
    probabilities = build_probabilities(
        estimator, [example.scene for example in data["test"]], predict_yes_for_red_or_square
    )
    assert set(estimator.sample_scenes(probabilities, np.random.default_rng(0))) == {ILL_POSED}


@pytest.mark.parametrize("task", TASKS)
def test_entailed_captions_are_balanced_and_never_contradict_the_scene(
    get_data_and_estimator, task
):
    data, estimator = get_data_and_estimator(task)
    entailments = CaptionEntailments(estimator, DEFAULT_CONFIG.entailed_pairs)
    rng = random.Random(0)
    pairs = [
        (entailed.answer, compute_answer(entailed.program, example.scene))
        for example in data["train"]
        for entailed in entailments.sample_entailed_probes(example.questions, rng)
    ]
    assert pairs.count(("yes", "yes")) == len(pairs) / 2 > 100
    assert ("no", "yes") not in pairs


def test_crosscheck_trains_on_the_entailed_captions(get_data_and_estimator, tmp_path, monkeypatch):
    data, estimator = get_data_and_estimator("two objects")
    entailed = estimator.probes[0]._replace(id=-7, answer="yes")
    trained_questions = []
    compute_answer_loss = LabeledBatch.compute_answer_loss

    def record_questions(batch, *arguments):
        trained_questions.extend(batch.questions)
        return compute_answer_loss(batch, *arguments)

    monkeypatch.setattr(CaptionEntailments, "sample_entailed_probes", lambda *_: [entailed])
    monkeypatch.setattr(LabeledBatch, "compute_answer_loss", record_questions)
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 4)
    base = redcube.train(data.path, out=tmp_path / "base", steps=1).run
    redcube.adapt(
        base,
        unlabeled=f"{data.path}:test",
        out=tmp_path / "adapted",
        steps=4,
        config={"caption_layouts": 2},
    )
    assert entailed in trained_questions
