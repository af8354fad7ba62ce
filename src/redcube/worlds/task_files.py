"""Find a task by its name, or read one from a TOML file."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec

from redcube.config.overrides import read_toml
from redcube.utils.errors import RedcubeError, get_registered
from redcube.utils.types import PathLike
from redcube.worlds.registry import get_example_source, get_tasks
from redcube.worlds.task import Task, combinations

DEFAULT_BASE_TASK = "clevr-full"
COMMON_EXAMPLES = {
    "questions": "10",
    "held_out": '[{color = ["red", "blue"], material = "metal"}]',
    "colors": "{orange = [255, 110, 0]}",
    "only": '{color = ["red", "blue"]}',
}
HeldOutTables = list[dict[str, str | Annotated[list[str], msgspec.Meta(min_length=1)]]]


def resolve_task(task: PathLike | Task) -> Task:
    """Return the task that `task` is, names, or is the TOML file of."""
    if isinstance(task, Task):
        return task
    if Path(task).suffix.lower() == ".toml":
        return read_task(Path(task))
    return get_registered("task", str(task), get_tasks())


def read_task(path: Path) -> Task:
    """Return the task that the file's key `base` names, with the file's other keys applied."""
    settings = read_toml(path)
    if "base" not in settings:
        _require_default_base(path, settings)
    base = get_registered("base task", str(settings.pop("base", DEFAULT_BASE_TASK)), get_tasks())
    examples = {**COMMON_EXAMPLES, **get_example_source(base).task_file_examples}
    field_types = get_type_hints(type(base)) | {"held_out": HeldOutTables}
    for key, value in settings.items():
        example = get_registered(f"key in {path}", key, examples)
        try:
            msgspec.convert(value, field_types[key])
        except msgspec.ValidationError:
            raise RedcubeError(
                f"In {path}, {key} is {value!r:.80}. It should look like this: {key} = {example}"
            ) from None
    if "held_out" in settings:
        tables = settings["held_out"]
        settings["held_out"] = [pair for table in tables for pair in combinations(**table)]
    elif only := settings.get("only"):
        settings["held_out"] = [
            combination
            for combination in base.held_out
            if all(value in only.get(name, [value]) for name, value in combination.items())
        ]
    return replace(base, name=path.stem, **base.complete_file_settings(settings))


def _require_default_base(path: Path, settings: dict[str, Any]) -> None:
    """Name a suitable base if `settings` has a key of another world than the default task's."""
    tasks = get_tasks()
    default_keys = get_example_source(tasks[DEFAULT_BASE_TASK]).task_file_examples
    for task in tasks.values():
        for key in get_example_source(task).task_file_examples:
            if key in settings and key not in default_keys:
                raise RedcubeError(f'In {path}, {key} needs a base such as "{task.name}".')
