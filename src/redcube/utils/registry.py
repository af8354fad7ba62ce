"""Named extension points: built-in entries, entry points, and plugin files."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol, TypeVar

from redcube.utils.errors import RedcubeError, get_registered

PLUGINS_VARIABLE = "REDCUBE_PLUGINS"


class Named(Protocol):
    @property
    def name(self) -> str: ...


EntryT = TypeVar("EntryT", bound=Named)


class Registry(Mapping[str, EntryT]):
    """A mapping from names to entries, which are imported on first use.

    Args:
        entry_type: The word for an entry in messages, such as `model`. Installed packages add
            entries through the entry point group `redcube.models`, and likewise for other types.
        built_in: The `module:attribute` of each entry that redcube ships.
    """

    def __init__(self, entry_type: str, built_in: Sequence[str]) -> None:
        self._entry_type = entry_type
        self._built_in = built_in
        self._entries: dict[str, EntryT] = {}
        self._has_built_in = False
        self._has_extensions = False

    def register(self, entry: EntryT) -> EntryT:
        """Add `entry` and return it. It may replace an earlier one, unless that is built in."""
        self._load_built_in()
        if entry.name in self._built_in_names and self._entries[entry.name] is not entry:
            raise RedcubeError(
                f"The {self._entry_type} name {entry.name!r} is built in. Choose another name."
            )
        self._entries[entry.name] = entry
        return entry

    def get_required(self, name: str) -> EntryT:
        """Return the entry `name`, or raise a RedcubeError that lists the registered names."""
        return get_registered(self._entry_type, name, self)

    def __getitem__(self, name: str) -> EntryT:
        return self._load()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._load())

    def __len__(self) -> int:
        return len(self._load())

    def _load_built_in(self) -> None:
        if not self._has_built_in:
            self._entries = {entry.name: entry for entry in map(resolve_name, self._built_in)}
            self._built_in_names = frozenset(self._entries)
            self._has_built_in = True

    def _load(self) -> dict[str, EntryT]:
        self._load_built_in()
        if not self._has_extensions:
            self._has_extensions = True  # first, because an extension may look up an entry
            for entry_point in entry_points(group=f"redcube.{self._entry_type}s"):
                self.register(entry_point.load())
            import_plugins()
        return self._entries


def import_plugins() -> None:
    """Import the Python files in REDCUBE_PLUGINS, which is a list like PATH."""
    for item in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)):
        path = Path(item).resolve()
        if path.suffix != ".py" or not path.is_file():
            raise RedcubeError(f"{PLUGINS_VARIABLE} names {item}, which is not a Python file.")
        # Worker processes inherit `sys.path`, and need it to unpickle the plugin's classes.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = import_module(path.stem)
        if Path(module.__file__ or "").resolve() != path:
            raise RedcubeError(f"The plugin {item} has the name of another module. Rename it.")
