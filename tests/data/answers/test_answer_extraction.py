import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redcube.data.answers.extraction import extract_answer, extract_from_space
from redcube.data.answers.normalize import canonicalize_answer
from redcube.data.answers.space import AnswerSpaces
from redcube.worlds.clevr.schema import SCHEMA

SHARED_REPLIES = Path(__file__).parents[4] / "shared/cases/reply-styles/replies.jsonl"
CANDIDATES = {
    **SCHEMA.attributes,
    "count": tuple(map(str, range(11))),
    "exist": ("yes", "no"),
    "compare": ("yes", "no"),
    "open": ("truck", "fire truck", "ball", "umbrella", "man", "table", "a", "t-shirt"),
    "letter": tuple("abcd"),
    "option": tuple("abc"),
    "option text": ("a green ball", "a red cube", "a cylinder"),
}
OPTIONS = "Which is nearest?\nA. a green ball\nB. a red cube\nC. a cylinder"
QUESTIONS = {
    "color": "What color is the block left of the green ball?",
    "shape": "What shape is the blue thing?",
    "material": "What is the tiny cylinder made of?",
    "size": "How big is the gray sphere?",
    "count": "How many spheres are there?",
    "exist": "Is there a green cylinder?",
    "compare": "Are there more cubes than spheres?",
    "open": "What is the man holding?",
    "letter": "Which option is right?",
    "option": OPTIONS,
    "option text": OPTIONS,
}
EXPECTED_ANSWERS = {
    "exist": {
        "Yes.": "yes",
        "TRUE": "yes",
        "**No**, it is not.": "no",
        "No there isn't": "no",
        "No\nThe cylinder is brown.": "no",
        "No since the only cylinder is red": "no",
        "Yes, but there is no green cube.": "yes",
        "Yes - next to the ball. It is not shiny.": "yes",
        "There are no cylinders.": "no",
        "There isn't.": "no",
        "I do not see a green cylinder in this image.": "no",
        "The scene contains a small green cylinder.": "yes",
        "There is a red cylinder but no green cylinder.": "no",
        "Let me check whether there is a green cylinder. I see a red one. So no.": "no",
        "The statement is false.": "no",
        "The correct answer is no": "no",
        "Yes. Wait, that one is cyan. Actually, no.": "no",
        "Is there a green cylinder? Answer yes or no.\nYes": "yes",
        '{"reason": "no cube", "answer": true}': "yes",
        "Is there a green cylinder?": None,
        "Is there a green cylinder? Answer with yes or no.": None,
        "There is a blue cylinder.": None,
        "There is no blue cylinder.": None,
        "I cannot tell whether there is a green cylinder.": None,
        "I'm not sure there is a green cylinder.": None,
        "I have no idea": None,
        "No image was provided.": None,
        "That is not true.": "no",
        "There are zero green cylinders.": "no",
        "I don't think so.": "no",
        "Yes, I can help with that. There is no green cylinder.": "no",
        "There may be a green cylinder.": None,
        "If there is a green cylinder, the answer is yes.": None,
        "For the statement to be true, the cylinder must be": None,
        "Yes or no": None,
        "Yes and no.": None,
        "Yes/No": None,
        "Step 1: Find a green cylinder. Step 2:": None,
    },
    "compare": {
        "There are more cubes than spheres.": "yes",
        "There are not more cubes than spheres.": "no",
        "I count 2 cubes and 3 spheres, so the answer is no.": "no",
        "There are fewer cubes than spheres.": "no",
        "There are more spheres than cubes.": None,
        "There are no spheres.": None,
    },
    "count": {
        "four": "4",
        "4.0": "4",
        "None": "0",
        "twenty-one": "21",
        "3.5": "3.5",
        "1.": "1",
        "3 spheres": "3",
        "There is one.": "1",
        "There is only one sphere, the red one.": "1",
        "I see a single ball.": "1",
        "There are no spheres in the picture.": "0",
        "I don't see any spheres.": "0",
        "Two, counting the big one": "2",
        "3. I counted 2 red ones and 1 blue one.": "3",
        "There are 3 spheres: 2 red and 1 blue.": "3",
        "There are 3 spheres and 2 cubes.": "3",
        "There are 3 red spheres.": "3",
        "There are three spheres. Two of them are red. One is blue.": "3",
        "There are 3 spheres. Let me know if you need more.": "3",
        "There are 3 spheres in the image. The first is near the": "3",
        "The number of spheres is 5": "5",
        "Count: 5": "5",
        "2 + 1 = 3": "3",
        "1. A red sphere\n2. A blue sphere\n\nIn total, there are 2.": "2",
        "Red: 2\nBlue: 1\nTotal: 3": "3",
        "Let's count. I see 2 red balls and 2 gray balls. Therefore, there are 4 spheres.": "4",
        "<think>3, or 5?</think><answer> 4 </answer>": "4",
        "3, or 5?</think>4": "4",
        "<think>I see 5 <answer>4</answer>": "4",
        "<think>I see 5</think><answer>4": "4",
        "<answer>4</answer><answer>four</answer>": "4",
        r"I see 2 and 2, so $\boxed{\text{4}}$.": "4",
        "I see 2 and 2. Final answer: 4": "4",
        "**Answer:** 4 (2 red, 2 blue)": "4",
        "**Final Answer**\n\n4": "4",
        '```json\n{"steps": 2, "final_answer": 4}\n```': "4",
        "The answer is 2. Wait, I missed one. So there are 3.": "3",
        "4<|im_end|>": "4",
        "4\nUser: and how many cubes?": "4",
        "Put it in tags, e.g. <answer>1</answer>. Assistant: <answer>4</answer>": "4",
        "Put your answer in tags, e.g. <answer>1</answer>.": None,
        "There are 7 objects in total. 2 of them are spheres.": "2",
        "There are 3 spheres among the 7 objects.": "3",
        "**Answer:** 3\n**Confidence:** 9/10": "3",
        "3\n\nQuestion: How many cubes are there?\nAnswer: 5": "3",
        "There are 4 cubes in the image.": None,
        "So far I have found 2 spheres. Let me check the back for": None,
        "To answer this, I need to look at all 8 objects.": None,
        "3 or 4": None,
        "3-4": None,
        "Between 3 and 4": None,
        "3, maybe 300": None,
        "The answer is 3, but it could be 4.": None,
        "The answer is 3. Or 4.": None,
        "The answer is not 3.": None,
        "<answer>3</answer> or 4": None,
        '{"answer": [3, 4]}': None,
        "one hundred": None,
        "more than 3": None,
        "At least 3 spheres.": None,
        "There is no way to tell": None,
        "I can see 1 red sphere and 1 blue sphere.": None,
        "1. A red sphere\n2. A blue": None,
        "HTTP error 429": None,
        "Request failed after 3 retries": None,
        "<think>So far I count 3": None,
        "Let's see. There are 2 red spheres and": None,
        "So there are 2 on the left. Next, I look at the": None,
        "Step 1: Look.\nStep 2: I see 3.\nFinal answer:": None,
    },
    "color": {
        "It isn't red; it's grey.": "gray",
        "The block left of the green ball is blue.": "blue",
        "The block left of the green ball is green.": "green",
        "It is a red block next to a green ball.": "red",
        "Blue. The ball beside it is green.": "blue",
        "Blue, not purple.": "blue",
        "It is blue rather than purple.": "blue",
        "It's probably light blue.": "cyan",
        "The red one.": "red",
        "It is most likely yellow": "yellow",
        "The block is left of the green ball.": None,
        "The block left of the green ball is pink.": None,
        "The block is silver/gray.": "gray",
        "The block is blue, and the background is gray.": "blue",
        "The ball is green.": None,
        "The cylinder is red.": None,
        "Anything but blue.": None,
        "pink or red": None,
        "red and white": None,
        "Red is not the answer.": None,
        "What color is the block left of the green ball?": None,
        "The options are:\n- red\n- blue": None,
    },
    "shape": {
        "ball": "sphere",
        "There are 3 cubes": "cube",
        "A ball, that is, a sphere": "sphere",
        "The blue thing is a cube, next to a sphere.": "cube",
        "It has the shape of a cylinder.": "cylinder",
        "It is cube-shaped.": "cube",
        "not a cube": None,
        "It doesn't look like a cube.": None,
        "yes, 3, red, cube, metal": None,
    },
    "material": {
        "It is a shiny one": "metal",
        "The tiny cylinder is made of rubber, not metal.": "rubber",
        "It is not made of metal": None,
        "non-metallic": None,
        "First, I keep only the rubber things.": None,
        "Step 1: The tiny cylinder is made of rubber. Step 2: Check the": None,
    },
    "size": {"The gray sphere is tiny.": "small", "Big!": "large"},
    "open": {
        "A ball": "ball",
        "It is a fire truck": "fire truck",
        "The man is holding an umbrella.": "umbrella",
        "The man holds a T-shirt": "t-shirt",
        "He holds the umbrella in his left hand.": "umbrella",
        "A ball or a truck": None,
        "A banana": None,
        "A table lamp.": None,
    },
    "letter": {
        "b": "b",
        "A": "a",
        "(c)": "c",
        "B) the larger one": "b",
        "A. It is the nearest.": "a",
        "Answer: d": "d",
        "The answer is A because it is nearest.": "a",
        "I think option C is right.": "c",
        "A is wrong. The correct option is B.": "b",
        "A cube is shown.": None,
        "I am a language model.": None,
        "A or B": None,
        "A, B": None,
    },
    "option": {
        "It is a red cube.": "b",
        "B. a red cube": "b",
        "a cylinder": "c",
        OPTIONS: None,
        OPTIONS + "\nC": "c",
        "A. a green ball\nB. a red cube": None,
    },
    "option text": {"B": "a red cube", "The answer is (C).": "a cylinder"},
}


def extract(reply, question_type):
    return extract_answer(reply, CANDIDATES[question_type], QUESTIONS[question_type])


@pytest.mark.parametrize("question_type", EXPECTED_ANSWERS)
def test_replies_give_the_expected_answer(question_type):
    expected = EXPECTED_ANSWERS[question_type]
    actual = {reply: extract(reply, question_type) for reply in expected}
    assert {reply: answer for reply, answer in actual.items() if answer != expected[reply]} == {}


@pytest.mark.skipif(not SHARED_REPLIES.exists(), reason=f"{SHARED_REPLIES} is absent")
def test_shared_reply_styles_give_the_expected_answer():
    rows = [json.loads(line) for line in SHARED_REPLIES.read_text(encoding="utf-8").splitlines()]
    assert [
        (row["reply"], answer)
        for row in rows
        if (
            answer := extract_answer(
                row["reply"], CANDIDATES[row["question_type"]], row["question"]
            )
        )
        != row["expected"]
    ] == []


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["Yes", " yes. ", True, "TRUE"], "yes"),
        ([3, "3", 3.0, "3.00", "3,0", "Three", "<answer> 3 </answer>"], "3"),
        ([0, 0.0, "zero"], "0"),
        ([None, "", " ", float("nan")], ""),
        (["3.000"], "3.000"),
        (["Ball"], "ball"),
        (["Café sign", "cafe\u0301\u00a0sign"], "café sign"),
    ],
)
def test_spellings_of_a_label_are_one_class(spellings, expected):
    assert set(map(canonicalize_answer, spellings)) == {expected}


WRAPPERS = [
    "{}",
    "{}.",
    "**{}**",
    "<answer>{}</answer>",
    "\\boxed{{{}}}",
    '{{"answer": "{}"}}',
    "The answer is {}.",
    "Answer: {}\nExplanation: I looked closely.",
    "{}\n\nExplanation: I looked closely.",
    "<think>Perhaps 7, or a purple cube.</think>\n{}",
    "Step 1: Find the objects.\nStep 2: Compare them.\nTherefore, it is {}.",
]
CLOSED_TYPES = ["color", "shape", "material", "size", "count", "exist", "letter"]


def get_spellings(question_type):
    answers = CANDIDATES[question_type]
    return [answer.upper() if question_type == "letter" else answer for answer in answers]


@pytest.mark.parametrize("question_type", CLOSED_TYPES)
def test_every_wrapper_preserves_every_answer(question_type):
    for answer in get_spellings(question_type):
        for wrapper in WRAPPERS:
            reply = wrapper.format(answer)
            assert extract(reply, question_type) == answer.lower(), reply


@pytest.mark.parametrize("question_type", CLOSED_TYPES)
def test_listed_answers_get_no_credit(question_type):
    rng = random.Random(0)
    answers = get_spellings(question_type)
    for separator in [", ", " ", " or ", " and ", "/", "\n", "; ", " or maybe ", ", ", "\n- "]:
        for wrapper in WRAPPERS:
            listed = rng.sample(answers, rng.randint(2, len(answers)))
            reply = wrapper.format(separator.join(listed))
            assert extract(reply, question_type) is None, reply


@pytest.mark.parametrize("question_type", CLOSED_TYPES)
@pytest.mark.parametrize(
    "template",
    [
        "I don't think it is {}.",
        "I do not believe the answer is {}.",
        "It is definitely not {}.",
        "I can't tell if it's {}",
        "<answer>not {}</answer>",
        "<think>It is {}",
        "Step 1: Check for {} first. Step 2: Look at the",
    ],
)
def test_negated_or_truncated_answers_get_no_credit(question_type, template):
    for answer in get_spellings(question_type):
        assert extract(template.format(answer), question_type) is None, answer


def test_labels_of_a_split_are_not_synonyms_or_parts_of_each_other():
    spaces = AnswerSpaces(["sphere", "ball", "red", "dark red", "yes"], None)

    def extract_for_label(reply, label):
        return extract_from_space(reply, spaces.get_space(label, ""), "")

    assert extract_for_label("It is a ball.", "sphere") is None
    assert extract_for_label("It is a ball.", "ball") == "ball"
    assert extract_for_label("It is dark red.", "red") is None
    assert extract_for_label("It is dark red.", "dark red") == "dark red"


FRAGMENTS = ["<answer>", "</answer>", "<think>", "</think>", "\\boxed{", "}", "**", "\n", ". ", " "]
FRAGMENTS += ["answer", ":", "Step 1", "1.", "no", "3", "red", "A", "the", "so", "wait", "total"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12),
    st.sampled_from(["color", "exist", "open", "letter", "option"]),
)
def test_any_text_gives_a_candidate_or_none(fragments, question_type):
    assert extract("".join(fragments), question_type) in (None, *CANDIDATES[question_type])
