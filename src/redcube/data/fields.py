"""Validate the field values of input files, and report the location of an invalid one."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redcube.utils.errors import RedcubeError, require_range

MAX_ID = 2**63 - 1


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Convert an error in parsing one record to a RedcubeError prefixed with `location`."""
    try:
        yield
    except KeyError as error:
        raise RedcubeError(f"{location}: {error} is missing.") from None
    except RedcubeError as error:
        raise RedcubeError(f"{location}: {error}") from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise RedcubeError(f"{location}: This is malformed ({error}).") from None


def parse_text(name: str, value: Any) -> str:
    """Return the non-empty string `value`, stripped. `name` identifies the field in errors."""
    if value is None or (isinstance(value, str) and not value.strip()):
        raise RedcubeError(f"The {name} is empty.")
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise RedcubeError(f"The {name} must be text, not {value!r:.80}.")
    return value.strip()


def parse_normalized_text(name: str, value: Any) -> str:
    """Like `parse_text`, but normalize non-ASCII text to NFC and its whitespace to spaces."""
    stripped = parse_text(name, value)
    return (
        stripped
        if stripped.isascii()
        else re.sub(r"\s", " ", unicodedata.normalize("NFC", stripped))
    )


def parse_word(name: str, value: Any) -> str:
    """Return `value` if it is a valid program token: letters, digits, `_` and `-`."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]+", value):
        raise RedcubeError(f"The {name} must be one word, not {value!r:.80}.")
    return value


def parse_index(name: str, value: Any, maximum: int = MAX_ID) -> int:
    """Return `value`, given as `7`, `"7"` or `7.0`, as an integer from 0 to `maximum`."""
    if type(value) is not int:
        if not (digits := re.fullmatch(r"(\d{1,19})(?:[.,]00?)?", str(value).strip())):
            raise RedcubeError(f"The {name} must be a whole number, not {value!r:.80}.")
        value = int(digits[1])
    require_range(f"The {name}", value, 0, maximum)
    return value
