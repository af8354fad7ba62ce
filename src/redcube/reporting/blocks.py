"""The elements of a page. `templates/blocks.html` has one macro per block, with the same name.

Blocks hold plain text and numbers, never markup, so the template's escaping covers all content.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from redcube.data.images import Pixels, encode_png, resize
from redcube.data.store import Dataset
from redcube.evaluation.accuracy import Accuracy
from redcube.evaluation.metrics import get_grid_attributes

MAX_IMAGE_WIDTH = 360  # In pixels. Wider images are downscaled to limit the page size.


@dataclass(frozen=True)
class Text:
    text: str
    style: str = "plain"
    """The CSS class: `plain`, `notice` (emphasized) or `aside` (de-emphasized)."""


@dataclass(frozen=True)
class Cell:
    text: str = "–"
    detail: str = ""
    """Secondary text, shown below `text` in a smaller font."""
    intensity: float = 0.0
    """From 0 to 1: the color intensity of a heatmap cell, or the length of a bar."""
    is_held_out: bool = False


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Cell]]]
    style: str = "figures"
    """The CSS class: `figures` (numbers), `words` (text), `bars`, `errors` or `counts` (heatmaps).

    With `figures labelled`, the first cell of each row is text.
    """


@dataclass(frozen=True)
class Chart:
    source: str
    description: str


@dataclass(frozen=True)
class GapChart:
    """Accuracies with confidence intervals, one row per run, on an axis from `axis_min` to 1."""

    conditions: dict[str, str]
    """The legend: a label for A, for B, or for both."""
    rows: Sequence[tuple[str, dict[str, Accuracy]]]
    axis_min: float


@dataclass(frozen=True)
class CardEntry:
    label: str
    text: str
    detail: str = ""
    correct: bool | None = None


@dataclass(frozen=True)
class Card:
    image_uri: str | None
    title: str
    lines: Sequence[CardEntry]


@dataclass(frozen=True)
class Gallery:
    title: str
    cards: Sequence[Card]


@dataclass(frozen=True)
class Panel:
    title: str
    body: Table | Chart
    footnote: str = ""


@dataclass(frozen=True)
class Panels:
    """A responsive grid: side by side on wide viewports, stacked on narrow ones."""

    panels: Sequence[Panel]
    title: str = ""
    wide: bool = False


Block = Text | Table | GapChart | Gallery | Panels


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]

    @classmethod
    def create_omitted(cls, title: str, reason: str) -> Self:
        return cls(title, [Text(f"Left out: {reason}.", "aside")])


@dataclass(frozen=True)
class Chapter:
    title: str
    sections: Sequence[Section]


def encode_png_uri(png: bytes) -> str:
    return "data:image/png;base64," + b64encode(png).decode()


def encode_image_uri(pixels: Pixels | None) -> str | None:
    """Return a PNG data URI of `pixels`, at most `MAX_IMAGE_WIDTH` wide. None maps to None."""
    if pixels is None:
        return None
    height, width, _ = pixels.shape
    display_width = min(width, MAX_IMAGE_WIDTH)
    return encode_png_uri(
        encode_png(resize(pixels, (display_width, max(1, height * display_width // width))))
    )


def build_heatmap(
    data: Dataset,
    pairs: Iterable[tuple[str, str]],
    create_cell: Callable[[str, str], Cell],
    style: str,
) -> Table:
    """Build a table over the two grid attributes of `data`, marking held-out combinations.

    Args:
        data: The dataset whose schema orders the rows and columns.
        pairs: (row value, column value) pairs to include, in addition to the schema's values.
        create_cell: Returns the cell for a row value and a column value.
        style: The value of `Table.style`.
    """
    grid = get_grid_attributes(data)
    schema_values = data.schema.attributes if data.schema else {}
    rows, columns = (
        list(dict.fromkeys([*schema_values.get(attribute, ()), *sorted(observed_values)]))
        for attribute, observed_values in zip(grid, zip(*pairs, strict=True), strict=True)
    )

    def create_marked_cell(*pair: str) -> Cell:
        is_held_out = dict(zip(grid, pair, strict=True)) in data.held_out
        return replace(create_cell(*pair), is_held_out=is_held_out)

    return Table(
        ["", *columns],
        [(row, [create_marked_cell(row, column) for column in columns]) for row in rows],
        style,
    )
