import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redcube import RedcubeError
from redcube.logic import Program, Scene, SceneObject, compute_answer, find_referents

# From left to right: a red cube, a red sphere, a blue sphere.
SCENE = Scene(
    tuple(
        SceneObject({"color": color, "shape": shape}, {"x": x}, (0.0, 0.1, 0.2, 0.3))
        for x, (color, shape) in enumerate([("red", "cube"), ("red", "sphere"), ("blue", "sphere")])
    ),
    {"left": (0b000, 0b001, 0b011), "right": (0b110, 0b100, 0b000)},
)
CUBE = "scene filter_shape[cube] unique"
BLUE = "scene filter_color[blue] unique"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("scene count", "3"),
        ("scene filter_color[green] exist", "no"),
        (f"{CUBE} query_color", "red"),
        (f"{CUBE} same_color unique query_shape", "sphere"),
        (f"{CUBE} relate[right] {BLUE} relate[left] intersect count", "1"),
        (f"{CUBE} relate[right] {BLUE} relate[left] union count", "3"),
        (f"{CUBE} query_color {BLUE} query_color equal_color", "no"),
        ("scene count scene count less_than", "no"),
        ("scene count scene count equal_integer", "yes"),
        (f"scene count {CUBE} same_shape count greater_than", "yes"),
        ("scene filter_color[red] unique query_shape", None),
        ("scene filter_color[green] unique relate[left] exist", None),
    ],
)
def test_programs_return_expected_answers(text, expected):
    program = Program.parse(text)
    assert compute_answer(program, SCENE) == expected
    assert str(program) == text


def test_the_queried_object_is_the_last_referent():
    assert find_referents(Program.parse(f"{BLUE} same_shape unique query_color"), SCENE) == [2, 1]


def test_scene_round_trips_through_json():
    assert Scene.from_json(SCENE.to_json()) == SCENE


TOKENS = "scene unique count filter_color[red] filter_color union query_ relate[left] x[ ]"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TOKENS.split()), max_size=6))
def test_any_token_sequence_round_trips_or_raises(tokens):
    try:
        program = Program.parse(" ".join(tokens))
    except RedcubeError:
        return
    assert str(program).split() == tokens
    compute_answer(program, SCENE)
