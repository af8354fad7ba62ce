"""Render a chapter's text and tables as Markdown. Nothing is escaped: never pass user input."""

from collections.abc import Iterable

from redcube.reporting.blocks import Block, Chapter, Table, Text


def render_markdown(chapter: Chapter) -> str:
    parts = [f"# {chapter.title}"]
    for section in chapter.sections:
        parts += [f"## {section.title}", *map(_render_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _render_block(block: Block) -> str:
    if isinstance(block, Text):
        return block.text
    assert isinstance(block, Table)
    rows = (
        _render_row([name, *(f"{cell.text} {cell.detail}".strip() for cell in cells)])
        for name, cells in block.rows
    )
    return "\n".join([_render_row(block.header), "|---" * len(block.header) + "|", *rows])


def _render_row(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"
