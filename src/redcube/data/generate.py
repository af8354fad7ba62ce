"""Generate a task's data. Example i depends only on the task, its settings, the seed and i."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from joblib import cpu_count

from redcube.data.images import Size, parse_size
from redcube.data.store import Dataset, Example, Question
from redcube.data.writer import (
    DataSummary,
    SerializedExample,
    SplitSize,
    SplitWriter,
    finish_dataset,
    serialize_example,
)
from redcube.storage.directories import lock_output_directory
from redcube.utils.errors import RedcubeError, require_range, require_seed, translate_memory_errors
from redcube.utils.progress import track_progress
from redcube.utils.types import Json, PathLike
from redcube.utils.workers import create_executor
from redcube.worlds.registry import get_example_source
from redcube.worlds.spec import ExampleSource
from redcube.worlds.task import Task
from redcube.worlds.task_files import resolve_task

MAX_IMAGES = 10_000_000
MIN_IMAGES_FOR_SPLIT_FLOOR = 1_000
MIN_SPLIT_QUESTIONS = 2_400
"""Enough for a 95% interval of 2 points. It applies from `MIN_IMAGES_FOR_SPLIT_FLOOR` images on."""
MIN_PARALLEL_PIXELS = 20_000_000
"""Below this, starting worker processes costs more than it saves."""


@translate_memory_errors()
def generate(
    task: PathLike | Task,
    *,
    out: PathLike,
    images: int | None = None,
    bias: float = 0.0,
    size: str | Size | None = None,
    seed: int = 0,
    shard: str = "1/1",
    workers: int | None = None,
    ray: str | None = None,
) -> DataSummary:
    """Write the splits `train` and `val` (condition A), and `test` and `unseen` (condition B).

    ShapeWorld has no `unseen`. Repeating an interrupted call resumes it.

    Args:
        task: A task's name, a TOML file, or a `Task` such as a `ClevrTask`.
        out: The data directory to create.
        images: The number of training images. The other splits are scaled in proportion.
        bias: The fraction of training objects that follow condition B.
        size: The image size, as `WIDTHxHEIGHT` or a pair. By default, the world's.
        seed: Keys all randomness.
        shard: `K/N` generates only the K-th of N slices of each split, counting from 1.
        workers: The number of processes. By default, one per core for a large job.
        ray: The address of a Ray cluster to generate on.
    """
    directory = Path(out)
    generator = ExampleGenerator.from_options(task, size, bias, seed)
    split_sizes = _compute_split_sizes(generator, images)
    ids = {name: _select_shard(count, shard) for name, count in split_sizes.items()}
    generator.validate()
    is_large = sum(map(len, ids.values())) * math.prod(generator.size) > MIN_PARALLEL_PIXELS
    id_ranges = {name: [indices.start, indices.stop] for name, indices in ids.items()}
    config = generator.to_json() | {"ids": id_ranges}
    default_worker_count = cpu_count() if is_large else 1
    with (
        create_executor(workers, ray, default_worker_count=default_worker_count) as executor,
        lock_output_directory(directory, "data", config, resume=True) as manifest,
    ):
        writers = {
            name: SplitWriter(directory / name, len(ids[name]), generator.size, True)
            for name in ids
        }
        if manifest["finished"]:
            # Finishing again would record the digests of files that were damaged since.
            stored = Dataset(directory).manifest["splits"]
            sizes = {name: SplitSize(n["images"], n["questions"]) for name, n in stored.items()}
        else:
            parts = [(name, rows) for name in writers for rows in writers[name].allocate_parts()]
            generate_part = partial(_generate_part, generator, ids)
            # Only this process writes, so workers need no shared disk and cannot outlive its lock.
            with track_progress("Generating", sum(len(rows) for _, rows in parts)) as advance:
                for (name, rows), examples in executor.map(generate_part, parts):
                    writers[name].write_serialized(rows, examples)
                    advance(len(rows))
            sizes = {name: writer.merge_parts() for name, writer in writers.items()}
            finish_dataset(
                directory,
                sizes,
                image_size=generator.size,
                schema=generator.task.schema,
                held_out=generator.task.held_out,
                world=generator.task.WORLD,
                shard=[int(number) for number in shard.split("/")],
            )
        for writer in writers.values():
            writer.delete_parts()
    return DataSummary(directory, sizes)


@dataclass(frozen=True)
class ExampleGenerator:
    """Everything that the examples depend on."""

    task: Task
    size: Size
    bias: float
    seed: int

    @classmethod
    def from_options(
        cls, task: PathLike | Task, size: str | Size | None, bias: float, seed: int
    ) -> Self:
        task = resolve_task(task)
        size = get_example_source(task).image_size if size is None else size
        return cls(task, parse_size(size), bias, seed)

    @cached_property
    def source(self) -> ExampleSource:
        """Cached, so that it is pickled for workers in which the world is not registered."""
        return get_example_source(self.task)

    def to_json(self) -> Json:
        """A task is stored under its field names, which are also the keys of a task file."""
        return {"task": asdict(self.task), "size": self.size, "bias": self.bias, "seed": self.seed}

    def validate(self) -> None:
        require_range("--bias", self.bias, 0, 1)
        require_seed(self.seed)
        if self.bias and not self.task.held_out:
            raise RedcubeError(f"{self.task.name} holds nothing out, so --bias has no meaning.")
        width, height = self.size
        if self.source.requires_square_images and width != height:
            raise RedcubeError(f"--size must be square for {self.task.name}, not {width}x{height}.")
        if self.source.validate_capacity:
            self.source.validate_capacity(self.task)
        for split in ("train", "test"):
            self.generate_example(split, 0)

    def generate_example(self, split: str, index: int) -> Example:
        scene, questions = self.source.sample_example(self.task, self.seed, split, index, self.bias)
        output = self.source.render_scene(scene, self.size)
        boxes = zip(scene.objects, output.boxes, strict=True)
        first_id = index * self.task.questions
        return Example(
            id=index,
            filename=self.source.filename_template.format(split=split, index=index),
            image=output.image,
            mask=output.mask,
            scene=replace(scene, objects=tuple(replace(item, box=box) for item, box in boxes)),
            questions=[
                Question(*fields)._replace(id=question_id)
                for question_id, fields in enumerate(questions, first_id)
            ],
        )


def _generate_part(
    generator: ExampleGenerator, ids: Mapping[str, range], part: tuple[str, range]
) -> list[SerializedExample]:
    split, rows = part
    return [serialize_example(generator.generate_example(split, ids[split][row])) for row in rows]


def _compute_split_sizes(generator: ExampleGenerator, image_count: int | None) -> dict[str, int]:
    task = generator.task
    splits = generator.source.splits
    if set(task.images) != set(splits) or min(task.images.values()) < 1:
        raise RedcubeError(f"A task's `images` needs a count above 0 for each of {splits}.")
    image_count = task.images["train"] if image_count is None else image_count
    require_range("--images", image_count, 1, MAX_IMAGES)
    has_floor = image_count >= MIN_IMAGES_FOR_SPLIT_FLOOR
    min_count = math.ceil(MIN_SPLIT_QUESTIONS / task.questions) if has_floor else 1
    scale = image_count / task.images["train"]
    others = {name: max(min_count, round(task.images[name] * scale)) for name in splits[1:]}
    return {"train": image_count} | others


def _select_shard(count: int, shard: str) -> range:
    number, _, total = shard.partition("/")
    if not (number.isdecimal() and total.isdecimal() and 1 <= int(number) <= int(total)):
        raise RedcubeError(f"--shard is K/N with K from 1 to N, such as 2/4, not {shard!r}.")
    return range(count * (int(number) - 1) // int(total), count * int(number) // int(total))
