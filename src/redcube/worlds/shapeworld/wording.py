"""Convert programs to text in ShapeWorld's format: lowercase, with a space before the period."""

import random

from redcube.logic import Program
from redcube.logic.captions import COUNTS, QUANTIFIERS
from redcube.worlds.shapeworld.phrases import get_filter_values, is_noun_phrase
from redcube.worlds.shapeworld.schema import SCHEMA

# The words for each scale: (relation, selector between two objects, superlative).
SCALE_WORDS = {
    "left": ("to the left of", "left", "leftmost"),
    "right": ("to the right of", "right", "rightmost"),
    "above": ("above", "upper", "uppermost"),
    "below": ("below", "lower", "lowermost"),
    "smaller": ("smaller than", "smaller", "smallest"),
    "bigger": ("bigger than", "bigger", "biggest"),
    "darker": ("darker than", "darker", "darkest"),
    "lighter": ("lighter than", "lighter", "lightest"),
    "closer": ("closer to", "closer to", "closest to"),
    "farther": ("farther from", "farther from", "farthest from"),
    "behind": ("behind",),
    "front": ("in front of",),
}
MODIFIER_WORDS = {
    "under": "less than",
    "at_most": "at most",
    "exactly": "exactly",
    "other_than": "not",
    "at_least": "at least",
    "over": "more than",
}
QUANTITY_WORDS = {
    **dict(zip(COUNTS, ("zero", "one", "two", "three", "four", "five"), strict=True)),
    "none": "no",
    "quarter": "a quarter of the",
    "third": "a third of the",
    "half": "half the",
    "two-thirds": "two thirds of the",
    "three-quarters": "three quarters of the",
    "all": "all",
}
CONNECTIVE_WORDS = {"and": "and", "or": "or", "if": "if", "iff": "if and only if"}
ATTRIBUTE_RELATION_TEMPLATES = {"shares": "the same {} as", "differs": "a different {} from"}

_PHRASES = (
    *(phrase for phrases in SCALE_WORDS.values() for phrase in phrases),
    *(
        template.format("")
        for table in (
            MODIFIER_WORDS,
            QUANTITY_WORDS,
            CONNECTIVE_WORDS,
            ATTRIBUTE_RELATION_TEMPLATES,
        )
        for template in table.values()
    ),
    *SCHEMA.values,
    *(name + ("es" if name.endswith("s") else "s") for name in SCHEMA.attributes["shape"]),
    "there is are an shape shapes color",
)
WORDS = frozenset(" ".join(_PHRASES).split())


def format_caption(caption: Program, rng: random.Random) -> str:
    """Return the text of `caption`. `rng` selects among equivalent phrasings."""
    return f"{_format_clause(caption, rng)} ."


def _format_clause(node: Program, rng: random.Random) -> str:
    if node.op == "exist" and is_noun_phrase(node.inputs[0]):
        return f"there is {_format_indefinite_noun(node.inputs[0])}"
    first, second = node.inputs[0].inputs if node.op == "exist" else node.inputs
    if node.op in CONNECTIVE_WORDS:
        first_clause = _format_clause(first, rng)
        second_clause = _format_clause(second, rng)
        if node.op == "if" and rng.random() < 0.5:
            return f"if {second_clause} {first_clause}"
        return f"{first_clause} {CONNECTIVE_WORDS[node.op]} {second_clause}"
    if node.op in QUANTIFIERS:
        is_plural = node.value not in ("1", "none")
        quantifier = f"{MODIFIER_WORDS[node.op]} {QUANTITY_WORDS[node.value]}"
        subject = f"{quantifier} {_format_noun(first, is_plural)}"
        return f"{subject} {_format_predicate(second, is_plural)}"
    if node.op == "some":
        return f"{_format_indefinite_noun(first)} is {_format_relation(second)}"
    if node.op == "the":
        return f"the {_format_selection(first)} {_format_predicate(second)}"
    # "is a red shape" is equivalent to "is red".
    predicate = (
        f"is {_format_indefinite_noun(second)}" if rng.random() < 0.5 else _format_predicate(second)
    )
    return f"{_format_indefinite_noun(first)} {predicate}"


def _format_noun(phrase: Program, is_plural: bool = False) -> str:
    values = get_filter_values(phrase)
    head_noun = values.get("shape", "shape")
    suffix = ("es" if head_noun.endswith("s") else "s") if is_plural else ""
    return f"{values.get('color', '')} {head_noun}{suffix}".lstrip()


def _format_indefinite_noun(phrase: Program) -> str:
    text = _format_noun(phrase)
    return f"{'an' if text[0] in 'aeiou' else 'a'} {text}"


def _format_predicate(phrase: Program, is_plural: bool = False) -> str:
    verb = "are" if is_plural else "is"
    values = get_filter_values(phrase)
    if "shape" not in values:
        return f"{verb} {values['color']}"
    if is_plural:
        return f"{verb} {_format_noun(phrase, is_plural=True)}"
    return f"{verb} {_format_indefinite_noun(phrase)}"


def _format_relation(node: Program) -> str:
    reference, *landmarks = node.inputs
    if node.op == "not":
        return f"not {_format_relation(reference)}"
    if node.op in ATTRIBUTE_RELATION_TEMPLATES:
        relation_text = ATTRIBUTE_RELATION_TEMPLATES[node.op].format(node.attribute)
        return f"{relation_text} {_format_indefinite_noun(reference)}"
    landmark_text = f" the {_format_noun(landmarks[0])} than" if landmarks else ""
    return f"{SCALE_WORDS[node.value][0]}{landmark_text} {_format_indefinite_noun(reference)}"


def _format_selection(node: Program) -> str:
    scope, *landmarks = map(_format_noun, node.inputs)
    adjective = SCALE_WORDS[node.value][1 if node.op.startswith("of_two") else 2]
    return f"{scope} {adjective} the {landmarks[0]}" if landmarks else f"{adjective} {scope}"
