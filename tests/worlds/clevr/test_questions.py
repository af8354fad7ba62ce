import json
import os
import random
import re
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import mean

import numpy as np
import pytest

from redcube.logic import (
    Program,
    Scene,
    SceneObject,
    compute_answer,
    execute_program,
    find_referents,
)
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.grammar import build_grammar_vocabulary, split_filters
from redcube.worlds.clevr.parser import parse
from redcube.worlds.clevr.questions import ask_about
from redcube.worlds.clevr.scenes import sample_scene
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.clevr.task import TASKS

ALL_FAMILIES = range(90)
SCENE_NODE = Program("scene")


def generate_task_questions(task, scene_count):
    """Return seeded (scene, question) pairs for `scene_count` scenes of `task`."""
    scene_rng = np.random.default_rng(0)
    question_rng = random.Random(0)
    return [
        (scene, question)
        for scene in (sample_scene(task, scene_rng) for _ in range(scene_count))
        for question in ask_about(
            scene, task.schema, task.families, task.questions, question_rng, one_word=task.one_word
        )
    ]


def build_diagonal_scene(*descriptions):
    """Build a scene from strings such as "large red metal cube", front left to back right."""
    objects = tuple(
        SceneObject(dict(zip(SCHEMA.attributes, description.split(), strict=True)))
        for description in descriptions
    )
    lower_masks = tuple((1 << index) - 1 for index in range(len(descriptions)))
    higher_masks = tuple(
        (1 << len(descriptions)) - (2 << index) for index in range(len(descriptions))
    )
    return Scene(
        objects,
        {"left": lower_masks, "front": lower_masks, "right": higher_masks, "behind": higher_masks},
    )


def replace_node(program, old, new):
    if program is old:
        return new
    return program._replace(inputs=tuple(replace_node(child, old, new) for child in program.inputs))


def list_filter_chains(program):
    """Return the (source, filters) of each filter chain in `program`, outermost last."""
    source, filters = split_filters(program)
    chains = [chain for child in source.inputs for chain in list_filter_chains(child)]
    is_set = source.op in ("scene", "relate", "same", "union", "intersect")
    return [*chains, (source, filters)] if is_set else chains


@pytest.fixture(scope="module")
def full_task_questions():
    return generate_task_questions(TASKS["clevr-full"], 1200)


def test_each_scene_has_ten_distinct_questions_with_executor_answers(full_task_questions):
    assert len({(id(scene), question.program) for scene, question in full_task_questions}) == 12_000
    assert all(
        compute_answer(question.program, scene) == question.answer
        for scene, question in full_task_questions
    )


def test_family_frequencies_are_balanced(full_task_questions):
    family_counts = Counter(question.family for _, question in full_task_questions)
    assert all(
        0.45 < family_counts[family] / (len(full_task_questions) / 90) < 1.55
        for family in ALL_FAMILIES
    )


def test_parser_inverts_text_generation(full_task_questions):
    for _, question in full_task_questions[:1500]:
        assert parse(question.text) == question.program, question.text


def test_generated_text_covers_vocabulary(full_task_questions):
    text = " ".join(question.text for _, question in full_task_questions)
    assert set(re.findall("[a-z]+|;", text.lower())) == build_grammar_vocabulary(SCHEMA)


def test_descriptions_do_not_leak_queried_attribute(full_task_questions):
    for scene, question in full_task_questions:
        for node in question.program.iterate_nodes():
            if node.op in ("query", "same"):
                assert node.attribute not in dict(split_filters(node.inputs[0].inputs[0])[1])
        if question.program.op == "query":
            target = find_referents(question.program, scene)[-1]
            for node in question.program.iterate_nodes():
                if node.op == "unique" and execute_program(node, scene) == target:
                    assert question.program.attribute not in dict(split_filters(node.inputs[0])[1])
        if question.program.op == "equal":
            first, second = (
                execute_program(query.inputs[0], scene) for query in question.program.inputs
            )
            assert first != second


def test_both_relations_of_intersection_affect_answer(full_task_questions):
    for scene, question in full_task_questions:
        if question.family in range(31, 36):
            for hop in (node for node in question.program.iterate_nodes() if node.op == "relate"):
                assert (
                    compute_answer(replace_node(question.program, hop, SCENE_NODE), scene)
                    != question.answer
                )


def test_few_hops_are_trivial(full_task_questions):
    is_trivial = []
    for scene, question in full_task_questions:
        for node in question.program.iterate_nodes():
            if node.op in ("unique", "count", "exist"):
                set_node = node.inputs[0]
                source, _ = split_filters(set_node)
                if source.op == "relate":
                    without_relation = replace_node(set_node, source, SCENE_NODE)
                    is_trivial.append(
                        execute_program(without_relation, scene) == execute_program(set_node, scene)
                    )
    assert 0.02 < mean(is_trivial) < 0.12


def get_length_feature(program):
    return min(len(list_filter_chains(program)[-1][1]), 3)


def get_repetition_feature(program):
    *earlier, (_, last) = list_filter_chains(program)
    return any(set(last) & set(filters) for _, filters in earlier)


def get_length_difference_feature(program):
    first, last = (len(list_filter_chains(program.inputs[side])[-1][1]) for side in (0, -1))
    return program.op, np.sign(first - last)


@pytest.mark.parametrize(
    "get_feature", [get_length_feature, get_repetition_feature, get_length_difference_feature]
)
def test_yes_and_no_are_balanced_given_text_feature(full_task_questions, get_feature):
    groups = defaultdict(list)
    for _, question in full_task_questions:
        if question.answer in ("yes", "no"):
            groups[question.program.op, get_feature(question.program)].append(
                question.answer == "yes"
            )
    for group_key, answers in groups.items():
        standard_error = 0.5 / len(answers) ** 0.5
        assert abs(mean(answers) - 0.5) < 4 * standard_error, group_key


def test_anchor_size_is_independent_of_queried_size():
    task = replace(TASKS["clevr-onehop"], families=[74], questions=2)
    is_same_size = [
        size == question.answer
        for _, question in generate_task_questions(task, 600)
        if (size := dict(list_filter_chains(question.program)[0][1]).get("size"))
    ]
    assert len(is_same_size) > 300
    assert mean(is_same_size) == pytest.approx(0.5, abs=0.08)


def test_per_family_majority_baseline_is_below_half(full_task_questions):
    answers = defaultdict(Counter)
    for _, question in full_task_questions:
        answers[question.family][question.answer] += 1
    assert (
        sum(max(counts.values()) for counts in answers.values()) / len(full_task_questions) < 0.48
    )


def test_mean_filter_count_matches_real_questions(full_task_questions, real_clevr):
    real = json.loads((real_clevr / "questions" / "CLEVR_val_questions.json").read_text())
    expected_mean = mean(
        sum(node["function"].startswith("filter") for node in entry["program"])
        for entry in real["questions"]
    )
    actual_mean = mean(
        sum(node.op == "filter" for node in question.program.iterate_nodes())
        for _, question in full_task_questions
    )
    assert actual_mean == pytest.approx(expected_mean, rel=0.05)


def test_ref_descriptions_use_one_canonical_word():
    for _, question in generate_task_questions(TASKS["clevr-ref"], 50):
        [(_, [(attribute, value)])] = list_filter_chains(question.program)
        name = value if attribute == "shape" else f"{value} object"
        assert f"the {name}" in question.text.lower()
        assert parse(question.text) == question.program


def test_small_scene_yields_all_possible_questions():
    scene = build_diagonal_scene("large red metal cube", "large blue metal cube")
    assert len(ask_about(scene, SCHEMA, range(86, 90), 9, random.Random(0), one_word=True)) == 6


@pytest.mark.parametrize("count", [0, 1, 2, 20])
@pytest.mark.parametrize("one_word", [False, True])
def test_identical_objects_yield_only_well_posed_questions(count, one_word):
    scene = build_diagonal_scene(*["large red metal cube"] * count)
    questions = ask_about(scene, SCHEMA, ALL_FAMILIES, 100, random.Random(0), one_word=one_word)
    assert all(compute_answer(question.program, scene) == question.answer for question in questions)
    assert any(question.program.op == "query" for question in questions) == (count == 1)


def test_added_colors_are_generated_and_parsed():
    task = replace(TASKS["clevr-full"], colors={"orange": (255, 110, 0)})
    questions = [
        question for _, question in generate_task_questions(task, 20) if "orange" in question.text
    ]
    assert questions
    assert all(parse(question.text, task.schema) == question.program for question in questions)


def test_unknown_family_is_rejected():
    with pytest.raises(RedcubeError, match="between 0 and 89, not -1"):
        ask_about(build_diagonal_scene("large red metal cube"), SCHEMA, [-1], 1, random.Random(0))


def test_questions_are_independent_of_earlier_calls_and_hash_seed(full_task_questions):
    scene = max((scene for scene, _ in full_task_questions), key=lambda scene: len(scene.objects))
    script = (
        "import random, sys; from redcube.logic import Scene;"
        "from redcube.worlds.clevr.questions import ask_about;"
        "from redcube.worlds.clevr.schema import SCHEMA;"
        "print(ask_about(Scene.from_json(sys.argv[1]), SCHEMA, range(90), 90, random.Random(1)))"
    )
    expected = str(ask_about(scene, SCHEMA, ALL_FAMILIES, 90, random.Random(1)))
    for hash_seed in "12":
        output = subprocess.check_output(
            [sys.executable, "-c", script, scene.to_json()],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert output.strip() == expected
