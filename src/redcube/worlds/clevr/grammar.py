"""The grammar of CLEVR's questions, used by `wording` to generate and by `parser` to parse.

A rule pairs a program pattern with its text templates. In a template, `(a|b)` is an alternation,
`[a]` is optional, and braces denote a slot. A digit distinguishes two slots of the same symbol:

    {thing}, {things}   an object set, expanded by that symbol's rules: "red cube behind the ball"
    {noun}, {nouns}     a chain of filters: "red cube"
    {relation}          "to the left of"
    {attribute}         "color"
    {other}             "other", or the empty string
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from redcube.logic import Program, Schema
from redcube.worlds.clevr.lexicon import GENERIC_NOUNS, NOUN_ATTRIBUTE, RELATIONS, get_synonyms

Filters = tuple[tuple[str, str], ...]
"""The (attribute, value) of each filter in a chain, in order of application."""
Bindings = dict[str, Any]
"""The value of each pattern variable, by name."""


class Slot(NamedTuple):
    symbol: str
    variable: str


Phrase = tuple[str | Slot, ...]


class Rule(NamedTuple):
    pattern: Program
    templates: tuple[tuple[Phrase, ...], ...]
    """For each text template, all of its expansions."""


def append_filters(source: Program, filters: Iterable[tuple[str, str]]) -> Program:
    """Return `source` followed by one `filter` node per (attribute, value) in `filters`."""
    for attribute, value in filters:
        source = Program("filter", (source,), attribute, value)
    return source


def split_filters(program: Program) -> tuple[Program, Filters]:
    """Return the source and the trailing filters of `program`: the inverse of `append_filters`."""
    filters: Filters = ()
    while program.op == "filter":
        filters = ((program.attribute, program.value), *filters)
        program = program.inputs[0]
    return program, filters


def match_pattern(pattern: Program, program: Program, bindings: Bindings) -> bool:
    """Return whether `program` matches `pattern`, and store variable values in `bindings`."""
    op, inputs, attribute, variable = pattern
    if op == "variable":
        bindings[variable] = program
        return True
    if op == "describe":
        source, bindings[variable] = split_filters(program)
        return match_pattern(inputs[0], source, bindings)
    if attribute == _ANY_ATTRIBUTE:
        attribute = bindings.setdefault("attribute", program.attribute)
    if op != program.op or attribute != program.attribute:
        return False
    if variable:
        bindings[variable] = program.value
    return all(map(match_pattern, inputs, program.inputs, (bindings, bindings)))


def build_program(pattern: Program, bindings: Bindings) -> Program:
    """Substitute `bindings` into `pattern`: the inverse of `match_pattern`."""
    op, inputs, attribute, variable = pattern
    if op == "variable":
        return bindings[variable]
    children = tuple(build_program(child, bindings) for child in inputs)
    if op == "describe":
        return append_filters(children[0], bindings[variable])
    attribute = bindings["attribute"] if attribute == _ANY_ATTRIBUTE else attribute
    return Program(op, children, attribute, variable and bindings[variable])


def _expand_template(template: str) -> list[str]:
    """Return every string that the alternations and optional parts of `template` produce."""
    group = re.search(r"\(([^()\[\]]*)\)|\[([^()\[\]]*)\]", template)
    if not group:
        return [template]
    alternatives = group[1].split("|") if group[1] else [group[2], ""]
    prefix = template[: group.start()]
    suffix = template[group.end() :]
    return [
        text
        for alternative in alternatives
        for text in _expand_template(prefix + alternative + suffix)
    ]


def _parse_token(word: str) -> str | Slot:
    slot = re.fullmatch(r"\{(([a-z]+?)s?)(\d?)\}", word)
    return Slot(slot[1], slot[2] + slot[3]) if slot else word


def _build_rule(pattern: Program, *templates: str) -> Rule:
    def parse_template(template: str) -> tuple[Phrase, ...]:
        return tuple(tuple(map(_parse_token, text.split())) for text in _expand_template(template))

    return Rule(pattern, tuple(map(parse_template, templates)))


def _build_node(op: str, *inputs: Program, attribute: str = "") -> Program:
    return Program(op, inputs, attribute)


_ANY_ATTRIBUTE = "?"
_FIRST_SET = Program("variable", value="thing")
_SECOND_SET = Program("variable", value="thing2")
_FIRST_OBJECT = _build_node("unique", _FIRST_SET)
_SECOND_OBJECT = _build_node("unique", _SECOND_SET)
_RELATE = Program("relate", (_FIRST_OBJECT,), value="relation")
# CLEVR's programs take the two relations in the opposite order to the text.
_INTERSECT = _build_node(
    "intersect", Program("relate", (_SECOND_OBJECT,), value="relation2"), _RELATE
)


def _build_describe(source: Program) -> Program:
    return Program("describe", (source,), value="noun")


def _build_same(attribute: str = _ANY_ATTRIBUTE) -> Program:
    return _build_node("same", _FIRST_OBJECT, attribute=attribute)


def _build_query(attribute: str = _ANY_ATTRIBUTE, subject: Program = _FIRST_OBJECT) -> Program:
    return _build_node("query", subject, attribute=attribute)


def _build_equal(attribute: str = _ANY_ATTRIBUTE) -> Program:
    return _build_node(
        "equal",
        _build_query(attribute),
        _build_query(attribute, _SECOND_OBJECT),
        attribute=attribute,
    )


def _build_count_comparison(op: str) -> Program:
    return _build_node(op, _build_node("count", _FIRST_SET), _build_node("count", _SECOND_SET))


_HOW_MANY = "(how many|what number of)"
_BOTH_RELATIONS = "[both] {relation} the {thing} and {relation2} the {thing2}"
_SAME_ATTRIBUTE = "the same {attribute} as the {thing}"
_SAME_MATERIAL = "made of the same material as the {thing}"


def _build_set_rules(noun: str, copula: str, have_verb: str) -> tuple[Rule, ...]:
    other_noun = f"{{other}} {noun}"
    return (
        _build_rule(_build_describe(_build_node("scene")), noun),
        _build_rule(_build_describe(_RELATE), f"{noun} [that {copula}] {{relation}} the {{thing}}"),
        _build_rule(_build_describe(_INTERSECT), f"{noun} that {copula} {_BOTH_RELATIONS}"),
        _build_rule(
            _build_describe(_build_same()),
            f"{other_noun} that {copula} {_SAME_ATTRIBUTE}",
            f"{other_noun} (that {have_verb}|of) {_SAME_ATTRIBUTE}",
        ),
        _build_rule(
            _build_describe(_build_same("material")),
            f"{other_noun} [that {copula}] {_SAME_MATERIAL}",
        ),
    )


_QUERY_RULES = (
    _build_rule(
        _build_query(),
        "what is the {attribute} of the {thing}",
        "what {attribute} is the {thing}",
        "the {thing} (is|has) what {attribute}",
    ),
    _build_rule(
        _build_query(),
        "there is a {thing} ; what {attribute} is it",
        "there is a {thing} ; what is its {attribute}",
    ),
    _build_rule(
        _build_query("size"), "how big is the {thing}", "there is a {thing} ; how big is it"
    ),
    _build_rule(
        _build_query("material"),
        "what [material] is the {thing} made of",
        "there is a {thing} ; what [material] is it made of",
        "the {thing} is made of what material",
    ),
)

_COUNT_RULES = (
    _build_rule(
        _build_node("count", _build_describe(_build_node("scene"))),
        _HOW_MANY + " {nouns} are there",
    ),
    _build_rule(
        _build_node("count", _build_describe(_RELATE)),
        _HOW_MANY + " {nouns} are {relation} the {thing}",
        "there is a {thing} ; " + _HOW_MANY + " {nouns} are {relation} it",
    ),
    _build_rule(
        _build_node("count", _build_describe(_INTERSECT)),
        _HOW_MANY + " {nouns} are " + _BOTH_RELATIONS,
    ),
    _build_rule(
        _build_node("count", _build_describe(_build_same())),
        _HOW_MANY + " {other} {nouns} are " + _SAME_ATTRIBUTE,
        _HOW_MANY + " {other} {nouns} (have|are there of) " + _SAME_ATTRIBUTE,
    ),
    _build_rule(
        _build_node("count", _build_describe(_build_same("material"))),
        _HOW_MANY + " {other} {nouns} are " + _SAME_MATERIAL,
    ),
    _build_rule(
        _build_node("count", _build_describe(_build_node("union", _FIRST_SET, _SECOND_SET))),
        _HOW_MANY + " {nouns} are [either] {things} or {things2}",
    ),
)

_ANYTHING_ELSE = "is there (anything else|any other (thing|object))"
_EXIST_RULES = (
    _build_rule(_build_node("exist", _FIRST_SET), "are there any {things}", "is there a {thing}"),
    _build_rule(
        _build_node("exist", _build_describe(_build_node("scene"))), "are any {nouns} visible"
    ),
    _build_rule(
        _build_node("exist", _build_describe(_RELATE)),
        "there is a {thing} ; are there any {nouns} [that are] {relation} it",
        "there is a {thing} ; is there a {noun} [that is] {relation} it",
    ),
    _build_rule(
        _build_node("exist", _build_same()),
        f"{_ANYTHING_ELSE} that is {_SAME_ATTRIBUTE}",
        f"{_ANYTHING_ELSE} (that has|of) {_SAME_ATTRIBUTE}",
    ),
    _build_rule(
        _build_node("exist", _build_same("material")),
        f"{_ANYTHING_ELSE} [that is] {_SAME_MATERIAL}",
    ),
)

_COMPARISON_RULES = (
    _build_rule(
        _build_equal(),
        "do the {thing} and the {thing2} have the same {attribute}",
        "does the {thing} have the same {attribute} as the {thing2}",
        "is the {thing} the same {attribute} as the {thing2}",
        "is the {attribute} of the {thing} the same as the {thing2}",
        "there is a {thing} ; (is it|does it have) the same {attribute} as the {thing2}",
        "there is a {thing} ; is its {attribute} the same as the {thing2}",
    ),
    _build_rule(
        _build_equal("material"),
        "are the {thing} and the {thing2} made of the same material",
        "is the {thing} made of the same material as the {thing2}",
    ),
    _build_rule(
        _build_count_comparison("equal_integer"),
        "are there (an equal|the same) number of {things} and {things2}",
        "is the number of {things} the same as the number of {things2}",
    ),
    _build_rule(
        _build_count_comparison("less_than"),
        "are there fewer {things} than {things2}",
        "is the number of {things} less than the number of {things2}",
    ),
    _build_rule(
        _build_count_comparison("greater_than"),
        "are there more {things} than {things2}",
        "is the number of {things} greater than the number of {things2}",
    ),
)

RULES: dict[str, tuple[Rule, ...]] = {
    "question": (*_QUERY_RULES, *_COUNT_RULES, *_EXIST_RULES, *_COMPARISON_RULES),
    "thing": _build_set_rules("{noun}", "is", "has"),
    "things": _build_set_rules("{nouns}", "are", "have"),
}


def build_grammar_vocabulary(schema: Schema) -> set[str]:
    """Return every word that a question can contain. An added color must not be a CLEVR word."""
    phrases = (
        phrase
        for rules in RULES.values()
        for rule in rules
        for expansions in rule.templates
        for phrase in expansions
    )
    words = {token for phrase in phrases for token in phrase if isinstance(token, str)}
    words |= {
        word
        for relation_phrases in RELATIONS.values()
        for phrase in relation_phrases
        for word in phrase.split()
    }
    words |= {"another", *schema.attributes, *(noun + "s" for noun in GENERIC_NOUNS)}
    for attribute, values in schema.attributes.items():
        suffixes = ("", "s") if attribute == NOUN_ATTRIBUTE else ("",)
        words |= {
            word + suffix for value in values for word in get_synonyms(value) for suffix in suffixes
        }
    return words
