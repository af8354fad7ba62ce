"""Weighted mixtures of training data, and curricula of mixtures, as a `TrainingData` subclass."""

import fnmatch
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from pathlib import Path

import numpy as np

from redcube.data.fingerprints import ImageSet
from redcube.data.images import Size, resize
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.labeled import BatchSampler, TrainingData
from redcube.loaders.prefetch import RawBatch
from redcube.loaders.streaming import open_streams
from redcube.logic import Schema
from redcube.models.vocabulary import Vocabulary
from redcube.utils.errors import RedcubeError
from redcube.utils.types import PathLike
from redcube.worlds.registry import WORLDS, get_tasks
from redcube.worlds.task import Task
from redcube.worlds.task_files import resolve_task

DataComponent = PathLike | Task
"""A data directory, or a task to stream, given as a name, a TOML file or a `Task`."""

STAGE_SEPARATOR = "then"


@dataclass(frozen=True)
class Stage:
    parts: Sequence[tuple[DataComponent, float]]
    """The (component, weight) pairs of the stage's mixture."""
    length: float = 1
    """The duration, relative to the other stages."""


TrainingDataSpec = DataComponent | Sequence[DataComponent] | Sequence[Stage]


def parse_stages(data: TrainingDataSpec) -> list[Stage]:
    """Parse `data` into stages.

    For example, `A then=3 A B=2` trains on A, then 3 times as long on A and B weighted 1 to 2.
    """
    stages: list[Stage] = []
    for argument in [data] if isinstance(data, str | os.PathLike | Task) else data:
        if isinstance(argument, Stage):
            stages.append(argument)
            continue
        component, weight = _parse_weight(argument)
        if component == STAGE_SEPARATOR:
            stages = [*(stages or [Stage([])]), Stage([], weight)]
            continue
        last_stage = stages.pop() if stages else Stage([])
        added = ((match, weight) for match in _expand_pattern(component))
        stages.append(Stage([*last_stage.parts, *added], last_stage.length))
    if not stages or not all(stage.parts for stage in stages):
        raise RedcubeError(
            f"Specify a data directory or a task, both before and after each `{STAGE_SEPARATOR}`."
        )
    for stage in stages:
        for weight in (stage.length, *(weight for _, weight in stage.parts)):
            if not 0 < weight < math.inf:
                raise RedcubeError(
                    f"A weight or a stage's length must be finite and above 0, not {weight:g}."
                )
    return stages


def _parse_weight(argument: DataComponent) -> tuple[DataComponent, float]:
    if isinstance(argument, Task):
        return argument, 1
    argument = os.fspath(argument)
    name, _, weight_text = argument.rpartition("=")
    if not name or Path(argument).exists():
        return argument, 1
    try:
        return name, float(weight_text)
    except ValueError:
        raise RedcubeError(
            f"The path {argument} does not exist, and {weight_text!r} is not a numeric weight."
        ) from None


def _expand_pattern(component: DataComponent) -> Sequence[DataComponent]:
    """Expand a glob pattern such as `shapeworld-*` to the matching task names."""
    is_pattern = isinstance(component, str) and not Path(component).exists()
    return (is_pattern and fnmatch.filter(get_tasks(), str(component))) or [component]


@contextmanager
def open_training_data(data: TrainingDataSpec, seed: int) -> Iterator[TrainingData]:
    """Yield the training data that `data` specifies. `seed` determines the streamed examples."""
    stages = parse_stages(data)
    specs: dict[str, DataComponent] = {}
    for component in (component for stage in stages for component, _ in stage.parts):
        name = _get_component_name(component)
        if specs.setdefault(name, component) != component:
            raise RedcubeError(f"Two different tasks are named {name}. Give each a `name`.")
    tasks = {
        name: task
        for name, component in specs.items()
        if (task := _resolve_streamed_task(component))
    }
    stored = {name: TrainingData(name) for name in specs if name not in tasks}
    with open_streams(tasks, seed) as streams:
        components = {name: stored.get(name) or streams[name] for name in specs}
        yield (
            Mixture(stages, components) if len(components) > 1 else next(iter(components.values()))
        )


def _get_component_name(component: DataComponent) -> str:
    return component.name if isinstance(component, Task) else os.fspath(component)


def _resolve_streamed_task(component: DataComponent) -> Task | None:
    if isinstance(component, Task) or Path(component).suffix.lower() == ".toml":
        return resolve_task(component)
    name = os.fspath(component)
    # A misspelled task is reported as such if it starts with the name of a world.
    is_task_name = name in get_tasks() or name.startswith(tuple(f"{world}-" for world in WORLDS))
    is_named = is_task_name and not Path(name).exists()
    return resolve_task(name) if is_named else None


@dataclass(frozen=True)
class MixtureSampler(BatchSampler):
    samplers: Sequence[BatchSampler]
    weights: Sequence[float]
    image_size: Size

    def request_batch(self, rng: np.random.Generator, count: int) -> Callable[[], RawBatch]:
        counts = zip(self.samplers, rng.multinomial(count, self.weights).tolist(), strict=True)
        requests = [sampler.request_batch(rng, size) for sampler, size in counts if size]

        def collect_batch() -> RawBatch:
            batches = [collect() for collect in requests]
            images = [resize(image, self.image_size) for pixels, _ in batches for image in pixels]
            questions_by_image = [questions for _, groups in batches for questions in groups]
            return np.array(images), questions_by_image

        return collect_batch


def _get_primary_priority(component: TrainingData) -> int:
    """Rank CLEVR by most objects, above ShapeWorld by smallest images (upscaling blurs)."""
    if component.world.preset_family == "captions":
        return -math.prod(component.data.image_size)
    return component.max_objects or 0


class Mixture(TrainingData):
    """A mixture whose primary component sets the image size and world, and trains any detector."""

    def __init__(self, stages: Sequence[Stage], components: Mapping[str, TrainingData]) -> None:
        super().__init__(max(components.values(), key=_get_primary_priority).data)
        self.components = components
        self.is_stored = False
        self._exclude_cross_component_duplicates()
        self.excluded_val_image_count = sum(
            component.excluded_val_image_count for component in components.values()
        )
        self.stage_weights = [self._compute_stage_weights(stage) for stage in stages]
        total = sum(stage.length for stage in stages)
        self.stage_end_fractions = list(accumulate(stage.length / total for stage in stages))
        self.config = {
            "parts": [component.config for component in components.values()],
            "shares": self.stage_weights,
            "ends": self.stage_end_fractions,
        }

    def _exclude_cross_component_duplicates(self) -> None:
        """Remove each component's validation images that another component trains on."""
        for other_name, other in self.components.items():
            if not other.is_stored:
                continue
            training_images = ImageSet.from_split(
                other.split, other.train.rows, self.data.image_size
            )
            for name, component in self.components.items():
                if component is other:
                    continue
                is_duplicate = training_images.match_rows(component.val_split, component.val.rows)
                if is_duplicate.all():
                    raise RedcubeError(
                        f"Every validation image of {name} is a training image of {other_name}. "
                        f"Give {name} a val split of other images."
                    )
                component.val = replace(component.val, rows=component.val.rows[~is_duplicate])
                component.excluded_val_image_count += int(is_duplicate.sum())

    def _compute_stage_weights(self, stage: Stage) -> list[float]:
        weights = [
            sum(
                weight
                for component, weight in stage.parts
                if _get_component_name(component) == name
            )
            for name in self.components
        ]
        return [weight / sum(weights) for weight in weights]

    def get_sampler(
        self, progress: float, weight_multipliers: Sequence[float] = (1,)
    ) -> BatchSampler:
        stage = int(np.searchsorted(self.stage_end_fractions[:-1], progress, side="right"))
        weights = np.multiply(self.stage_weights[stage], weight_multipliers)
        samplers = [component.sampler for component in self.components.values()]
        return MixtureSampler(samplers, weights / weights.sum(), self.data.image_size)

    @property
    def has_equal_weights(self) -> bool:
        """Whether the components within each stage have equal weights."""
        return all(len(set(filter(None, weights))) == 1 for weights in self.stage_weights)

    def validate(self, predictor: TorchPredictor) -> dict[str, float]:
        """Return each component's accuracy, and as `val` their mean with the last weights."""
        accuracies = {
            f"val: {name}": component.val.compute_accuracy(predictor)
            for name, component in self.components.items()
        }
        return {
            "val": float(np.dot(list(accuracies.values()), self.stage_weights[-1])),
            **accuracies,
        }

    @cached_property
    def schema(self) -> Schema | None:
        schemas = [component.schema for component in self.components.values()]
        return reduce(Schema.merge_schema, filter(None, schemas)) if all(schemas) else None

    def build_vocabulary(self, initial_vocabulary: Vocabulary = Vocabulary()) -> Vocabulary:  # noqa: B008
        return reduce(
            lambda vocabulary, component: component.build_vocabulary(vocabulary),
            self.components.values(),
            initial_vocabulary,
        )
