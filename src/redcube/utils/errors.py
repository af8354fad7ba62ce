"""The user-facing exception type, and validation helpers that raise it."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import TypeVar

T = TypeVar("T")

OPTION_PATTERN = re.compile(r"(?<![^\s(`])--([a-z]+(?:-[a-z]+)*)\b(`?)")
_is_command_line = ContextVar("is_command_line", default=False)


class RedcubeError(Exception):
    """Invalid input, or a job that cannot continue. The message names the cause and the remedy."""

    def __str__(self) -> str:
        """Messages are written with options, such as `--out`. Python callers see parameters."""
        message = super().__str__()
        return message if _is_command_line.get() else OPTION_PATTERN.sub(_format_parameter, message)


def _format_parameter(option: re.Match[str]) -> str:
    name = option[1].replace("-", "_")
    return f"{name}`" if option[2] else f"`{name}`"


@contextmanager
def name_command_line_options() -> Iterator[None]:
    """Make errors name command-line options instead of Python parameters."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def make_unknown_name_error(
    category: str, name: object, valid_names: Iterable[object]
) -> RedcubeError:
    """Return the error for an unknown `name` of `category`, such as "model", with `valid_names`."""
    choices = ", ".join(map(str, valid_names))
    return RedcubeError(f"Unknown {category} {name!r}. Choose from: {choices}.")


def get_registered(category: str, name: str, registry: Mapping[str, T]) -> T:
    """Return `registry[name]`, or raise the unknown-name error of `category`."""
    if name not in registry:
        raise make_unknown_name_error(category, name, registry)
    return registry[name]


def filter_names(category: str, names: Sequence[str], patterns: Sequence[str] | None) -> list[str]:
    """Return the `names` that match any glob in `patterns`, such as `ref-*`. None matches all."""
    if patterns is None:
        patterns = ["*"]
    elif isinstance(patterns, str):
        patterns = [patterns]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise make_unknown_name_error(category, pattern, names)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def require_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Require `minimum <= value <= maximum`. `name` identifies the value in the error."""
    if not minimum <= value <= maximum:
        raise RedcubeError(f"{name} must be between {minimum:,} and {maximum:,}, not {value:,}.")


def require_seed(seed: int) -> None:
    """Require `seed` to be an unsigned 32-bit integer."""
    require_range("--seed", seed, 0, 2**32 - 1)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation or memory mapping."""
    if isinstance(error, OSError):  # Arrow sets no `errno`, but includes its description.
        return error.errno == errno.ENOMEM or str(error).endswith(os.strerror(errno.ENOMEM))
    if isinstance(error, RuntimeError):  # torch raises it on a CPU, and a subclass on a GPU.
        return bool(re.search("out of memory|(?:can't allocate|not enough) memory", str(error)))
    return isinstance(error, MemoryError)


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise RedcubeError when an allocation fails in Python, NumPy, Arrow or torch."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
        raise RedcubeError(
            f"Out of memory{f' while allocating {amount[1]}' if amount else ''}. "
            "Use smaller images, a smaller model, fewer workers, or another device."
        ) from error
