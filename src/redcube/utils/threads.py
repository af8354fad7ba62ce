"""Process images in a thread pool. Pillow and the ray tracer release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from joblib import cpu_count

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 16
JOBS_PER_THREAD = 4


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for `items` in order. Unlike `Executor.map`, read-ahead is bounded."""
    thread_count = min(cpu_count(), MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) >= thread_count * JOBS_PER_THREAD:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
