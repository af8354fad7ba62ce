"""CLEVR's 90 question families, indexed as in the v1.0 release.

A family is a program template: a tree of nodes whose filter values and relations are unassigned.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from redcube.utils.errors import get_registered, require_range
from redcube.worlds.clevr.schema import SCHEMA

ATTRIBUTES = tuple(SCHEMA.attributes)


@dataclass(frozen=True, eq=False)
class TemplateNode:
    """A program operation, or `describe`, which is a placeholder for a chain of filters.

    Nodes compare and hash by identity, so that each parameter of a template is a distinct dict key.
    """

    op: str
    inputs: tuple["TemplateNode", ...] = ()
    attribute: str = ""
    """For `describe`, the attribute of its only filter, if the family specifies one."""
    excluded_attribute: str = ""
    """An attribute by which `describe` must not filter."""


def _build_describe(
    source: TemplateNode | None = None, excluded_attribute: str = ""
) -> TemplateNode:
    return TemplateNode(
        "describe", (source or TemplateNode("scene"),), excluded_attribute=excluded_attribute
    )


def _build_unique(set_node: TemplateNode) -> TemplateNode:
    return TemplateNode("unique", (set_node,))


def _build_relate(set_node: TemplateNode) -> TemplateNode:
    return TemplateNode("relate", (_build_unique(set_node),))


def _build_hop_chain(hop_count: int) -> TemplateNode:
    if hop_count == 0:
        return _build_describe()
    return _build_describe(_build_relate(_build_hop_chain(hop_count - 1)))


def _build_output(name: str, set_node: TemplateNode) -> TemplateNode:
    """Return the `count` or `exist` node called `name`, or a query of the attribute `name`."""
    if name in ATTRIBUTES:
        return TemplateNode("query", (_build_unique(set_node),), name)
    return TemplateNode(name, (set_node,))


def _build_hop_families(hop_count: int, *queried_attributes: str) -> Iterator[TemplateNode]:
    return (
        _build_output(name, _build_hop_chain(hop_count))
        for name in ("count", "exist", *queried_attributes)
    )


def _build_compare_integer_families() -> Iterator[TemplateNode]:
    for hop_counts in (0, 0), (1, 0), (1, 1):
        for op in "equal_integer", "less_than", "greater_than":
            counts = [
                _build_output("count", _build_hop_chain(hop_count)) for hop_count in hop_counts
            ]
            yield TemplateNode(op, tuple(counts))


def _build_comparison_families() -> Iterator[TemplateNode]:
    def build_comparison(attribute: str, hop_counts: tuple[int, int]) -> TemplateNode:
        queries = [
            _build_output(attribute, _build_hop_chain(hop_count)) for hop_count in hop_counts
        ]
        return TemplateNode("equal", tuple(queries), attribute)

    yield from (build_comparison(attribute, (0, 0)) for attribute in ATTRIBUTES)
    for attribute in ATTRIBUTES:
        yield from (
            build_comparison(attribute, hop_counts) for hop_counts in ((1, 0), (0, 1), (1, 1))
        )


def _build_single_and_families() -> Iterator[TemplateNode]:
    for name in "count", *ATTRIBUTES:
        relations = _build_relate(_build_describe()), _build_relate(_build_describe())
        yield _build_output(name, _build_describe(TemplateNode("intersect", relations)))


def _build_same_relate_families() -> Iterator[TemplateNode]:
    def build_same(attribute: str) -> TemplateNode:
        anchor = _build_unique(_build_describe(excluded_attribute=attribute))
        return TemplateNode("same", (anchor,), attribute)

    def build_filtered_same(attribute: str) -> TemplateNode:
        return _build_describe(build_same(attribute), excluded_attribute=attribute)

    for build_set in build_same, build_filtered_same:
        for name in "exist", "count":
            yield from (_build_output(name, build_set(attribute)) for attribute in ATTRIBUTES)
    for shared_attribute in ATTRIBUTES:
        yield from (
            _build_output(name, build_filtered_same(shared_attribute))
            for name in ATTRIBUTES
            if name != shared_attribute
        )


def _build_single_or_families() -> Iterator[TemplateNode]:
    def build_union(first_hop_count: int, second_hop_count: int) -> TemplateNode:
        return TemplateNode(
            "union", (_build_hop_chain(first_hop_count), _build_hop_chain(second_hop_count))
        )

    def build_filtered_union(attribute: str) -> TemplateNode:
        union = TemplateNode(
            "union",
            (
                _build_describe(excluded_attribute=attribute),
                _build_describe(excluded_attribute=attribute),
            ),
        )
        return TemplateNode("describe", (union,), attribute)

    set_nodes = (
        build_union(0, 0),
        build_filtered_union("size"),
        build_filtered_union("color"),
        build_union(1, 1),
        build_filtered_union("material"),
        build_filtered_union("shape"),
        build_union(1, 0),
        build_union(0, 1),
    )
    return (_build_output("count", set_node) for set_node in set_nodes)


# The public generator's template files, in the order in which the release numbers them.
_FAMILIES_BY_TEMPLATE_FILE = {
    "compare_integer.json": tuple(_build_compare_integer_families()),
    "comparison.json": tuple(_build_comparison_families()),
    "three_hop.json": tuple(_build_hop_families(3, "size", "shape", "color", "material")),
    "single_and.json": tuple(_build_single_and_families()),
    "same_relate.json": tuple(_build_same_relate_families()),
    "single_or.json": tuple(_build_single_or_families()),
    "one_hop.json": tuple(_build_hop_families(1, *ATTRIBUTES)),
    "two_hop.json": tuple(_build_hop_families(2, *ATTRIBUTES)),
    "zero_hop.json": tuple(_build_hop_families(0, "shape", "material", "color", "size")),
}

FAMILIES: tuple[TemplateNode, ...] = tuple(
    family for families in _FAMILIES_BY_TEMPLATE_FILE.values() for family in families
)
TEMPLATE_OFFSETS: dict[str, int] = dict(
    zip(
        _FAMILIES_BY_TEMPLATE_FILE,
        accumulate(map(len, _FAMILIES_BY_TEMPLATE_FILE.values()), initial=0),
        strict=False,
    )
)


def release_index(template_filename: str, index: int) -> int:
    """Convert a per-file family index of CLEVR's public generator to the v1.0 release's index.

    Args:
        template_filename: The generator's template file, such as `one_hop.json`.
        index: The index of the family within that file.
    """
    families = get_registered("template file", template_filename, _FAMILIES_BY_TEMPLATE_FILE)
    require_range(f"The family index in {template_filename}", index, 0, len(families) - 1)
    return TEMPLATE_OFFSETS[template_filename] + index
