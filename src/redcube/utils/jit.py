"""The numba decorator of every compiled kernel."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function` on its first call, releasing the GIL. `options` go to `numba.njit`.

    The machine code is cached on disk if numba finds a writable directory. Otherwise each process
    compiles it again.
    """
    options = {"nogil": True} | options
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # numba's "cannot cache function: no locator available"
        return numba.njit(function, **options)
