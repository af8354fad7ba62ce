"""The interface through which generation, training and evaluation use a world."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from redcube.logic import Program, Scene
from redcube.worlds.render_output import RenderOutput
from redcube.worlds.task import SPLITS, Task

PresetFamily = Literal["questions", "captions"]
"""Selects model architectures and training defaults: for open questions, or true/false captions."""

GENERIC_WORLD = "generic"
MAX_DIFFICULTY = 2


def count_extra_referents(program: Program) -> int:
    """Return 0 for a question that singles out at most one object, 1 for two, and 2 for more."""
    referent_count = sum(node.op == "unique" for node in program.iterate_nodes())
    return min(max(referent_count - 1, 0), MAX_DIFFICULTY)


@dataclass(frozen=True, kw_only=True)
class ExampleSource:
    """How a world generates examples."""

    tasks: Sequence[Task]
    """The world's named tasks. Their `WORLD` is the world's name."""
    sample_example: Callable[[Any, int, str, int, float], tuple[Scene, Sequence[Any]]]
    """Maps the task, seed, split, example index and bias to a scene and its questions, each a tuple
    of text, answer and program. The result must depend on these arguments alone."""
    render_scene: Callable[[Scene, tuple[int, int]], RenderOutput]
    """Maps a scene and (width, height) to its image, mask and boxes."""
    image_size: tuple[int, int]
    splits: Sequence[str] = SPLITS
    filename_template: str = "{split}_{index:06d}.png"
    requires_square_images: bool = False
    validate_capacity: Callable[[Any], None] | None = None
    """Raises RedcubeError if the task's objects cannot fit in a scene."""
    stream_sample_count: int = 400
    """How many images of a stream are enough to contain its whole vocabulary."""
    task_file_examples: Mapping[str, str] = field(default_factory=dict)
    """The world's own task fields that a TOML file may set, each with an example value."""


@dataclass(frozen=True, kw_only=True)
class WorldSpec:
    """A domain of images and questions. Register one with `redcube.register_world`."""

    name: str
    source: ExampleSource | None = None
    """None for a world that is only imported."""
    preset_family: PresetFamily = "questions"
    default_views: Sequence[str] = ("shift", "mirror")
    """The label-preserving augmentations of `train`. `mirror` applies only if programs name left
    and right."""
    get_difficulty: Callable[[Program], int] = count_extra_referents
    """Rates a program from 0 to 2, which selects the default number of training steps."""
    title: str = ""
    """The name in messages, if it differs from `name`."""
    object_nouns: frozenset[str] = frozenset()
    """Words that identify the world's questions in imported data and in a run's vocabulary."""
