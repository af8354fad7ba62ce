"""Format numbers and names for report pages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from redcube.data.store import Dataset
from redcube.evaluation.metrics import get_grid_attributes


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def format_correlation(r: float | None) -> str:
    return "r is undefined" if r is None else f"r = {r:z.2f}".replace("-", "−")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def get_display_names(directories: Sequence[Path]) -> list[str]:
    """Return a unique name for each directory that does not reveal its absolute path."""
    paths = [directory.resolve() for directory in directories]
    name_counts = Counter(path.name for path in paths)
    names = [
        path.name if name_counts[path.name] == 1 else f"{path.parent.name}/{path.name}"
        for path in paths
    ]
    return [
        name if names.count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(names, 1)
    ]


def format_grid_name(data: Dataset) -> str:
    return format_list(
        "colour" if attribute == "color" else attribute for attribute in get_grid_attributes(data)
    )


def describe_held_out(data: Dataset) -> str:
    if not data.held_out:
        return "The data declares no held-out combinations."
    names = (" ".join(combination.values()) for combination in data.held_out)
    return f"The held-out combinations are {format_list(names)}."
