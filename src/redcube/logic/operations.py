"""Operations of CLEVR questions: their type signatures and implementations.

An operation that takes an attribute represents one CLEVR function per attribute of the schema,
so `filter` is `filter_size`, `filter_color` and so on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from redcube.logic.scene import Scene

Type = Enum("Type", "SET OBJECT INTEGER BOOLEAN VALUE PROPERTY")


class IllPosedError(Exception):
    """The question presupposes exactly one matching object, but the scene has zero or several."""


@dataclass(frozen=True)
class Operation:
    inputs: tuple[Type, ...]
    output: Type
    apply: Callable[..., Any]
    """Called with the scene, the program node, and the value of each input."""
    takes_attribute: bool = False
    takes_value: bool = False
    values: tuple[str, ...] = ()
    """The valid values of `Program.value`. Empty if the schema defines them."""
    question_type: str | None = None
    """The category in accuracy tables. None if the operation cannot be a program's root."""


def _filter_objects(scene: Scene, node: Any, mask: int) -> int:
    return mask & scene.masks_by_attribute_value.get((node.attribute, node.value), 0)


def _get_unique_index(scene: Scene, node: Any, mask: int) -> int:
    if mask.bit_count() != 1:
        raise IllPosedError(f"unique requires exactly 1 object, got {mask.bit_count()}.")
    return mask.bit_length() - 1


def _get_related_objects(scene: Scene, node: Any, index: int) -> int:
    return scene.relations[node.value][index]


def _query_attribute(scene: Scene, node: Any, index: int) -> str:
    return scene.objects[index].attributes[node.attribute]


def _get_objects_with_same_value(scene: Scene, node: Any, index: int) -> int:
    return scene.masks_by_attribute_value[node.attribute, _query_attribute(scene, node, index)] & ~(
        1 << index
    )


def _make_count_comparison(compare: Callable[[int, int], bool]) -> Operation:
    return Operation(
        (Type.INTEGER, Type.INTEGER),
        Type.BOOLEAN,
        lambda scene, node, first, second: compare(first, second),
        question_type="compare numbers",
    )


def _make_set_operation(combine: Callable[[int, int], int]) -> Operation:
    return Operation(
        (Type.SET, Type.SET), Type.SET, lambda scene, node, first, second: combine(first, second)
    )


QUESTION_OPERATIONS: dict[str, Operation] = {
    "scene": Operation((), Type.SET, lambda scene, node: scene.all_objects_mask),
    "filter": Operation(
        (Type.SET,), Type.SET, _filter_objects, takes_attribute=True, takes_value=True
    ),
    "unique": Operation((Type.SET,), Type.OBJECT, _get_unique_index),
    "relate": Operation((Type.OBJECT,), Type.SET, _get_related_objects, takes_value=True),
    "same": Operation((Type.OBJECT,), Type.SET, _get_objects_with_same_value, takes_attribute=True),
    "union": _make_set_operation(int.__or__),
    "intersect": _make_set_operation(int.__and__),
    "count": Operation(
        (Type.SET,),
        Type.INTEGER,
        lambda scene, node, mask: mask.bit_count(),
        question_type="count",
    ),
    "exist": Operation(
        (Type.SET,), Type.BOOLEAN, lambda scene, node, mask: mask != 0, question_type="exist"
    ),
    "query": Operation(
        (Type.OBJECT,),
        Type.VALUE,
        _query_attribute,
        takes_attribute=True,
        question_type="query attribute",
    ),
    "equal": Operation(
        (Type.VALUE, Type.VALUE),
        Type.BOOLEAN,
        lambda scene, node, first, second: first == second,
        takes_attribute=True,
        question_type="compare attribute",
    ),
    "equal_integer": _make_count_comparison(int.__eq__),
    "less_than": _make_count_comparison(int.__lt__),
    "greater_than": _make_count_comparison(int.__gt__),
}
