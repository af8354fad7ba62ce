"""Generate questions for a scene: schedule the families, then sample programs and their text."""

import random
from collections import deque
from collections.abc import Container, Sequence
from typing import NamedTuple

from redcube.logic import Program, Scene, Schema, compute_answer
from redcube.utils.errors import require_range
from redcube.worlds.clevr.descriptions import DescriptionIndex
from redcube.worlds.clevr.families import FAMILIES
from redcube.worlds.clevr.instantiation import (
    InstantiationError,
    SamplingConfig,
    TemplateInstantiator,
)
from redcube.worlds.clevr.wording import word

MAX_ATTEMPTS_PER_ROUND = 16
MAX_FAILED_ROUNDS = 3  # a family is dropped for the scene after this many rounds without a question
TRIVIAL_HOP_PROBABILITY = 0.1
LARGE_COUNT_PROBABILITY = 0.25
# These families have several possible answers in few scenes (36 needs an object of unique size).
# A weight above 1 moves them forward in the random order, which balances the family frequencies.
FAMILY_WEIGHTS = {10: 2, 31: 6, 36: 5, 38: 6, 39: 2, 41: 2, 55: 2, 56: 2, 57: 3, 62: 2}


class GeneratedQuestion(NamedTuple):
    text: str
    answer: str
    program: Program
    family: int


def ask_about(
    scene: Scene,
    schema: Schema,
    families: Sequence[int],
    count: int,
    rng: random.Random,
    *,
    one_word: bool = False,
) -> list[GeneratedQuestion]:
    """Generate distinct, well-posed questions. Families are used round-robin, in random order.

    Args:
        scene: The scene that the questions refer to.
        schema: The attributes, values and relations that questions may use.
        families: Question family indices, from 0 to 89.
        count: The maximum number of questions. Fewer are returned if the scene allows too few.
        rng: The source of all random choices.
        one_word: Use one attribute value per description, few text templates and no synonyms.
    """
    for family in families:
        require_range("Each index in families", family, 0, len(FAMILIES) - 1)
    descriptions = DescriptionIndex(scene, schema, one_word)
    weighted_families = [
        family for family in families for _ in range(FAMILY_WEIGHTS.get(family, 1))
    ]
    family_order = dict.fromkeys(rng.sample(weighted_families, len(weighted_families)))
    queue = deque((family, 0) for family in family_order)
    questions: dict[Program, GeneratedQuestion] = {}
    while queue and len(questions) < count:
        family, failure_count = queue.popleft()
        program = _sample_new_program(family, descriptions, questions, rng)
        if program:
            result = compute_answer(program, scene)
            assert result is not None, f"sampled an ill-posed program: {program}"
            text = word(program, rng, plain=one_word)
            questions[program] = GeneratedQuestion(text, result, program, family)
        else:
            failure_count += 1
        if failure_count < MAX_FAILED_ROUNDS:
            queue.append((family, failure_count))
    return list(questions.values())


def _sample_new_program(
    family: int,
    descriptions: DescriptionIndex,
    existing_programs: Container[Program],
    rng: random.Random,
) -> Program | None:
    """Return a program of `family` not in `existing_programs`, or None if all attempts fail."""
    config = SamplingConfig(
        allow_trivial_hops=rng.random() < TRIVIAL_HOP_PROBABILITY,
        allow_large_counts=rng.random() < LARGE_COUNT_PROBABILITY,
    )
    for _ in range(MAX_ATTEMPTS_PER_ROUND):
        instantiator = TemplateInstantiator(FAMILIES[family], descriptions, config, rng)
        try:
            program = instantiator.sample_program()
        except InstantiationError:
            continue
        if program not in existing_programs:
            return program
    return None
