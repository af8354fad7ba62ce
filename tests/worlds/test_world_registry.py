"""Checks that every registered world with tasks must pass."""

import numpy as np
import pytest

from redcube.data.generate import ExampleGenerator
from redcube.logic import compute_answer
from redcube.worlds.registry import WORLDS

TASKS = [world.source.tasks[0] for world in WORLDS.values() if world.source]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_examples_are_deterministic_and_their_programs_give_their_answers(task):
    generator = ExampleGenerator.from_options(task, "32x32", 0, 0)
    for index in range(3):
        example, repeated = (generator.generate_example("train", index) for _ in range(2))
        assert np.array_equal(example.image, repeated.image)
        assert example.questions == repeated.questions
        assert not any(task.is_held_out(item.attributes) for item in example.scene.objects)
        for question in example.questions:
            assert compute_answer(question.program, example.scene) == question.answer
