"""The constructions of each caption form. They are sampled uniformly."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from redcube.logic import Program
from redcube.logic.captions import (
    CONNECTIVES,
    COUNTS,
    DISTANCE_SIGNS,
    FRACTIONS,
    QUANTIFIERS,
    SCALES,
)

SELECTORS = (*SCALES, *DISTANCE_SIGNS)
_ATTRIBUTE_RELATION_OPS = {"same": "shares", "different": "differs"}
RELATIONS = (
    *SELECTORS,
    *(f"{prefix}-{name}" for name in ("shape", "color") for prefix in _ATTRIBUTE_RELATION_OPS),
)
_EXCLUDED_QUANTIFIERS = {
    *((op, quantity) for op in ("under", "at_most") for quantity in ("0", "none")),
    *((op, "all") for op in ("at_least", "over")),
}


class Construction(NamedTuple):
    """The main operation of a caption: a program node without its inputs."""

    op: str
    attribute: str = ""
    value: str = ""

    def build_program(self, *inputs: Program) -> Program:
        return Program(self.op, inputs, self.attribute, self.value)


TAUTOLOGIES = {
    Construction(op, value=value)
    for op, value in (("at_least", "0"), ("at_least", "none"), ("at_most", "all"))
}


def _build_comparisons(op: str, relations: Sequence[str]) -> list[Construction]:
    return [
        Construction(f"{op}_by" if name in DISTANCE_SIGNS else op, value=name)
        for name in relations
        if name in SELECTORS
    ]


def _build_relations(relations: Sequence[str]) -> list[Construction]:
    split_names = (name.split("-") for name in relations if name not in SELECTORS)
    attribute_relations = (
        Construction(_ATTRIBUTE_RELATION_OPS[prefix], attribute)
        for prefix, attribute in split_names
    )
    return [*_build_comparisons("stands", relations), *attribute_relations]


def _build_quantifiers(quantities: Sequence[str]) -> list[Construction]:
    pairs = ((op, quantity) for op in QUANTIFIERS for quantity in quantities)
    return [
        Construction(op, value=quantity)
        for op, quantity in pairs
        if (op, quantity) not in _EXCLUDED_QUANTIFIERS
    ]


FORMS: dict[str, Callable[[Sequence[str]], list[Construction]]] = {
    "existential": lambda relations: [Construction("exist")],
    "logical": lambda relations: list(map(Construction, CONNECTIVES)),
    "numbers": lambda relations: _build_quantifiers(COUNTS),
    "quantifiers": lambda relations: _build_quantifiers(list(FRACTIONS)),
    "relational": _build_relations,
    "implicit-relational": lambda relations: _build_comparisons("of_two", relations),
    "superlatives": lambda relations: _build_comparisons("of_all", relations),
}
