"""Text-only cues: properties of a caption that predict its label without the image.

Permuting colors does not change the probability of a caption, and neither does permuting shapes or
directions. A caption's pattern is the part that is invariant under these permutations. If every
true caption is paired with a false caption of the same pattern, the text does not predict the
label. One cue remains: some shapes have a larger mean area than others.
"""

from collections.abc import Iterator
from functools import lru_cache

from redcube.logic import Combination, Program
from redcube.logic.captions import CONNECTIVES, DISTANCE_SIGNS, SCALES
from redcube.worlds.shapeworld.forms import Construction
from redcube.worlds.shapeworld.phrases import get_filter_values, is_noun_phrase

_RELATION_GROUPS = {
    **{name: scale.shared_attribute or "position" for name, scale in SCALES.items()},
    **dict.fromkeys(DISTANCE_SIGNS, "distance"),
}


def get_equivalence_key(node: Program | Construction) -> tuple[str, str, str]:
    """Return a key that is equal for interchangeable operations, such as left and above."""
    return node.op, node.attribute, _RELATION_GROUPS.get(node.value, node.value)


@lru_cache(maxsize=1 << 12)
def compute_pattern(caption: Program) -> list[object]:
    """Return one key per node. Colors and shapes are numbered in order of first occurrence."""
    value_indices: dict[str, int] = {}
    return [
        (node.attribute, value_indices.setdefault(node.value, len(value_indices)))
        if node.op == "filter"
        else get_equivalence_key(node)
        for node in caption.iterate_nodes()
    ]


def iterate_mentioned_combinations(node: Program) -> Iterator[Combination]:
    """Yield each combination of color and shape that a caption assigns to a single object."""
    if is_noun_phrase(node):
        yield get_filter_values(node)
        return
    for child in node.inputs:
        yield from iterate_mentioned_combinations(child)
    if node.op in CONNECTIVES or len(node.inputs) < 2 or node.op.endswith("_by"):
        return
    first, second = node.inputs
    if node.op != "some":  # The inputs are a subject and its predicate.
        subject = first if is_noun_phrase(first) else first.inputs[0]
        yield {**get_filter_values(subject), **get_filter_values(second)}
        return
    relation = second.inputs[0] if second.op == "not" else second
    attribute = (
        SCALES[relation.value].shared_attribute if relation.value in SCALES else relation.attribute
    )
    noun_values = get_filter_values(first), get_filter_values(relation.inputs[0])
    for values, other_values in (noun_values, noun_values[::-1]):
        if attribute in other_values:
            yield {attribute: other_values[attribute], **values}
