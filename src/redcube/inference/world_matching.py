"""Refuse to apply a run of one world to data of another."""

import re

from redcube.data.store import Dataset
from redcube.inference.run import Run
from redcube.utils.errors import RedcubeError
from redcube.worlds.registry import WORLDS
from redcube.worlds.spec import GENERIC_WORLD, WorldSpec

SAMPLED_QUESTION_COUNT = 500
MIN_OBJECT_NOUN_FRACTION = 0.2


def require_matching_world(run: Run, *datasets: Dataset) -> None:
    """Raise `RedcubeError` if every one of `datasets` is of a world that `run` has not seen.

    Several `datasets` are the components of one mixture, which may add a world. Data of no known
    world, such as photographs, matches every run, and a run trained on it matches all data.
    """
    run_worlds = detect_run_worlds(run)
    data_worlds = [detect_data_world(data) for data in datasets]
    if run_worlds and all(world and world not in run_worlds for world in data_worlds):
        trained_on = " and ".join(map(_get_title, sorted(run_worlds)))
        raise RedcubeError(
            f"{run.path} was trained on {trained_on} data, but {_describe_data(datasets[0])} is "
            f"{_get_title(data_worlds[0] or '')} data. Use a run and data of the same world."
        )


def detect_data_world(data: Dataset) -> str | None:
    """Return the world of `data`, or None if it is of no known world.

    A file format does not prove a world, so imported questions must often name its objects.
    """
    if "task" in data.manifest["config"]:
        return data.world
    tables = (split.question_table[:SAMPLED_QUESTION_COUNT] for split in data)
    rows = [row for table in tables for row in table.select(["text", "answer"]).to_pylist()]
    for world in _get_related_worlds(data.world):
        pattern = re.compile(rf"\b({'|'.join(world.object_nouns)})s?\b", re.IGNORECASE)
        match_count = sum(bool(pattern.search(f"{row['text']} {row['answer']}")) for row in rows)
        if match_count > MIN_OBJECT_NOUN_FRACTION * len(rows):
            return world.name
    return None


def detect_run_worlds(run: Run) -> set[str]:
    """Return the worlds that `run` was trained on.

    The config names only the world that the model was built for, and none for an adapted user's
    module. The vocabulary shows the worlds that a mixture or an earlier run added.
    """
    config = run.config
    words = {*run.vocabulary.words, *run.vocabulary.answers}
    named_worlds = {name for name, world in WORLDS.items() if world.object_nouns & words}
    name = config.get("world") or GENERIC_WORLD
    has_one_source = not ("parts" in config["data"] or "start" in config or config.get("init"))
    is_generated = "task" in config["data"] or "stream" in config["data"]
    world = WORLDS.get_required(name)
    if (is_generated and has_one_source) or (world.source and not world.object_nouns):
        own_worlds = {name}
    else:
        own_worlds = named_worlds & {related.name for related in _get_related_worlds(name)}
    if not own_worlds:
        return named_worlds if is_generated else set()
    return own_worlds if has_one_source else own_worlds | named_worlds


def _get_related_worlds(name: str) -> list[WorldSpec]:
    """Return the worlds with object nouns that data labeled as the world `name` may be of."""
    preset_family = WORLDS.get_required(name).preset_family
    worlds = (world for world in WORLDS.values() if world.object_nouns)
    return [world for world in worlds if world.preset_family == preset_family]


def _get_title(name: str) -> str:
    return WORLDS[name].title or name if name in WORLDS else name


def _describe_data(data: Dataset) -> str:
    """Name generated `data` by its task too, since the path of a stream's sample is temporary."""
    task = data.manifest["config"].get("task")
    return f"{data.path} ({task['name']})" if task else str(data.path)
