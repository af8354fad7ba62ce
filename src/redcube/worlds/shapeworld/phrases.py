"""Noun phrases as programs: `scene`, filtered by color and then by shape."""

from collections.abc import Iterable
from functools import cache

from redcube.logic import Combination, Program, SceneObject

ATTRIBUTES = ("color", "shape")


@cache
def build_noun_phrase(color: str = "", shape: str = "") -> Program:
    """Build a noun phrase with one filter for each non-empty argument."""
    program = Program("scene")
    for attribute, value in zip(ATTRIBUTES, (color, shape), strict=True):
        program = Program("filter", (program,), attribute, value) if value else program
    return program


def describe_object(item: SceneObject, attributes: Iterable[str]) -> Program:
    """Build the noun phrase that specifies the values of `item` for `attributes`."""
    return build_noun_phrase(**{name: item.attributes[name] for name in attributes})


@cache
def get_filter_values(phrase: Program) -> Combination:
    """Return the attribute values that a noun phrase filters by."""
    return {node.attribute: node.value for node in phrase.iterate_nodes() if node.op == "filter"}


def is_noun_phrase(node: Program) -> bool:
    return node.op in ("scene", "filter")
