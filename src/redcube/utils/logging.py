"""The `redcube` logger. By default it prints INFO and above to stderr, above any progress bar."""

import logging
import os
from pathlib import Path

from rich.console import Console

from redcube.utils.launcher import is_rank_zero


class PipeSafeConsole(Console):
    """Discards its output once the reader has closed the pipe. Rich's default is to exit."""

    def on_broken_pipe(self) -> None:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), self.file.fileno())
        self.quiet = True


console = PipeSafeConsole(
    stderr=True,
    quiet=not is_rank_zero(),
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
)


class _ConsoleHandler(logging.Handler):
    """Unlike `RichHandler`, it does not wrap lines, so paths can be copied from a log."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), style="yellow" if record.levelno > logging.INFO else "")


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`, a child of the configured `redcube` logger."""
    root = logging.getLogger("redcube")
    if not root.handlers:
        root.addHandler(_ConsoleHandler())
        root.setLevel(root.level or logging.INFO)
        root.propagate = False
    return logging.getLogger(name)
