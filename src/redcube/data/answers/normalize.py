"""Normalize labels to one canonical spelling. `extraction` handles free text."""

import math
import re
from functools import lru_cache
from typing import Any

from redcube.data import fields
from redcube.utils.errors import RedcubeError

NUMBER_NAMES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
SPELLINGS = {"true": "yes", "false": "no"} | {
    name: str(number) for number, name in enumerate(NUMBER_NAMES.split())
}


def canonicalize_answer(value: Any) -> str:
    """Map `Yes.` and `True` to "yes", `"3.0"` and `three` to "3", and a blank `value` to ""."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float):
        raise RedcubeError(f"An answer is one word, phrase or number, not {value!r:.80}.")
    return _normalize_label(str(value))


def normalize_spelling(text: str) -> str:
    """Normalize the letter case, spacing, final period, number or Boolean that `text` has."""
    text = text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = " ".join(text.split()).rstrip(".! ")
    # 3.000 is unchanged, since many locales use the period as a thousands separator.
    integer = re.fullmatch(r"(-?\d+)[.,]00?", text)
    return integer[1] if integer else SPELLINGS.get(text, text)


@lru_cache(maxsize=1 << 12)
def _normalize_label(text: str) -> str:
    """A label may be a worked solution, with the answer in `<answer>` tags or `\\boxed`."""
    text = text.strip() and fields.parse_normalized_text("answer", text.lower())
    text = text.rpartition("</think>")[2]
    tagged = re.findall(r"<answer>([^<]*)", text) or re.findall(
        r"\\boxed\{(?:\\\w+\{)?([^}]*)", text
    )
    text = " , ".join(dict.fromkeys(map(str.strip, tagged))) if tagged else text.split("<think>")[0]
    return normalize_spelling(text)
