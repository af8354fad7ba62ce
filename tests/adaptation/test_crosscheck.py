"""Cross-check on CLEVR questions."""

import json
import random
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import redcube
from redcube import RedcubeError
from redcube.adaptation.crosscheck.compiled_programs import (
    ILL_POSED,
    MAX_OBJECTS,
    CompiledPrograms,
    SceneCandidates,
    compute_consensus_answers,
    get_outcome_names,
)
from redcube.adaptation.crosscheck.config import DEFAULT_CONFIG, CrosscheckConfig
from redcube.adaptation.crosscheck.correlations import (
    find_correlated_attributes,
    is_reliable_question,
    select_view_sets,
)
from redcube.adaptation.crosscheck.probe_estimator import ProbeSceneEstimator
from redcube.adaptation.crosscheck.pseudo_labels import ProgramPseudoLabeler
from redcube.data.store import Question
from redcube.loaders.augmentations import FLATTEN, MIRROR, RECOLOR
from redcube.logic import Program, compute_answer
from redcube.studies.trials import STUDY_TASKS
from redcube.worlds.clevr.questions import ask_about
from redcube.worlds.clevr.scenes import sample_scene
from redcube.worlds.clevr.schema import DIRECTIONS, SCHEMA
from redcube.worlds.clevr.task import REF, TASKS

OUTCOMES = get_outcome_names(SCHEMA)


def sample_examples(task, count, b_fraction=0.0):
    rng = np.random.default_rng(0)
    question_rng = random.Random(0)
    scenes = [sample_scene(task, rng, b_fraction) for _ in range(count)]
    questions = [
        Question(*question)
        for scene in scenes
        for question in ask_about(
            scene, SCHEMA, task.families, task.questions, question_rng, one_word=task.one_word
        )
    ]
    return scenes, questions


def encode_scenes(*scenes):
    attribute_codes = np.zeros((len(scenes), MAX_OBJECTS, 4), np.int32)
    positions = np.zeros((len(scenes), MAX_OBJECTS, 2), np.float32)
    for scene_index, scene in enumerate(scenes):
        for i, item in enumerate(scene.objects):
            attribute_codes[scene_index, i] = [
                OUTCOMES.index(item.attributes[name]) for name in SCHEMA.attributes
            ]
            positions[scene_index, i] = [
                np.dot(item.geometry["3d_coords"], DIRECTIONS[relation])
                for _, relation in SCHEMA.axes
            ]
    return SceneCandidates(
        np.array([len(scene.objects) for scene in scenes], np.int32), attribute_codes, positions
    )


def test_compiled_programs_match_the_executor():
    scenes, questions = sample_examples(TASKS["clevr-full"], 40)
    programs = [question.program for question in questions]
    assert len({node.function for program in programs for node in program.iterate_nodes()}) == 26
    compiled = CompiledPrograms.from_programs(programs, SCHEMA)
    for scene in scenes:
        codes = compute_consensus_answers(compiled, encode_scenes(scene), 1)
        answers = [None if code == ILL_POSED else OUTCOMES[code] for code in codes]
        assert answers == [compute_answer(program, scene) for program in programs]


def test_scenes_that_disagree_give_no_consensus():
    scenes, _ = sample_examples(REF, 10)
    two, three = (next(s for s in scenes if len(s.objects) == n) for n in (2, 3))
    compiled = CompiledPrograms.from_programs(
        [Program.parse("scene count"), Program.parse("scene exist")], SCHEMA
    )
    consensus = compute_consensus_answers(compiled, encode_scenes(two, three, two, two), 1)
    assert consensus.tolist() == [ILL_POSED, OUTCOMES.index("yes")]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (REF, [{"color", "shape"}]),
        (TASKS["clevr-onehop"], [{"color", "shape"}]),
        (STUDY_TASKS["ref-material"], [{"color", "material"}]),
        (replace(REF, held_out=()), []),
    ],
)
def test_correlations_are_found_from_programs_and_answers(task, expected):
    assert list(find_correlated_attributes(sample_examples(task, 400)[1])) == expected


def test_reliability_depends_on_correlations_and_views():
    shape_of_red, size_of_red = (
        Program.parse(f"scene filter_color[red] unique query_{name}") for name in ("shape", "size")
    )
    with_shape = [frozenset({"color", "shape"})]
    with_size = [frozenset({"color", "size"})]
    assert not is_reliable_question(shape_of_red, with_shape, [RECOLOR])
    assert is_reliable_question(size_of_red, with_shape, [RECOLOR])
    assert is_reliable_question(shape_of_red, with_size, [RECOLOR])
    assert is_reliable_question(shape_of_red, with_shape, [MIRROR])


@pytest.mark.parametrize("name", ["clevr-ref", "clevr-onehop"])
def test_correct_probe_answers_give_correct_pseudo_labels_for_unreliable_questions(name):
    rng = np.random.default_rng(0)
    views = [RECOLOR]
    _, training = sample_examples(TASKS[name], 1200)
    pairs = find_correlated_attributes(training)
    is_reliable = partial(is_reliable_question, correlated_pairs=pairs, views=views)
    reliable = [question for question in training if is_reliable(question.program)]
    estimator = ProbeSceneEstimator(reliable, SCHEMA, views, pairs, DEFAULT_CONFIG)
    scenes, _ = sample_examples(TASKS[name], 80, b_fraction=1.0)

    probabilities = torch.zeros(len(scenes), estimator.probe_count, len(OUTCOMES))
    for column, program in enumerate(estimator.programs):
        answers = [q.answer for q in training if q.program.function == program.function]
        for row, scene in enumerate(scenes):
            # Like a model, this oracle also answers ill-posed questions.
            answer = compute_answer(program, scene) or answers[rng.integers(len(answers))]
            probabilities[row, column, OUTCOMES.index(answer)] = 1

    labeler = ProgramPseudoLabeler(training, SCHEMA, views, is_reliable, rng, DEFAULT_CONFIG)
    labels = labeler.generate_labels(estimator.sample_scenes(probabilities, rng), rng)
    is_correct = [
        expected == question.answer
        for scene, image_labels in zip(scenes, labels, strict=True)
        for question in labeler.decode_labels(image_labels)
        if not is_reliable(question.program)
        and (expected := compute_answer(question.program, scene))
    ]
    assert len(is_correct) > 80
    assert np.mean(is_correct) > 0.9


def test_view_sets_destroy_every_correlated_attribute():
    views = [RECOLOR, FLATTEN]
    color = {"shape", "color"}
    material = {"shape", "material"}
    assert select_view_sets({"shape"}, [color], views) == [(RECOLOR,)]
    assert select_view_sets({"shape"}, [color, material], views) == [(RECOLOR, FLATTEN)]
    assert select_view_sets({"size"}, [color], views) == [(RECOLOR,), (FLATTEN,)]


def test_an_unknown_operation_is_rejected_at_compilation():
    count = Program.parse("scene count")
    with pytest.raises(RedcubeError, match="Unknown program operation for crosscheck 'add'"):
        CompiledPrograms.from_programs([Program("add", (count, count))], SCHEMA)


def test_the_interpreter_rejects_an_unknown_opcode():
    program = Program.parse("scene count scene count equal_integer")
    compiled = CompiledPrograms.from_programs([program], SCHEMA)
    compiled.instructions[-1, 0] = 99
    scenes, _ = sample_examples(REF, 1)
    with pytest.raises(ValueError, match="opcode"):
        compute_consensus_answers(compiled, encode_scenes(*scenes), 1)


def test_the_config_controls_correlations_probes_scenes_and_labels():
    config = CrosscheckConfig(min_cramers_v=1, max_probes=5, scene_samples=2, labels_per_image=3)
    rng = np.random.default_rng(0)
    _, questions = sample_examples(REF, 400)
    assert find_correlated_attributes(questions, config) == set()
    estimator = ProbeSceneEstimator(questions, SCHEMA, [RECOLOR], set(), config)
    assert estimator.probe_count == 5
    scenes = estimator.sample_scenes(torch.zeros(1, 5, len(OUTCOMES)), rng)
    assert scenes[0].counts.shape == (2,)
    labeler = ProgramPseudoLabeler(questions, SCHEMA, [RECOLOR], lambda _: False, rng, config)
    assert labeler.generate_labels(scenes, rng).shape == (1, 3, 2)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("relabel_fractions=[]", "Invalid relabel_fractions"),
        ("relabel_fractions=[0.5, 1.0]", "Invalid relabel_fractions"),
        ("mcmc_chains=0", "Invalid mcmc_chains 0"),
        ("object_cost=nan", "Invalid object_cost nan"),
        ("mcmc_steps=5", "scene_samples=12 must not exceed mcmc_steps=5"),
        ("ema_update_interval=51", "must not exceed ema_time_constant_steps=50"),
    ],
)
def test_an_invalid_hyperparameter_is_rejected(tmp_path, setting, message):
    with pytest.raises(RedcubeError, match=message):
        redcube.adapt(tmp_path, unlabeled=tmp_path, out=tmp_path / "out", config=[setting])


def test_the_docs_list_every_hyperparameter_with_its_default():
    page = (Path(__file__).parents[2] / "docs/crosscheck.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \|", page.partition("## Hyperparameters")[2], re.M)
    documented = {key: json.loads(value) for key, value in rows}
    assert documented == json.loads(json.dumps(asdict(DEFAULT_CONFIG)))
