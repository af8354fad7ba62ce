import contextlib
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redcube.data.clevr_format import read_scenes
from redcube.logic import Program, compute_answer
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.grammar import build_grammar_vocabulary
from redcube.worlds.clevr.parser import parse
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.clevr.wording import word

WORDS = sorted(build_grammar_vocabulary(SCHEMA))


def read_real_questions(dataset_directory, split):
    path = dataset_directory / "questions" / f"CLEVR_{split}_questions.json"
    return json.loads(path.read_text())["questions"]


def build_stored_program(nodes, node_index=-1):
    node = nodes[node_index]
    inputs = [build_stored_program(nodes, index) for index in node["inputs"]]
    return Program.from_function(
        node.get("function") or node["type"], inputs, *node["value_inputs"]
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_questions_parse_to_stored_programs_and_answers(real_clevr, split):
    examples = read_scenes(real_clevr / "scenes" / f"CLEVR_{split}_scenes.json")
    scenes = {example.id: example.scene for example in examples}
    for entry in read_real_questions(real_clevr, split):
        program = parse(entry["question"])
        assert program == build_stored_program(entry["program"]), entry["question"]
        stored_answer = entry["answer"]
        expected = (
            ("no", "yes")[stored_answer] if isinstance(stored_answer, bool) else str(stored_answer)
        )
        assert compute_answer(program, scenes[entry["image_index"]]) == expected


def test_vocabulary_matches_real_questions(real_clevr):
    text = " ".join(entry["question"] for entry in read_real_questions(real_clevr, "val"))
    assert set(re.findall("[a-z]+|;", text.lower())) == set(WORDS)


def test_parse_ignores_case_whitespace_and_adjective_order():
    expected = (
        "scene filter_size[large] filter_color[red] filter_shape[sphere] unique query_material"
    )
    assert str(parse("  WHAT is the\tred  big ball made of ")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ? ", "empty"),
        ("Why is the cube red?", "'why' is not understood at the start"),
        ("What color is the big pyramid?", "'pyramid' is not understood after 'color is the big'"),
        ("Is there a red blue cube?", "'blue' is not understood"),
        ("What color is the cube left of", "ends too early"),
        ("Is there a cube" + " behind the cube" * 30, "94 words; the limit is 80"),
        (
            "Is there a cube that is behind the ball that is behind the cylinder and left of "
            "the red thing that is behind the block and left of the blue thing?",
            "ambiguous",
        ),
    ],
)
def test_parse_error_names_the_cause(text, message):
    with pytest.raises(RedcubeError, match=message):
        parse(text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.lists(st.sampled_from(WORDS)).map(" ".join))
def test_arbitrary_text_parses_or_raises_redcube_error(text):
    for prefix in "", "how many ", "is there a cube that is ":
        with contextlib.suppress(RedcubeError):
            assert parse(prefix + text).question_type


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("scene unique", "No rule of the CLEVR grammar matches"),
        ("scene filter_color[red] filter_color[blue] count", "twice"),
        ("scene unique relate[above] count", "Unknown relation"),
    ],
)
def test_text_generation_rejects_program_outside_grammar(program, message):
    with pytest.raises(RedcubeError, match=message):
        word(Program.parse(program), random.Random(0))
