"""Generate training examples in worker processes, concurrently with training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from redcube.data.generate import ExampleGenerator
from redcube.data.images import Pixels
from redcube.data.store import Question
from redcube.utils.workers import create_process_pool

RawBatch = tuple[Pixels, list[Sequence[Question]]]
"""Images [n, height, width, RGB], and the questions of every image."""

# Sent to every worker once, so that the generators' caches persist between batches.
_worker_generators: dict[str, ExampleGenerator] = {}


@dataclass(frozen=True)
class ExamplePrefetcher:
    generators: Mapping[str, ExampleGenerator]
    pool: Executor | None
    """If None, a batch is generated in this process when its result is requested."""

    def request_batch(self, name: str, indices: Sequence[int]) -> Callable[[], RawBatch]:
        """Request the examples `indices` of generator `name`. Call the result to wait for them."""
        if self.pool is None:
            return partial(_generate_batch, self.generators[name], indices)
        return self.pool.submit(_generate_batch_in_worker, name, indices).result


@contextmanager
def open_prefetcher(
    generators: Mapping[str, ExampleGenerator], worker_count: int
) -> Iterator[ExamplePrefetcher]:
    """Yield a prefetcher of `generators` with `worker_count` processes. 0 disables prefetching."""
    initializer = partial(_register_generators, generators)
    with (
        create_process_pool(worker_count, initializer, drain=True)
        if worker_count
        else nullcontext() as pool
    ):
        yield ExamplePrefetcher(generators, pool)


def _register_generators(generators: Mapping[str, ExampleGenerator]) -> None:
    _worker_generators.update(generators)


def _generate_batch_in_worker(name: str, indices: Sequence[int]) -> RawBatch:
    return _generate_batch(_worker_generators[name], indices)


def _generate_batch(generator: ExampleGenerator, indices: Sequence[int]) -> RawBatch:
    examples = [generator.generate_example("train", index) for index in indices]
    return np.array([example.image for example in examples]), [
        example.questions for example in examples
    ]
