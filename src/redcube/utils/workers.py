"""Run independent jobs in local processes or on a Ray cluster."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import urlsplit

import psutil
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from redcube.utils.errors import RedcubeError, require_range

J = TypeVar("J")
R = TypeVar("R")

MAX_WORKERS = 4_096
MAX_RETRIES = 3
CONNECT_TIMEOUT_SECONDS = 10
THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class LocalExecutor:
    """Runs jobs in up to `worker_count` processes, or in this process if one suffices."""

    worker_count: int

    def map(self, function: Callable[[J], R], jobs: Iterable[J]) -> Iterator[tuple[J, R]]:
        """Yield `(job, function(job))` for all `jobs`, in order of completion."""
        jobs = list(jobs)
        if (count := min(self.worker_count, len(jobs))) <= 1:
            yield from ((job, function(job)) for job in jobs)
            return
        with create_process_pool(count) as pool:
            yield from _iterate_completed(lambda job: pool.submit(function, job), jobs, 2 * count)


@dataclass(frozen=True)
class RayExecutor:
    """Runs `worker_count` jobs at a time. A job may be retried, so it must be idempotent."""

    worker_count: int
    ray: ModuleType
    gpus_per_job: int

    def map(self, function: Callable[[J], R], jobs: Iterable[J]) -> Iterator[tuple[J, R]]:
        """See `LocalExecutor.map`."""
        # `ray.remote` rejects a `functools.partial`, so wrap `function`.
        remote = self.ray.remote(num_gpus=self.gpus_per_job, max_retries=MAX_RETRIES)(
            lambda job: function(job)
        )
        try:
            yield from _iterate_completed(
                lambda job: remote.remote(job).future(), jobs, self.worker_count
            )
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from (None if isinstance(error.cause, RedcubeError) else error)
        except self.ray.exceptions.RayError as error:
            cause = str(error).splitlines()[0]
            raise RedcubeError(f"A Ray job failed: {cause} Rerun the command to resume.") from None


@contextmanager
def create_executor(
    count: int | None, address: str | None, *, default_worker_count: int, use_gpus: bool = False
) -> Iterator[LocalExecutor | RayExecutor]:
    """Yield a local executor, or a Ray executor if `address` is given.

    Args:
        count: The number of concurrent jobs. None selects `default_worker_count` locally, and
            the number of cores or GPUs on a cluster.
        address: The Ray cluster as `HOST:PORT` or `auto`, or None for local processes.
        default_worker_count: The default `worker_count` of a local executor.
        use_gpus: Whether every Ray job reserves one GPU, if the cluster has any.
    """
    if count is not None:
        require_range("--workers", count, 1, MAX_WORKERS)
    if address is None:
        yield LocalExecutor(count or default_worker_count)
        return
    with _connect_to_ray(address) as ray:
        resources = ray.cluster_resources()
        gpu_count = int(resources.get("GPU", 0)) if use_gpus else 0
        yield RayExecutor(
            count or gpu_count or int(resources.get("CPU", 1)), ray, min(gpu_count, 1)
        )


@contextmanager
def create_process_pool(
    count: int, initializer: Callable[[], object] = lambda: None, *, drain: bool = False
) -> Iterator[Executor]:
    """Yield a pool whose workers divide the cores, and exit with this block or this process.

    Args:
        count: The number of worker processes.
        initializer: Called once in every worker.
        drain: Whether to wait for queued jobs on exit. loky crashes if its workers are killed
            while many jobs are queued.
    """
    threads_per_worker = str(max(1, cpu_count() // count))
    limits = {name: os.environ.get(name, threads_per_worker) for name in THREAD_LIMIT_VARIABLES}
    pool = ProcessPoolExecutor(
        count, initializer=_initialize_worker, initargs=(os.getpid(), initializer), env=limits
    )
    try:
        yield pool
    except BrokenProcessPool:
        raise RedcubeError(
            "A worker process was killed, possibly for lack of memory. Saved files are intact."
        ) from None
    finally:
        pool.shutdown(kill_workers=not drain)


def _iterate_completed(
    submit: Callable[[J], Future], jobs: Iterable[J], max_in_flight: int
) -> Iterator[tuple[J, Any]]:
    """Keep at most `max_in_flight` jobs submitted, so a slow consumer accumulates no results."""
    waiting = iter(jobs)
    running: dict[Future, J] = {}
    while True:
        running |= {submit(job): job for job in islice(waiting, max_in_flight - len(running))}
        if not running:
            return
        future = wait(running, return_when=FIRST_COMPLETED).done.pop()
        yield running.pop(future), future.result()


def _initialize_worker(parent_pid: int, initializer: Callable[[], object]) -> None:
    # Only the parent handles signals, since it may need more results to finish its step.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    initializer()


def _exit_with_parent(parent_pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent_process = psutil.Process(parent_pid)
        while parent_process.is_running() and parent_process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


@contextmanager
def _connect_to_ray(address: str) -> Iterator[ModuleType]:
    try:
        import ray
    except ImportError:
        raise RedcubeError("--ray needs the package ray: pip install 'redcube[ray]'.") from None
    if ray.is_initialized():  # The caller owns the connection.
        yield ray
        return
    try:
        if address != "auto":  # `ray.init` would retry an unreachable address for minutes.
            url = urlsplit(address if "://" in address else f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError("an address is HOST:PORT, or auto")
            socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise RedcubeError(f"Cannot reach a Ray cluster at {address!r}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()
