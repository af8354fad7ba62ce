"""Run a program on a scene."""

from itertools import repeat
from typing import Any

from redcube.logic.operations import IllPosedError
from redcube.logic.program import OPERATIONS, Program
from redcube.logic.scene import Scene

__all__ = ["IllPosedError", "compute_answer", "execute_program", "find_referents"]


def execute_program(program: Program, scene: Scene) -> Any:
    """Return the value of the program's root node.

    Raises:
        IllPosedError: The input of a `unique` node does not have exactly one object.
    """
    return OPERATIONS[program.op].apply(
        scene, program, *map(execute_program, program.inputs, repeat(scene))
    )


def compute_answer(program: Program, scene: Scene) -> str | None:
    """Return the answer string, or None if the program is ill posed or its value is undefined."""
    try:
        value = execute_program(program, scene)
    except IllPosedError:
        return None
    if isinstance(value, bool):
        return "yes" if value else "no"
    return None if value is None else str(value)


def find_referents(program: Program, scene: Scene) -> list[int]:
    """Return the index of the object that each `unique` node selects, in postfix order.

    `program` must be well posed. The queried object, if any, is last.
    """
    return [execute_program(node, scene) for node in program.iterate_nodes() if node.op == "unique"]
