"""Decide how the answers of a table refer to its multiple-choice options."""

from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from redcube.data import fields
from redcube.data.answers.normalize import canonicalize_answer
from redcube.data.formats.table.cells import read_options, select_answer
from redcube.data.formats.table.files import TableFile

HIDDEN_LABEL = "-1"
"""Hugging Face's label for an example whose answer is not published."""


def create_answer_decoder(
    file: TableFile, is_answer_overridden: bool
) -> Callable[[Any, bool], Any]:
    """Return a function of an answer cell and whether its row has options, which gives the answer.

    It replaces hidden labels with None and option indices with letters. Option columns that
    cannot be interpreted are removed from `file.roles`.

    Args:
        file: The table.
        is_answer_overridden: Whether `--columns` names the answer column. Then -1 is an answer.
    """
    option_roles = [role for role in file.roles if role.startswith("option")]
    answer_column = file.roles.get("answer", "")
    if not option_roles and answer_column != "label":
        return lambda cell, _: cell
    rows = []
    for row in file.iterate_rows([answer_column, *(file.roles[role] for role in option_roles)]):
        with fields.locate_errors(f"{file.path}, {row.line}"):
            answer = canonicalize_answer(select_answer(row.cells.get(answer_column)))
        rows.append((answer, read_options(row.cells, file.roles)))
    answers = {answer for answer, _ in rows if answer}
    has_hidden_labels = (
        not is_answer_overridden
        and answers != {HIDDEN_LABEL, "1"}  # binary classes
        and all(answer.isdecimal() for answer in answers - {HIDDEN_LABEL})
        and not any(HIDDEN_LABEL in options.values() for _, options in rows if options)
    )
    omitted = ("", HIDDEN_LABEL) if has_hidden_labels else ("",)
    choices = [
        (answer, list(map(canonicalize_answer, options.values())))
        for answer, options in rows
        if options and answer not in omitted
    ]
    bases = _list_index_bases(choices, is_list="options" in file.roles)
    if len(bases) != 1 or any(options is None for _, options in rows):
        bases = [None]
        for role in option_roles:
            del file.roles[role]

    def decode_answer(cell: Any, has_options: bool) -> Any:
        answer = canonicalize_answer(select_answer(cell))
        if answer in omitted:
            return None
        return (
            ascii_uppercase[int(answer) - bases[0]]
            if has_options and bases[0] is not None
            else cell
        )

    return decode_answer


def _list_index_bases(choices: list[tuple[str, list[str]]], is_list: bool) -> list[int | None]:
    """Return the possible indices of the first option. None means that answers are not indices.

    Args:
        choices: The answer and the options of each row.
        is_list: Whether the options are in one column, and not in the columns A, B and so on.
    """
    if not choices or not all(answer.isdecimal() and len(answer) < 20 for answer, _ in choices):
        return [None]
    if not is_list and all(_is_number(text) for _, options in choices for text in options):
        return []  # data columns named a and b
    bases = [
        base
        for base in (0, 1)
        if all(0 <= int(answer) - base < len(options) for answer, options in choices)
    ]
    if not all(answer in options for answer, options in choices):
        return [*bases]
    is_consistent = any(
        all(options[int(answer) - base] == answer for answer, options in choices) for base in bases
    )
    return [None] if is_consistent else [None, *bases]


def _is_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdecimal()
