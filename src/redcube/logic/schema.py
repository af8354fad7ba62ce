"""The attributes, attribute values and relations of a world."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from redcube.logic.program import Program

# Attribute values that occur together, such as {"color": "red", "shape": "cube"}.
Combination = Mapping[str, str]

OPPOSITE_RELATIONS = (("left", "right"), ("front", "behind"), ("above", "below"))


@dataclass(frozen=True)
class Schema:
    attributes: Mapping[str, tuple[str, ...]]
    """Each attribute's values. No value belongs to two attributes."""
    axes: tuple[tuple[str, str], ...] = ()
    """Pairs of opposite relations, each of which orders the objects along a line."""

    def __hash__(self) -> int:
        return hash((frozenset(self.attributes), self.axes))

    @property
    def relations(self) -> tuple[str, ...]:
        return tuple(relation for axis in self.axes for relation in axis)

    @property
    def values(self) -> tuple[str, ...]:
        return tuple(value for values in self.attributes.values() for value in values)

    def supports_program(self, program: "Program") -> bool:
        """Return whether the schema defines every attribute, value and relation in `program`."""
        return all(
            node.attribute in self.attributes
            and node.value in ("", *self.attributes[node.attribute])
            if node.attribute
            else node.value in ("", *self.relations)
            for node in program.iterate_nodes()
        )

    def merge_schema(self, other: "Schema") -> "Schema":
        """Return the union of two schemas, with the entries of `self` first."""
        attributes = {
            name: tuple(
                dict.fromkeys([*self.attributes.get(name, ()), *other.attributes.get(name, ())])
            )
            for name in {**self.attributes, **other.attributes}
        }
        return Schema(attributes, tuple(dict.fromkeys([*self.axes, *other.axes])))

    @classmethod
    def from_labeled_programs(cls, labeled_programs: Iterable[tuple["Program", str]]) -> Self:
        """Infer a schema from (program, answer) pairs, for data that has no scenes."""
        values: dict[str, set[str]] = {}
        relations = set()
        for program, answer in labeled_programs:
            if program.op == "query":
                values.setdefault(program.attribute, set()).add(answer)
            for node in program.iterate_nodes():
                if node.op == "filter":
                    values.setdefault(node.attribute, set()).add(node.value)
                elif node.op == "relate":
                    relations.add(node.value)
        attributes = {name: tuple(sorted(values[name])) for name in sorted(values)}
        return cls(
            attributes, tuple(axis for axis in OPPOSITE_RELATIONS if relations.intersection(axis))
        )

    def to_json(self) -> dict[str, Any]:
        return {"attributes": dict(self.attributes), "axes": self.axes}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        attributes = {name: tuple(values) for name, values in data["attributes"].items()}
        return cls(attributes, tuple((low, high) for low, high in data["axes"]))
