"""Decide which column of a table has which role."""

from collections.abc import Collection, Mapping
from pathlib import Path
from string import ascii_lowercase

from redcube.data import tables
from redcube.data.formats.sources import ANSWER_COLUMNS
from redcube.utils.errors import RedcubeError

ROW_ID_COLUMNS = ("id", "index")
"""These are question ids only if they are unique."""
CONVERSATION_COLUMNS = ("conversations", "conversation", "messages")
COLUMNS_BY_ROLE = {
    "image": ("decoded_image", *tables.IMAGE, "images", "image_name", "img_path", "image_base64"),
    "image_id": ("image_index", "image_id", "img_id"),
    "question": (*tables.QUESTION, *CONVERSATION_COLUMNS, "query", "prompt", "question_text"),
    "answer": ANSWER_COLUMNS,
    "options": ("options", "choices"),
    "id": (*tables.QUESTION_ID, *ROW_ID_COLUMNS),
    "source_id": ("source_id",),
    "split": ("split",),
    "program": ("program",),
}
KNOWN_COLUMNS = frozenset(name for names in COLUMNS_BY_ROLE.values() for name in names)


def resolve_columns(columns: Collection[str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the name in `columns` for each role that has one. `overrides` have precedence."""
    available = [name for name in columns if name not in overrides.values()]
    roles = {role: tables.find_column(names, available) for role, names in COLUMNS_BY_ROLE.items()}
    if not roles["question"] and roles["id"] == "question_id" and "text" in available:
        roles["question"] = "text"  # LLaVA's evaluation questions
    if not roles["options"] and "a" in available and "b" in available:
        for letter in ascii_lowercase:
            if letter not in available:
                break
            roles[f"option_{letter}"] = letter
    roles |= {role: name if name in columns else "" for role, name in overrides.items()}
    return {role: name for role, name in roles.items() if name}


def require_roles(path: Path, columns: Collection[str], roles: Collection[str]) -> None:
    """Raise unless `roles`, resolved from the `columns` of `path`, have a question and an image."""
    has_image = "image" in roles or "image_id" in roles
    if missing := "image" if not has_image else "question" if "question" not in roles else "":
        raise RedcubeError(
            f"{path} needs a column named {missing}, or --columns {missing}=NAME. "
            f"It has: {', '.join(columns):.200}."
        )
