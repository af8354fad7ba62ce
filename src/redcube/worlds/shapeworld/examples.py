"""Sample a ShapeWorld scene and its captions."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from redcube.logic import Program, Scene
from redcube.utils.errors import RedcubeError
from redcube.worlds.shapeworld.captioner import Captioner, is_well_posed_and_false
from redcube.worlds.shapeworld.forms import Construction
from redcube.worlds.shapeworld.scenes import SceneSampler
from redcube.worlds.shapeworld.task import ShapeWorldTask
from redcube.worlds.shapeworld.wording import format_caption

MAX_LAYOUT_ATTEMPTS = 200
MAX_SCENE_ATTEMPTS = 2_000
ATTEMPTS_PER_CONSTRUCTION = 4
ATTEMPTS_PER_OBJECT_COUNT = 25
ATTEMPTS_PER_CAPTION = 6
MAX_CONTRAST_ATTEMPTS = 40


class Caption(NamedTuple):
    text: str
    answer: str
    program: Program


def validate_capacity(task: ShapeWorldTask) -> None:
    """Raise RedcubeError if the largest object count of `task` does not fit in a scene."""
    _sample_scene(SceneSampler(task, random.Random(0)), max([*task.counts, *task.held_out_counts]))


def sample_example(
    task: ShapeWorldTask, seed: int, split: str, index: int, bias: float
) -> tuple[Scene, Sequence[Caption]]:
    """Sample one scene and its captions. The result depends only on the arguments.

    Args:
        index: The index of the example in `split`.
        bias: The probability that an object has a held-out combination. Applies only to `train`.
    """
    rng = random.Random(f"{seed} {task.form} {split} {index // 2 if task.contrast else index}")
    is_test = split == "test"
    bias = bias if split == "train" else 0
    for attempt in range(MAX_SCENE_ATTEMPTS):
        # Resample the scene several times for the first caption's construction, so that
        # constructions that few scenes satisfy remain frequent.
        if attempt % ATTEMPTS_PER_CONSTRUCTION == 0:
            construction = rng.choice(task.constructions)
        scene_sampler = SceneSampler(task, rng, is_test, bias)
        if attempt % ATTEMPTS_PER_OBJECT_COUNT == 0:
            object_count = scene_sampler.sample_object_count()
        scene = _sample_scene(scene_sampler, object_count)
        captioner = Captioner(task, scene, rng, allow_held_out=is_test or bias > 0)
        if not (pair := _sample_caption_pair(captioner, construction)):
            continue
        if not task.contrast:
            return scene, sample_captions(captioner, pair)
        if contrast_scene := _sample_contrast_scene(scene_sampler, scene, pair[0].program):
            examples = (scene, pair[:1]), (contrast_scene, [pair[0]._replace(answer="no")])
            return examples[(index + rng.randrange(2)) % 2]
    words_hint = ", or more words" if task.words is not None else ""
    raise RedcubeError(
        f"Could not sample a true and a false caption with form={task.form!r} and "
        f"counts={list(task.counts)} in {MAX_SCENE_ATTEMPTS:,} attempts. "
        f"Allow more objects, shapes or colors{words_hint}."
    )


def _sample_scene(scene_sampler: SceneSampler, object_count: int) -> Scene:
    for _ in range(MAX_LAYOUT_ATTEMPTS):
        if scene := scene_sampler.sample_scene(object_count):
            return scene
    raise RedcubeError(
        f"{object_count} objects do not fit in a scene with overlap={scene_sampler.task.overlap}. "
        "Reduce counts or held_out_counts, or increase overlap."
    )


def _sample_caption_pair(captioner: Captioner, construction: Construction) -> list[Caption]:
    """Return a true and a false caption, or an empty list if sampling fails."""
    if not (programs := captioner.sample_pair(construction)):
        return []
    pair = [
        Caption(format_caption(program, captioner.rng), label, program)
        for program, label in zip(programs, ("yes", "no"), strict=True)
    ]
    if (allowed_words := captioner.task.words) is None:
        return pair
    used_words = {token for caption in pair for token in caption.text.split()[:-1]}
    return pair if used_words.issubset(allowed_words) else []


def sample_captions(captioner: Captioner, first_pair: list[Caption]) -> list[Caption]:
    """Return `task.questions` shuffled captions, or fewer if the attempt limit is reached.

    Args:
        first_pair: A true and a false caption to use before sampling more. May be empty.
    """
    selected = list(
        islice(_iterate_distinct_captions(captioner, first_pair), captioner.task.questions)
    )
    captioner.rng.shuffle(selected)
    return selected


def _iterate_distinct_captions(captioner: Captioner, pair: list[Caption]) -> Iterator[Caption]:
    task = captioner.task
    seen_programs: set[Program] = set()
    for _ in range(ATTEMPTS_PER_CAPTION * task.questions):
        captioner.rng.shuffle(pair)
        if seen_programs.isdisjoint(caption.program for caption in pair):
            seen_programs.update(caption.program for caption in pair)
            yield from pair[:1] if task.as_published else pair
        pair = _sample_caption_pair(captioner, captioner.rng.choice(task.constructions))


def _sample_contrast_scene(
    scene_sampler: SceneSampler, scene: Scene, caption: Program
) -> Scene | None:
    """Resample one object of `scene`, then two, then three, until `caption` is false.

    Return None after `MAX_CONTRAST_ATTEMPTS` attempts.
    """
    object_count = len(scene.objects)
    for attempt in range(MAX_CONTRAST_ATTEMPTS):
        removed_count = min(object_count, 1 + attempt // 15)
        removed_indices = scene_sampler.rng.sample(range(object_count), removed_count)
        retained_objects = [
            item for index, item in enumerate(scene.objects) if index not in removed_indices
        ]
        candidate = scene_sampler.sample_scene(object_count, retained_objects)
        if candidate and is_well_posed_and_false(caption, candidate):
            return candidate
    return None
