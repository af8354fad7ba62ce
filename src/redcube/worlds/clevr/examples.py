"""Sample one CLEVR example: a scene and its questions."""

import random
from collections.abc import Sequence

import numpy as np

from redcube.logic import Scene
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.questions import GeneratedQuestion, ask_about
from redcube.worlds.clevr.scenes import sample_scene, validate_capacity
from redcube.worlds.clevr.task import ClevrTask
from redcube.worlds.task import SPLITS

__all__ = ["sample_example", "validate_capacity"]

MAX_SCENE_ATTEMPTS = 200


def sample_example(
    task: ClevrTask, seed: int, split: str, index: int, bias: float
) -> tuple[Scene, Sequence[GeneratedQuestion]]:
    """Sample scenes until one allows at least one question, and return it with its questions.

    Args:
        task: Defines the allowed objects and the question families.
        seed: The dataset seed. With `split` and `index`, it determines the example.
        split: One of `SPLITS`.
        index: The index of the example within `split`.
        bias: The probability that an object in `train` follows condition B. That probability is 0
            in `val` and 1 in the other splits.
    """
    rng = np.random.default_rng([seed, SPLITS.index(split), index])
    condition_b_probability = {"train": bias, "val": 0.0}.get(split, 1.0)
    for _ in range(MAX_SCENE_ATTEMPTS):
        scene = sample_scene(task, rng, condition_b_probability)
        question_rng = random.Random(rng.bytes(8))
        questions = ask_about(
            scene, task.schema, task.families, task.questions, question_rng, one_word=task.one_word
        )
        if questions:
            return scene, questions
    raise RedcubeError(
        f"No question could be generated in {MAX_SCENE_ATTEMPTS} scenes with "
        f"families={list(task.families)} and objects={list(task.objects)}. "
        "Add families or allow more objects."
    )
