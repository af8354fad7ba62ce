"""CLEVR's JSON, read in the release's spelling and the public generator's, written in the first.

Files are streamed, since the release's largest is 700 MB. Some keys are redcube's own: `box` on an
object, and on a scene `setting` and, if they are not CLEVR's, the names of its `attributes`.
"""

import codecs
import json
import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import ijson

from redcube.data import fields
from redcube.data.formats.context import ImportReport
from redcube.data.formats.image_index import parse_image_number
from redcube.data.formats.pixel_coords import restore_pixel_coords
from redcube.data.store import Example
from redcube.logic import Program, Scene, SceneObject, get_mask_indices
from redcube.logic.program import MAX_NODES
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json, PathLike
from redcube.worlds.clevr.schema import DIRECTIONS, SCHEMA

T = TypeVar("T")

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
NUMBER_LISTS = {"3d_coords": 3, "pixel_coords": 3, "box": 4}
MALFORMED_VALUE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, RecursionError)


def format_release_filename(split: str, index: int) -> str:
    return f"CLEVR_{split}_{index:06d}.png"


def read_scenes(path: PathLike) -> Iterator[Example]:
    """Yield each scene as an example with `id`, `filename` and `scene`.

    `path` is a CLEVR scenes file, a file with one scene, or a directory of such files.
    """
    files = sorted(Path(path).glob("[!.]*.json")) if Path(path).is_dir() else [Path(path)]
    if not files:
        raise RedcubeError(f"{path} holds no scene files (*.json).")
    for file in files:
        yield from read_entries(file, "scenes", read_scene_example)


def read_entries(path: Path, key: str, convert: Callable[[Json], T]) -> Iterator[T]:
    """Like `read_list`, but a file that is a single scene counts as a list of one."""
    if key != "scenes" or peek_list(path, key) or not peek_list(path, "objects"):
        yield from read_list(path, key, convert)
        return
    for entry in _stream_items(path, ""):
        with fields.locate_errors(str(path)):
            converted = convert({"image_filename": f"{path.stem}.png"} | entry)
        yield converted


def peek_list(path: Path, key: str) -> Json:
    """Return the first object of the top-level list `key` in the JSON file `path`, or {}.

    With `key` "", the file itself is the list, or is JSON Lines.
    """
    try:
        if key:
            # A byte search avoids parsing all of a large file that lacks the key.
            with _map_file(path) as data:
                if not re.search(rb'"%b"\s*:\s*\[' % key.encode(), data):
                    return {}
        prefix = f"{key}.item" if key else _find_bare_list_prefix(path)
        first = None if prefix is None else next(_stream_items(path, prefix), None)
    except (OSError, ValueError, RedcubeError):  # the reader that takes the file reports the cause
        return {}
    return first if isinstance(first, dict) else {}


def find_string_values(path: Path, keys: Iterable[str]) -> set[str]:
    """Return the string values of `keys` at any depth of the JSON file `path`, without parsing."""
    pattern = rb'"(?:%b)"\s*:\s*"([^"]*)"' % "|".join(keys).encode()
    try:
        with _map_file(path) as data:
            return {value.decode(errors="replace") for value in set(re.findall(pattern, data))}
    except (OSError, ValueError):  # the reader that takes the file reports the cause
        return set()


def read_values(path: Path, keys: Iterable[str]) -> Json:
    """Return the value of each of the top-level `keys` of the JSON file `path`, or None."""
    return {key: next(_stream_items(path, key), None) for key in keys}


def require_valid_json(path: Path) -> None:
    """Raise a `RedcubeError` if the file `path` is truncated or otherwise invalid JSON."""
    for _ in _stream_items(path, "no such key"):
        pass


def read_list(path: Path, key: str, convert: Callable[[Json], T]) -> Iterator[T]:
    """Convert each entry of the list under `key`, or of a file that is a list or JSON Lines."""
    prefix = _find_bare_list_prefix(path)
    index = -1
    for index, entry in enumerate(_stream_items(path, f"{key}.item" if prefix is None else prefix)):
        with fields.locate_errors(f"{path}, {key}[{index}]"):
            converted = convert(entry)
        yield converted
    if index < 0:
        raise RedcubeError(f"{path} holds no {key}: expected a JSON object with a {key!r} list.")


def _find_bare_list_prefix(path: Path) -> str | None:
    """Return the ijson prefix of the entries if `path` is JSON Lines or a top-level list."""
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        return ""
    with _open_json(path) as file:
        return "item" if file.read(1024).lstrip().startswith(b"[") else None


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


@contextmanager
def _open_json(path: Path) -> Iterator[BinaryIO]:
    """Open `path` after its byte-order mark, and translate read and parse errors."""
    try:
        with path.open("rb") as file:
            if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            yield file
    except OSError as error:
        raise RedcubeError(f"Cannot read {path}: {error.strerror}.") from None
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise RedcubeError(f"{path} is not valid JSON: {str(error).splitlines()[0]}") from None


def _stream_items(path: Path, prefix: str) -> Iterator[Any]:
    is_json_lines = path.suffix.lower() in JSON_LINES_SUFFIXES
    with _open_json(path) as file:
        yield from ijson.items(file, prefix, use_float=True, multiple_values=is_json_lines)


def write_list(path: Path, key: str, info: Json, entries: Iterable[Json]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {json.dumps(info)}, "{key}": [')
        for index, entry in enumerate(entries):
            file.write(f"{',' if index else ''}\n{json.dumps(entry)}")
        file.write("\n]}\n")


def read_image_keys(entry: Json) -> tuple[int, str]:
    """Return the index and the file name of the image of a scene or question `entry`.

    Without `image_index`, the index is the number that ends the name. Without `image_filename`,
    the name is "".
    """
    filename = entry.get("image_filename")
    filename = "" if filename is None else fields.parse_text("image_filename", filename)
    index = entry["image_index"] if "image_index" in entry else parse_image_number(filename)
    return fields.parse_index("image_index", index), filename


def read_scene_example(entry: Json, report: ImportReport | None = None) -> Example:
    """Convert a scene `entry`. With a `report`, an invalid scene is counted there and omitted."""
    index, filename = read_image_keys(entry)
    try:
        scene = parse_clevr_scene(entry, report)
    except (RedcubeError, *MALFORMED_VALUE_ERRORS):
        if report is None:
            raise
        report.invalid_metadata += 1
        scene = None
    return Example(id=index, filename=filename, scene=scene)


def parse_clevr_scene(entry: Json, report: ImportReport | None = None) -> Scene:
    """Convert a scene `entry`. Invalid optional values are omitted, and counted in `report`."""
    names = entry.get("attributes", SCHEMA.attributes)
    items = [{key.lower(): value for key, value in item.items()} for item in entry["objects"]]
    if report is not None:  # derived data sets may lack an attribute, but rendering needs all
        names = [name for name in names if all(name in item for item in items)]
    objects = tuple(_parse_clevr_object(item, names, report) for item in items)
    relations = {}
    for name, related in (entry.get("relationships") or {}).items():
        if len(related) == len(objects) and all(
            index in range(len(objects)) for others in related for index in others
        ):
            masks = (sum(1 << index for index in set(others)) for others in related)
            relations[name.lower()] = tuple(masks)
        elif report is not None:
            report.invalid_metadata += 1
    return Scene(objects, relations, dict(entry.get("setting", {})))


def _parse_clevr_object(
    entry: Json, names: Iterable[str], report: ImportReport | None
) -> SceneObject:
    entry = restore_pixel_coords(entry)
    attributes = {name: fields.parse_text(name, entry[name]).lower() for name in names}
    geometry = {key: value for key, value in entry.items() if key not in attributes}
    for key, length in NUMBER_LISTS.items():
        values = geometry.get(key, [0] * length)
        is_list = isinstance(values, list | tuple) and len(values) == length
        if not is_list or not all(isinstance(value, int | float) for value in values):
            del geometry[key]
            if report is not None:
                report.invalid_metadata += 1
    box = geometry.pop("box", None)
    return SceneObject(attributes, geometry, box and tuple(box))


def serialize_clevr_scene(scene: Scene) -> Json:
    objects = [
        {**item.attributes, **item.geometry, **({"box": item.box} if item.box else {})}
        for item in scene.objects
    ]
    relationships = {
        name: list(map(get_mask_indices, sets)) for name, sets in scene.relations.items()
    }
    entry = {"objects": objects, "directions": DIRECTIONS, "relationships": relationships}
    if scene.objects and scene.objects[0].attributes.keys() != SCHEMA.attributes.keys():
        entry["attributes"] = list(scene.objects[0].attributes)
    return entry | ({"setting": scene.setting} if scene.setting else {})


def read_optional_program(value: Any, report: ImportReport) -> Program | None:
    """Convert postfix text, or CLEVR's list of nodes, which a CSV cell holds as JSON.

    A `value` that redcube cannot execute gives None, and is counted in `report`.
    """
    if not value:
        return None
    try:
        if isinstance(value, str) and not value.startswith("["):
            program: Program | None = Program.parse(value)
        else:
            program = parse_clevr_program(json.loads(value) if isinstance(value, str) else value)
        if program is None or program.question_type:
            return program
    except (RedcubeError, *MALFORMED_VALUE_ERRORS):
        pass
    report.unsupported_programs += 1
    return None


def parse_clevr_program(nodes: list[Json] | None) -> Program | None:
    """Return the tree whose root is the last of `nodes`. Inputs are indices into `nodes`."""
    programs: list[Program] = []
    sizes: list[int] = []
    for node in nodes or ():
        inputs = []
        size = 1
        for index in node["inputs"]:
            if not 0 <= index < len(programs):
                raise RedcubeError(
                    f"Node {len(programs)} of the program has no earlier node {index}."
                )
            inputs.append(programs[index])
            size += sizes[index]
        if size > MAX_NODES:  # nodes that are used twice count twice, as they do in the tree
            raise RedcubeError(f"The program has more than {MAX_NODES} nodes.")
        function = node["function"] if "function" in node else node["type"]
        values = tuple(node.get("value_inputs") or node.get("side_inputs") or ())
        programs.append(
            Program.from_function(_parse_function(function), inputs, _parse_literal(values))
        )
        sizes.append(size)
    return programs[-1] if programs else None


@lru_cache(maxsize=1 << 10)
def _parse_function(name: Any) -> str:
    return fields.parse_word("program function", name)


@lru_cache(maxsize=1 << 10)
def _parse_literal(values: tuple[Any, ...]) -> str:
    if len(values) > 1:
        raise RedcubeError(f"A program function takes at most one value, not {values!r:.80}.")
    return fields.parse_word("value in a program", values[0]).lower() if values else ""


def serialize_clevr_program(program: Program) -> list[Json]:
    nodes: list[Json] = []

    def append_node(node: Program) -> int:
        inputs = [append_node(branch) for branch in node.inputs]
        values = [node.value] if node.value else []
        nodes.append({"function": node.function, "inputs": inputs, "value_inputs": values})
        return len(nodes) - 1

    append_node(program)
    return nodes
