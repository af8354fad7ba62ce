"""Write scalar metrics as TensorBoard event files.

`SummaryWriter` is not used: it writes from a thread, where a full disk raises an uncaught error.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from redcube.runtime.distributed import run_on_rank_zero
from redcube.storage.atomic import translate_disk_full_error


class TensorBoardWriter:
    """Writes to `directory`. TensorBoard discards earlier attempts' events from `first_step` on."""

    def __init__(self, directory: Path, first_step: int) -> None:
        self.path = directory / f"events.out.tfevents.{time.time_ns()}"
        self._append(Event(file_version="brain.Event:2"))
        self._append(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._append(Event(step=step, summary=Summary(value=values)))

    @run_on_rank_zero
    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        with translate_disk_full_error(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
