"""Convert the question, answer and option cells of one row."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from redcube.data.answers.normalize import canonicalize_answer
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

USER_ROLES = ("human", "user")
ASSISTANT_ROLES = ("gpt", "assistant")
LITERAL_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")
"""A string or a closing brace, and the space with which NumPy separates it from the next item."""


def read_turns(question: Any, answer: Any) -> list[tuple[Any, Any]]:
    """Return the (question, answer) pairs of a row. The cell `question` may be a conversation."""
    answer = select_answer(answer)
    if isinstance(question, str) and re.match(r"""\[\s*\{\s*['"]""", question):
        question = parse_literal(question)
        if isinstance(question, str):
            raise RedcubeError(f"The conversation is not valid JSON: {question!r:.80}.")
    if not isinstance(question, list):
        return [(question, answer)]
    turns: list[tuple[Any, Any]] = []
    for message in question:
        if not isinstance(message, dict):
            raise RedcubeError(
                f"The question must be one text or a list of chat messages, not {question!r:.80}. "
                "Put each question in its own row."
            )
        role = str(message.get("from") or message.get("role")).lower()
        content = message["value"] if "value" in message else message["content"]
        if isinstance(content, list):
            content = "\n".join(part["text"] for part in content if part.get("text"))
        if role in USER_ROLES:
            turns.append((content, None))
        elif role in ASSISTANT_ROLES and turns and turns[-1][1] is None:
            turns[-1] = (turns[-1][0], content)
        elif role != "system":
            raise RedcubeError(f"The conversation has an unexpected message from {role!r:.80}.")
    if not turns:
        raise RedcubeError("The conversation has no message from the user.")
    if answer is not None:
        turns[-1] = (turns[-1][0], answer)
    return turns


def select_answer(cell: Any) -> Any:
    """Return the answer in `cell`: of several annotators' answers, the most frequent."""
    match cell:
        case {"answer": answer} | {"ground_truth": answer}:
            return select_answer(answer)
        case str() if cell.startswith(("['", '["', "[{")):
            parsed = parse_literal(cell)
            return select_answer(parsed) if isinstance(parsed, list) else cell
        case list():
            counts = Counter(
                filter(None, (canonicalize_answer(select_answer(item)) for item in cell))
            )
            return max(counts, key=counts.__getitem__, default=None)
    return cell


def read_options(cells: Json, roles: Mapping[str, str]) -> dict[str, str] | None:
    """Return each option in `cells` by its upper-case letter, or None if they are not a list."""
    options = cells.get(roles.get("options", ""))
    if isinstance(options, str):
        options = parse_literal(options)
    if options is None:
        options = {role[-1]: cells.get(roles[role]) for role in roles if role.startswith("option_")}
    elif isinstance(options, list) and len(options) <= len(ascii_uppercase):
        options = dict(zip(ascii_uppercase, options, strict=False))
    if not isinstance(options, dict):
        return None
    return {
        str(letter).upper(): " ".join(str(text).split()).removeprefix(f"{letter}. ".upper())
        for letter, text in options.items()
        if text is not None
    }


def parse_literal(text: str) -> Any:
    """Parse a CSV cell in JSON's, Python's or NumPy's syntax. Other `text` is returned as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Python would concatenate NumPy's adjacent strings.
    separated = LITERAL_ITEM_END.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    if re.fullmatch(r"\[[-\d.\s]+\]", text):
        separated = f"[{','.join(text[1:-1].split())}]"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(separated)
    return text
