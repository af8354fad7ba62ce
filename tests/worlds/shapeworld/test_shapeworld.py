"""ShapeWorld captions: labels, wording and text-only cues."""

import math
import operator
import random
import re
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

import redcube
from redcube import RedcubeError, ShapeWorldTask
from redcube.data.generate import ExampleGenerator
from redcube.logic import Program, Scene, compute_answer
from redcube.worlds.shapeworld.schema import COLORS, SHAPES, make_object
from redcube.worlds.shapeworld.task import TASKS
from redcube.worlds.shapeworld.wording import format_caption

NOUN = rf"(?:(?:{'|'.join(COLORS)}) )?(?:{'|'.join(SHAPES)}|shape)(?:e?s)?"
# The geometry key and sign for each word stem.
SCALES_BY_STEM = {
    "left": ("x", -1),
    "right": ("x", 1),
    "above": ("y", -1),
    "below": ("y", 1),
    "upper": ("y", -1),
    "lower": ("y", 1),
    "small": ("area", -1),
    "big": ("area", 1),
    "dark": ("shade", -1),
    "light": ("shade", 1),
}
MODIFIERS = {
    "less than": operator.lt,
    "at most": operator.le,
    "exactly": operator.eq,
    "not": operator.ne,
    "at least": operator.ge,
    "more than": operator.gt,
}
NUMBERS = ["zero", "one", "two", "three", "four", "five"]
FRACTIONS = {
    "no": "0",
    "a quarter of the": "1/4",
    "a third of the": "1/3",
    "half the": "1/2",
    "two thirds of the": "2/3",
    "three quarters of the": "3/4",
    "all": "1",
}


def evaluate_text(text, objects):
    """Reference implementation: evaluate a caption from its text, without using programs."""

    def find_objects(phrase):
        singulars = {re.sub("(?<=ss)es$|(?<!s)s$", "", token) for token in phrase.split()}
        required_values = singulars - {"shape", "a", "an"}
        return [item for item in objects if required_values <= {*item.attributes.values()}]

    def get_position(item):
        return item.geometry["x"], item.geometry["y"]

    def make_sort_key(comparison, landmark_phrase=None):
        if landmark_phrase:
            (landmark,) = find_objects(landmark_phrase)
            sign = -1 if "clos" in comparison else 1
            return lambda item: sign * math.dist(get_position(item), get_position(landmark))
        key, sign = next(scale for stem, scale in SCALES_BY_STEM.items() if stem in comparison)
        return lambda item: sign * item.geometry[key]

    for pattern, connective in (
        ("(.*) if and only if (.*)", operator.eq),
        ("if (.*?) ((?:there is|(?<!is )an?) .* is .*|there is .*)", operator.le),
        ("(.*) if (.*)", operator.ge),
        ("(.*) and (.*)", operator.and_),
        ("(.*) or (.*)", operator.or_),
    ):
        if match := re.fullmatch(pattern, text):
            return connective(*(evaluate_text(clause, objects) for clause in match.groups()))
    if match := re.fullmatch(f"there is an? ({NOUN})", text):
        return bool(find_objects(match[1]))
    modifiers = "|".join(MODIFIERS)
    quantities = "|".join([*FRACTIONS, *NUMBERS])
    if match := re.fullmatch(f"({modifiers}) ({quantities}) ({NOUN}) (?:is|are) (.*)", text):
        compare = MODIFIERS[match[1]]
        restrictor = find_objects(match[3])
        count = sum(item in restrictor for item in find_objects(match[4]))
        if match[2] in NUMBERS:
            return compare(count, NUMBERS.index(match[2]))
        return compare(Fraction(count, len(restrictor) or 1), Fraction(FRACTIONS[match[2]]))
    if match := re.fullmatch(rf"the ({NOUN}) (\w+) (?:to|from) the ({NOUN}) is (.*)", text):
        candidates = [item for item in find_objects(match[1]) if item not in find_objects(match[3])]
        return max(candidates, key=make_sort_key(match[2], match[3])) in find_objects(match[4])
    if match := re.fullmatch(rf"the (\w+) ({NOUN}) is (.*)", text):
        return max(find_objects(match[2]), key=make_sort_key(match[1])) in find_objects(match[3])
    if match := re.fullmatch(f"an? ({NOUN}) is (not )?(.+) an? ({NOUN})", text):
        subjects = find_objects(match[1])
        is_negated = bool(match[2])
        relation = match[3]
        references = find_objects(match[4])
        if attribute_match := re.fullmatch(r"(the same|a different) (\w+) \w+", relation):
            comparison, attribute = attribute_match.groups()

            def is_related(subject, reference):
                is_same = subject.attributes[attribute] == reference.attributes[attribute]
                return subject is not reference and is_same == (comparison == "the same")
        else:
            landmark_match = re.fullmatch(rf"\w+ \w+ the ({NOUN}) than", relation)
            sort_key = make_sort_key(relation, landmark_match and landmark_match[1])

            def is_related(subject, reference):
                is_landmark = landmark_match and reference in find_objects(landmark_match[1])
                return sort_key(subject) > sort_key(reference) and not is_landmark

        return any(
            any(is_related(subject, reference) for reference in references) != is_negated
            for subject in subjects
        )
    subject, predicate = re.fullmatch(f"an? ({NOUN}) is (.*)", text).groups()
    return any(item in find_objects(predicate) for item in find_objects(subject))


@cache
def generate_examples(name, split="train", as_published=False, count=60):
    generator = ExampleGenerator.from_options(
        replace(TASKS[name], as_published=as_published), None, 0, seed=7
    )
    return [generator.generate_example(split, index) for index in range(count)]


def collect_questions(examples):
    return [question for example in examples for question in example.questions]


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("name", TASKS)
def test_every_label_matches_its_caption_text(name, as_published):
    examples = generate_examples(name, "test", as_published)
    for example in examples:
        for question in example.questions:
            assert (
                compute_answer(Program.parse(str(question.program)), example.scene)
                == question.answer
            )
            is_true = evaluate_text(question.text.removesuffix(" ."), example.scene.objects)
            assert is_true == (question.answer == "yes"), question.text
    labels = [question.answer == "yes" for question in collect_questions(examples)]
    assert 0.4 < np.mean(labels) < 0.6


def test_original_labels_match_examples_rules_but_not_corrected_rules(real_shapeworld):
    result = redcube.check(real_shapeworld.path, rules="examples")
    assert (result.questions, result.agree, result.unchecked) == (4_000, 4_000, 0)
    corrected_results = redcube.check(real_shapeworld.path).splits
    assert corrected_results["quantification-ratio"].agree == 500 - 13  # 13 captions are ties.
    assert corrected_results["existential-full"].agree == 500


def test_wording_reproduces_original_captions(real_shapeworld):
    def normalize_predicate(text):
        return re.sub(r"is an? (\w+) shape \.", r"is \1 .", text)

    rng = random.Random(0)
    for question in collect_questions(example for split in real_shapeworld for example in split):
        if "stands_by" in str(question.program):  # The original later changed this wording.
            continue
        text = re.sub(r"^(.* a third of .*) is (?:an? )?(.*) \.", r"\1", question.text)
        expected = normalize_predicate(text)
        wordings = (normalize_predicate(format_caption(question.program, rng)) for _ in range(200))
        assert any(wording.startswith(expected) for wording in wordings), question.text


@pytest.mark.parametrize("name", TASKS)
def test_labels_are_balanced_for_each_caption_pattern_by_default(name):
    def compute_pattern(program):
        value_indices = {}
        text = re.sub(
            r"(?<=filter_).*?\]",
            lambda match: match[0][0] + str(value_indices.setdefault(match[0], len(value_indices))),
            str(program),
        )
        return re.sub(
            "left|right|above|below|smaller|bigger|darker|lighter|closer|farther", "", text
        )

    label_imbalance = Counter()
    for question in collect_questions(generate_examples(name)):
        label_imbalance[compute_pattern(question.program)] += 1 if question.answer == "yes" else -1
        for combination in TASKS[name].held_out:
            template = r"{color} {shape}|(?<!the ){color} shapes? (is an?|are) {shape}"
            assert not re.search(template.format(**combination), question.text)
    assert len(label_imbalance) > 5 and not any(label_imbalance.values())


@pytest.mark.parametrize("name", ["shapeworld-single-shape", "shapeworld-existential"])
def test_labels_are_balanced_for_captions_with_held_out_combinations(name):
    label_counts = Counter(
        question.answer
        for question in collect_questions(generate_examples(name, "test"))
        for combination in TASKS[name].held_out
        if all(value in question.text for value in combination.values())
        and not (combination["shape"] == "circle" and "semicircle" in question.text)
    )
    assert label_counts["yes"] == label_counts["no"] > 40


def test_single_attribute_captions_have_both_labels_in_large_scenes():
    labels = {
        question.answer
        for example in generate_examples("shapeworld-existential")
        for question in example.questions
        if len(example.scene.objects) > 5 and str(question.program).count("filter") == 1
    }
    assert labels == {"yes", "no"}


def test_as_published_preserves_text_only_cues():
    questions = collect_questions(generate_examples("shapeworld-numbers", "test", True))
    labels = {
        question.answer for question in questions if question.text.startswith("at least zero")
    }
    assert labels == {"yes"}


@pytest.mark.parametrize("name", TASKS)
def test_only_test_scenes_have_held_out_combinations_and_counts(name):
    task = TASKS[name]

    def has_held_out_object(example):
        return any(task.is_held_out(item.attributes) for item in example.scene.objects)

    train_examples = generate_examples(name)
    test_examples = generate_examples(name, "test")
    assert not any(map(has_held_out_object, train_examples))
    assert all(map(has_held_out_object, test_examples))
    train_counts = {len(example.scene.objects) for example in train_examples}
    test_counts = {len(example.scene.objects) for example in test_examples}
    assert train_counts <= {*task.counts}
    assert test_counts - {*task.counts} == {*task.held_out_counts}
    expected_ops = {
        (construction.op, construction.attribute) for construction in task.constructions
    }
    actual_ops = {
        (node.op, node.attribute)
        for question in collect_questions(train_examples)
        for node in question.program.iterate_nodes()
    }
    assert expected_ops <= actual_ops


def test_a_difference_within_the_margin_is_undefined():
    def compute_answers(red_x, red_y=0.5):
        geometry = {"width": 0.1, "height": 0.1, "rotation": 0, "shade": 0}
        red = make_object("red", "cross", x=red_x, y=red_y, **geometry)
        scene = Scene((red, make_object("blue", "cross", x=0.5, y=0.5, **geometry)))
        prefix = "scene filter_color[red] scene filter_color[blue] stands[left]"
        return [
            compute_answer(Program.parse(f"{prefix} {suffix}"), scene)
            for suffix in ("some", "not some")
        ]

    assert compute_answers(0.3) == ["yes", "no"]
    assert compute_answers(0.7) == ["no", "yes"]
    assert compute_answers(0.45) == compute_answers(0.3, red_y=0.1) == [None, None]


def test_examples_are_independent_of_image_count_and_shard(tmp_path):
    full_path = redcube.generate("shapeworld-relational", out=tmp_path / "a", images=8).data
    shard_path = redcube.generate(
        "shapeworld-relational", out=tmp_path / "b", images=6, shard="2/2"
    ).data
    assert redcube.Dataset(full_path).split_names == ("train", "val", "test")
    expected = redcube.Dataset(full_path)["train"][3]
    actual = redcube.Dataset(shard_path)["train"][0]
    assert expected.image.shape == (64, 64, 3) and (expected.image == actual.image).all()
    assert expected.questions == actual.questions
    assert redcube.check(full_path).agree == 80


@pytest.mark.parametrize("name", TASKS)
def test_a_contrast_pair_has_one_caption_with_opposite_labels(name):
    generator = ExampleGenerator.from_options(replace(TASKS[name], contrast=True), None, 0, 0)
    for index in range(0, 12, 2):
        pair = [generator.generate_example("train", index + offset) for offset in (0, 1)]
        scenes = [example.scene for example in pair]
        (first,), (second,) = (example.questions for example in pair)
        assert first.text == second.text and {first.answer, second.answer} == {"yes", "no"}
        assert [compute_answer(first.program, scene) for scene in scenes] == [
            first.answer,
            second.answer,
        ]
        if first.program.op == "the":  # The selector must have a referent in both scenes.
            has_referent = Program("the", (first.program.inputs[0], Program("scene")))
            assert [compute_answer(has_referent, scene) for scene in scenes] == ["yes", "yes"]
        first_objects, second_objects = (scene.objects for scene in scenes)
        assert len(first_objects) == len(second_objects)
        assert sum(item not in second_objects for item in first_objects) <= 3


def test_a_task_file_configures_shapes_colors_relations_and_words(tmp_path):
    words = ["a", "an", "is", "above", "below", "red", "orange", "circle", "cross", "shape"]
    (tmp_path / "task.toml").write_text(f"""
        base = "shapeworld-relational"
        colors = {{ orange = [255, 128, 0] }}
        only = {{ color = ["red", "orange", "blue"], shape = ["circle", "cross"] }}
        relations = ["above", "below", "left"]
        words = {words}
    """)
    data = redcube.Dataset(
        redcube.generate(tmp_path / "task.toml", out=tmp_path / "d", images=30).data
    )
    used_words = {
        token for question in collect_questions(data["train"]) for token in question.text.split()
    }
    assert used_words == {*words, "."}
    used_values = {
        value
        for example in data["train"]
        for item in example.scene.objects
        for value in item.attributes.values()
    }
    assert used_values == {"red", "orange", "blue", "circle", "cross"}
    assert data.held_out == ({"color": "blue", "shape": "circle"},)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"relations": ["beside"]}, "Unknown relation 'beside'"),
        ({"form": "superlatives", "relations": ["same-color"]}, "need one of: left"),
        ({"words": ["sqare"]}, "Unknown word 'sqare'"),
        ({"overlap": 0.9}, "overlap must be between"),
        ({"negation": 0.5}, "for relational captions"),
        ({"counts": []}, "at least one number"),
        ({"colors": {"left": [1, 2, 3]}}, "already has a meaning"),
        ({"form": "relational", "counts": [1]}, "Allow more objects"),
        ({"words": ["red"], "counts": [1]}, "more words"),
    ],
)
def test_an_invalid_task_raises_before_writing(tmp_path, settings, message):
    with pytest.raises(RedcubeError, match=message):
        redcube.generate(ShapeWorldTask(**settings), out=tmp_path / "data", images=2)
    assert not (tmp_path / "data").exists()
