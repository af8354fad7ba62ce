"""Read stored JSON, so that any corruption raises an error that names the file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from redcube.utils.errors import RedcubeError


class DamagedFileError(RedcubeError):
    """A stored file is missing, truncated or not the one written. Takes its path and the cause."""

    def __str__(self) -> str:
        path, cause = self.args
        return f"Cannot use {path}: {cause}. Restore the file, or create its directory again."


class MissingKeyError(DamagedFileError, KeyError):
    """A stored JSON object lacks a required key."""


class _Record(dict[str, Any]):
    path: Path | None = None

    def __missing__(self, key: str) -> NoReturn:
        raise MissingKeyError(self.path, f"the key {key!r} is missing")


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the file `path`. `object_hook` is that of `json.loads`."""
    try:
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except OSError as error:
        raise RedcubeError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise RedcubeError(f"{path} is not valid JSON: {error}") from None


def read_record(path: Path) -> Any:
    """Parse the file `path` into dictionaries that raise `MissingKeyError` for an absent key."""

    def create_record(items: dict[str, Any]) -> _Record:
        record = _Record(items)
        record.path = path
        return record

    return read_json(path, create_record)


def validate_record(value: Any, expected_type: Any, path: Path) -> None:
    """Raise `DamagedFileError` unless the JSON `value` from `path` has the type `expected_type`."""
    try:
        msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise DamagedFileError(path, str(error).replace("`", "'").replace("$.", "")) from None
