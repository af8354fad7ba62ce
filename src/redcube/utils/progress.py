"""Progress on stderr, so that stdout holds only results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from redcube.utils.logging import console, get_logger

LOG_INTERVAL_SECONDS = 20

logger = get_logger(__name__)


@contextmanager
def track_progress(
    label: str, total: int, completed: int = 0, get_status: Callable[[], str] = lambda: ""
) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal gets a bar, and a log file a line at intervals.

    Args:
        label: The name of the job.
        total: The number of items in the job.
        completed: The number of items that were finished before a resume.
        get_status: Returns the text to show after the count, such as the latest loss.
    """
    if console.is_terminal:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(label, total=total, completed=completed, status=get_status())
            yield lambda count: bar.update(task, advance=count, status=get_status())
        return

    start_time = last_log_time = time.monotonic()
    new_count = 0

    def advance(count: int) -> None:
        nonlocal new_count, last_log_time
        new_count += count
        now = time.monotonic()
        if new_count and now - last_log_time >= LOG_INTERVAL_SECONDS:
            seconds_left = (now - start_time) / new_count * (total - completed - new_count)
            time_left = timedelta(seconds=round(seconds_left))
            line = f"{label}: {completed + new_count:,}/{total:,}, {time_left} left"
            logger.info(", ".join(filter(None, [line, get_status()])))
            last_log_time = now

    yield advance
