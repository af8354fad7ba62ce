"""Assign the columns of an answer file to roles."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from redcube.data import tables
from redcube.data.answers.replies import get_prompt_text
from redcube.data.tables import ColumnOverrides, Table
from redcube.utils.errors import RedcubeError

ROLES = ("prediction", "id", "image", "question", "truth", "split")
MODEL_OUTPUT = (
    *("prediction", "predictions", "predict", "predicted", "pred", "predicted_answer"),
    *("pred_answer", "model_answer", "model_output", "model_response", "generated_text"),
    *("generation", "filtered_resps"),
)
"""Names that only ever hold a model's reply. Data sets also use the others for the truth."""
PREDICTION_TIERS = (
    (*MODEL_OUTPUT, "response", "output", "completion", "reply"),
    ("answer",),
    ("resps", "text", "choices", "candidates", "message", "content", "result", "outputs"),
    ("messages", "conversations"),
)
PREDICTION = tuple(name for tier in PREDICTION_TIERS for name in tier)
GENERIC_ID = ("custom_id", "id", "doc_id", "index", "idx", "sample_id", "key")
"""Names of keys that may be question ids or row numbers."""
IMAGE = (*tables.IMAGE, "image_index", "image_id")
PROMPT = ("prompt", "query", "input")
KNOWN_NAMES = frozenset(
    (*PREDICTION, *tables.QUESTION_ID, *GENERIC_ID, *IMAGE, *tables.QUESTION, *tables.TRUTH)
)
INPUT_RECORDS = ("doc", "question", "input", "request", "metadata", "usage", "tokens")
"""Nested objects that never hold the reply."""
CONVERSATIONS = ("messages", "conversations", "contents")
RESPONSE_ID = re.compile(r"(?:chatcmpl|cmpl|msg|resp|batch_req|gen)[-_]")
MAX_FILENAME_CHARACTERS = 1_024


@dataclass(frozen=True)
class Columns:
    """The column names by role. "" stands for a role that no column has."""

    prediction: str
    question_id: str
    generic_ids: list[str]
    image: str
    question: str
    truths: list[str]
    split: str
    overridden_roles: frozenset[str]


def read_answer_table(path: Path, overrides: ColumnOverrides | None) -> tuple[Table, Columns]:
    """Read the answer file `path`, and assign its columns to roles."""
    names = tables.parse_column_overrides(overrides, ROLES)
    table = _flatten(tables.read_table(path, KNOWN_NAMES.union(names.values())), names)
    for name in names.values():
        table.require([name])
    free = [name for name in table.columns if name not in names.values()]

    def find(role: str, candidates: Iterable[str]) -> str:
        return names.get(role) or tables.find_column(list(candidates), free)

    prediction = names.get("prediction") or _find_prediction(path, free)
    free = [name for name in free if name != prediction]
    truths = [name for name in ("answer", *tables.TRUTH) if name in free]
    return table, Columns(
        prediction=prediction,
        question_id=find("id", tables.QUESTION_ID),
        generic_ids=[name for name in GENERIC_ID if name in free and _holds_keys(table, name)],
        image=find("image", (name for name in IMAGE if _holds_filenames(table, name))),
        question=find("question", [*tables.QUESTION, *_find_prompts(table)]),
        truths=[names["truth"]] if "truth" in names else truths,
        split=find("split", ["split"]),
        overridden_roles=frozenset(names),
    )


def get_cells(table: Table, column: str) -> list[Any]:
    return [row.cells.get(column) for row in table.rows]


def is_filename(cell: Any) -> bool:
    """Whether `cell` names an image, as opposed to holding its data."""
    if isinstance(cell, str):
        return len(cell) <= MAX_FILENAME_CHARACTERS and not cell.startswith(("<", "{", "data:"))
    return isinstance(cell, int)


def _flatten(table: Table, overrides: Mapping[str, str]) -> Table:
    """Turn the keys of nested objects, such as lmms-eval's `doc`, into columns."""
    replies = {*PREDICTION_TIERS[0], *PREDICTION_TIERS[1], "message", overrides.get("prediction")}
    rows = []
    for row in table.rows:
        nested = {
            name: cell
            for name, cell in row.cells.items()
            if isinstance(cell, dict) and name not in replies
        }
        cells = {name: cell for name, cell in row.cells.items() if name not in nested}
        has_reply = any(name in PREDICTION and name != "answer" for name in cells)
        for parent, record in nested.items():
            for name, cell in tables.create_row(table.path, row.line, record).cells.items():
                is_not_reply = has_reply or (parent in INPUT_RECORDS and name != "answer")
                needs_prefix = name in cells or (is_not_reply and name in PREDICTION)
                cells[f"{parent}_{name}" if needs_prefix else name] = cell
        for name in CONVERSATIONS:
            if prompt := get_prompt_text(cells.get(name)):
                cells.setdefault("prompt", prompt)
        if isinstance(images := cells.get("images"), list) and len(images) == 1:
            is_record = isinstance(images[0], dict)
            cells.setdefault("image", images[0].get("path") if is_record else images[0])
        rows.append(replace(row, cells=cells))
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    return replace(table, columns=columns, rows=rows)


def _find_prediction(path: Path, columns: list[str]) -> str:
    for tier in PREDICTION_TIERS:
        names = [name for name in columns if name in tier]
        if len(names) > 1:
            raise RedcubeError(
                f"{path} has several columns of predictions ({', '.join(names)}). "
                "Choose one with --columns prediction=NAME."
            )
        if names:
            return names[0]
    raise RedcubeError(
        f"{path} needs a column named answer or prediction. It has: {', '.join(columns):.200}. "
        "Name the model's column with --columns prediction=NAME."
    )


def _holds_keys(table: Table, column: str) -> bool:
    """The id that a chat API gives to its response says nothing about the question."""
    cells = (cell for cell in get_cells(table, column) if cell is not None)
    return not all(RESPONSE_ID.match(str(cell)) for cell in cells)


def _holds_filenames(table: Table, column: str) -> bool:
    return column in table.columns and any(map(is_filename, get_cells(table, column)))


def _find_prompts(table: Table) -> list[str]:
    """Return the prompt columns that vary between rows, and so include the question."""
    return [
        name
        for name in PROMPT
        if name in table.columns
        and len({cell for cell in get_cells(table, name) if isinstance(cell, str)}) > 1
    ]
