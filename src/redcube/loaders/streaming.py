"""Training data that is generated on demand, so that no scene repeats."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from redcube.data import generate
from redcube.loaders.labeled import VAL_IMAGES, BatchSampler, TrainingData
from redcube.loaders.prefetch import ExamplePrefetcher, RawBatch, open_prefetcher
from redcube.runtime.device import limit_threads
from redcube.worlds.task import Task

MAX_SAMPLE_IMAGES = 4_000
MAX_WORKERS = 16


@dataclass(frozen=True)
class StreamSampler(BatchSampler):
    prefetcher: ExamplePrefetcher
    name: str
    answers: Container[str]
    """The answers in the model's vocabulary. CLEVR's rarest counts may be missing."""

    def request_batch(self, rng: np.random.Generator, count: int) -> Callable[[], RawBatch]:
        indices = rng.integers(2**40, size=count).tolist()
        collect_generated = self.prefetcher.request_batch(self.name, indices)

        def collect_batch() -> RawBatch:
            images, questions_by_image = collect_generated()
            return images, [
                [question for question in questions if question.answer in self.answers]
                for questions in questions_by_image
            ]

        return collect_batch


class StreamedTrainingData(TrainingData):
    """A stream. A small sample in `temporary_directory` gives the vocabulary and validation set."""

    def __init__(self, prefetcher: ExamplePrefetcher, name: str, temporary_directory: Path) -> None:
        generator = prefetcher.generators[name]
        task = generator.task
        sample_count = min(generator.source.stream_sample_count, MAX_SAMPLE_IMAGES)
        split_sizes = dict.fromkeys(task.images, 1) | {"train": sample_count}
        sample_task = replace(task, images=split_sizes | {"val": VAL_IMAGES})
        super().__init__(
            generate.generate(
                sample_task, out=temporary_directory, seed=generator.seed, workers=1
            ).data
        )
        self.sampler = StreamSampler(prefetcher, name, self.build_vocabulary().answers)
        self.config = {"stream": generator.to_json()}
        self.is_stored = False


@contextmanager
def open_streams(tasks: Mapping[str, Task], seed: int) -> Iterator[dict[str, TrainingData]]:
    """Yield a stream for each of `tasks`. Workers replace up to half of PyTorch's threads."""
    worker_count = min(torch.get_num_threads() // 2, MAX_WORKERS) if tasks else 0
    generators = {
        name: generate.ExampleGenerator.from_options(task, None, 0.0, seed)
        for name, task in tasks.items()
    }
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory,
        open_prefetcher(generators, worker_count) as prefetcher,
        limit_threads(torch.get_num_threads() - worker_count),
    ):
        yield {
            name: StreamedTrainingData(prefetcher, name, Path(temporary_directory, str(index)))
            for index, name in enumerate(tasks)
        }
