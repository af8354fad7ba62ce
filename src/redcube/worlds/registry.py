"""The registered worlds and their tasks."""

from redcube.utils.errors import RedcubeError
from redcube.utils.registry import Registry
from redcube.worlds.spec import ExampleSource, WorldSpec
from redcube.worlds.task import Task

WORLDS: Registry[WorldSpec] = Registry(
    "world",
    [
        "redcube.worlds.clevr.spec:SPEC",
        "redcube.worlds.shapeworld.spec:SPEC",
        "redcube.worlds.generic:SPEC",
    ],
)


def register_world(spec: WorldSpec) -> WorldSpec:
    """Make the world `spec` and its tasks available to every command, and return it."""
    for task in spec.source.tasks if spec.source else ():
        if spec.name != task.WORLD:
            raise RedcubeError(
                f"The task {task.name} has WORLD {task.WORLD!r}, but its world is {spec.name!r}."
            )
    return WORLDS.register(spec)


def get_tasks() -> dict[str, Task]:
    """Return the tasks of every world by name."""
    sources = (world.source for world in WORLDS.values() if world.source)
    return {task.name: task for source in sources for task in source.tasks}


def get_example_source(task: Task) -> ExampleSource:
    if source := WORLDS.get_required(task.WORLD).source:
        return source
    raise RedcubeError(f"The world {task.WORLD} has no `source`, so it cannot generate examples.")
