"""Defer SIGINT (Ctrl-C) and SIGTERM (sent by schedulers) until a checkpoint is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a signal is pending, and raise that signal on exit.

    A second signal is handled immediately.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        signal_number: handler
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread
        and (handler := signal.getsignal(signal_number)) not in (signal.SIG_IGN, None)
    }
    pending_signals: list[int] = []

    def restore_handlers() -> None:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)

    def defer_signal(signal_number: int, frame: object) -> None:
        pending_signals.append(signal_number)
        restore_handlers()

    for signal_number in handlers:
        signal.signal(signal_number, defer_signal)
    try:
        yield lambda: bool(pending_signals)
    finally:
        restore_handlers()
    if pending_signals:
        signal.raise_signal(pending_signals[0])
