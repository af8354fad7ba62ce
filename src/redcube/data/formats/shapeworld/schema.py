"""ShapeWorld's `world_model.json` and `caption_model.json`, as scenes and programs."""

from dataclasses import replace

import numpy as np

from redcube.data import fields
from redcube.logic import Program, Scene, SceneObject
from redcube.logic.captions import COUNTS, FRACTIONS
from redcube.utils.errors import get_registered
from redcube.utils.types import Json
from redcube.worlds.shapeworld.outlines import compute_overlap_areas, encode_outline
from redcube.worlds.shapeworld.phrases import ATTRIBUTES, build_noun_phrase, is_noun_phrase
from redcube.worlds.shapeworld.schema import COLORS, SHAPES, make_object

OVERLAP_RESOLUTION = 100
MIN_OVERLAP_FRACTION = 0.1

# For each measure, the words for the values −1 and +1.
_DIRECTIONS = {
    "x": ("left", "right"),
    "y": ("above", "below"),
    "z": ("behind", "front"),
    "size": ("smaller", "bigger"),
    "shade": ("darker", "lighter"),
    "proximity": ("closer", "farther"),
}
_COMPARISONS = {"rel": "stands", "two": "of_two", "max": "of_all"}
_QUANTIFIERS = {
    "lt": "under",
    "leq": "at_most",
    "eq": "exactly",
    "neq": "other_than",
    "geq": "at_least",
    "gt": "over",
}
_FRACTION_NAMES = {
    round(numerator / denominator, 2): name for name, (numerator, denominator) in FRACTIONS.items()
}
_CONNECTIVES = {
    "conjunction": "and",
    "disjunction": "or",
    "implication": "if",
    "equivalence": "iff",
}


class _UnsupportedConstructionError(Exception):
    """A construction that none of the paper's tasks uses."""


def parse_shapeworld_scene(world: Json) -> Scene:
    entities = world["entities"]
    custom_colors = {
        color["name"]: [255 * channel for channel in color["rgb"]]
        for color in (entity["color"] for entity in entities)
        if color["name"] not in COLORS
    }
    return Scene(
        tuple(map(_parse_object, entities)),
        setting={"colors": custom_colors} if custom_colors else {},
    )


def _parse_object(entity: Json) -> SceneObject:
    shape = entity["shape"]
    color = entity["color"]
    get_registered("shape", shape["name"], SHAPES)
    return make_object(
        fields.parse_word("color", color["name"]),
        shape["name"],
        x=float(entity["center"]["x"]),
        y=float(entity["center"]["y"]),
        width=2 * float(shape["size"]["x"]),
        height=2 * float(shape["size"]["y"]),
        rotation=float(entity["rotation"]),
        shade=float(color["shade"]),
    )


def add_overlap_relations(scene: Scene) -> Scene:
    """Return `scene` with the `touches` and `overlaps` relations that depth comparisons need."""
    shapes = np.array([encode_outline(item) for item in scene.objects])
    areas = np.array([item.geometry["area"] for item in scene.objects])
    overlap_areas = np.array(
        [compute_overlap_areas(shape, shapes, OVERLAP_RESOLUTION) for shape in shapes]
    )
    overlap_fractions = np.maximum(
        overlap_areas / np.maximum.outer(areas, areas), np.eye(len(shapes))
    )
    relations = {
        name: tuple(
            sum(1 << int(i) for i in np.flatnonzero(row > threshold)) for row in overlap_fractions
        )
        for name, threshold in (("touches", 0), ("overlaps", MIN_OVERLAP_FRACTION))
    }
    return replace(scene, relations=relations)


def parse_shapeworld_program(tree: Json) -> Program | None:
    """Convert the caption `tree`. Return None if it has an unsupported construction."""
    try:
        return _parse_clause(tree)
    except _UnsupportedConstructionError:
        return None


def _parse_clause(node: Json) -> Program:
    match node:
        case {"component": "EntityType"}:
            return Program.from_function("exist", [_parse_noun_phrase(node)])
        case {"component": "Proposition", "clauses": [first, second], "proptype": connective} if (
            connective in _CONNECTIVES
        ):
            return Program.from_function(
                _CONNECTIVES[connective], [_parse_clause(first), _parse_clause(second)]
            )
        case {"component": "Quantifier", "qrange": qrange, "quantity": quantity, "qtype": qtype}:
            value = (
                _FRACTION_NAMES.get(round(quantity, 2), "") if qtype == "ratio" else str(quantity)
            )
            if qrange in _QUANTIFIERS and value in (*FRACTIONS, *COUNTS):
                nouns = [_parse_noun_phrase(node["restrictor"]), _parse_noun_phrase(node["body"])]
                return Program.from_function(_QUANTIFIERS[qrange], nouns, value)
        case {"component": "Existential", "restrictor": {"component": "Selector"} as selector}:
            return Program.from_function(
                "the", [_parse_predicate(selector), _parse_noun_phrase(node["body"])]
            )
        case {"component": "Existential", "restrictor": restrictor, "body": body}:
            subject = _parse_noun_phrase(restrictor)
            predicate = _parse_predicate(body)
            if is_noun_phrase(predicate):
                return Program.from_function(
                    "exist", [Program.from_function("intersect", [subject, predicate])]
                )
            return Program.from_function("some", [subject, predicate])
    raise _UnsupportedConstructionError


def _parse_noun_phrase(node: Json) -> Program:
    match node:
        case {"predtype": "attribute" | "type", "component": "Relation", "value": inner}:
            return _parse_noun_phrase(inner)
        case {"component": "Selector", "predtype": "unique", "scope": scope}:
            return _parse_noun_phrase(scope)
        case {"component": "Attribute"}:
            return _parse_noun_phrase({"component": "EntityType", "value": [node]})
        case {"component": "EntityType", "value": parts}:
            attribute_values = {part["predtype"]: part["value"] for part in parts}
            if len(attribute_values) == len(parts) and attribute_values.keys() <= set(ATTRIBUTES):
                return build_noun_phrase(
                    **{
                        name: fields.parse_word(name, value)
                        for name, value in attribute_values.items()
                    }
                )
    raise _UnsupportedConstructionError


def _parse_predicate(node: Json) -> Program:
    """Convert `node`, which is a predicate, a relation or a selector."""
    measure, _, comparison_type = node["predtype"].partition("-")
    if measure in ("attribute", "type"):
        return _parse_noun_phrase(node)
    if measure == "negation":
        inner = _parse_predicate(node["reference"])
        if is_noun_phrase(inner):
            raise _UnsupportedConstructionError
        return Program.from_function("not", [inner]) if node["value"] < 0 else inner
    if comparison_type not in _COMPARISONS or measure not in (*_DIRECTIONS, *ATTRIBUTES):
        raise _UnsupportedConstructionError
    nouns = [
        _parse_noun_phrase(node[key]) for key in ("reference", "scope", "comparison") if key in node
    ]
    if measure in ATTRIBUTES:
        return Program.from_function(
            f"{'shares' if node['value'] > 0 else 'differs'}_{measure}", nouns
        )
    suffix = "_by" if measure == "proximity" else ""
    op = "lies" if measure == "z" else _COMPARISONS[comparison_type] + suffix
    return Program.from_function(op, nouns, _DIRECTIONS[measure][node["value"] > 0])
