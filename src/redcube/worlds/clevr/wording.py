"""Generate the English text of a program by sampling from the grammar and the lexicon."""

import random
from collections.abc import Sequence
from functools import cache

from redcube.logic import Program
from redcube.utils.errors import RedcubeError, get_registered
from redcube.worlds.clevr.grammar import (
    RULES,
    Bindings,
    Filters,
    Phrase,
    Rule,
    Slot,
    match_pattern,
    split_filters,
)
from redcube.worlds.clevr.lexicon import GENERIC_NOUNS, NOUN_ATTRIBUTE, RELATIONS, get_synonyms


def word(program: Program, rng: random.Random, *, plain: bool = False) -> str:
    """Return the question text for `program`.

    Args:
        program: A program that the grammar covers. Any other raises `RedcubeError`.
        rng: The source of the choices of template and synonym.
        plain: Use only the first matching rule of each symbol, and no synonyms.
    """
    text = " ".join(_TextGenerator(rng, plain).expand_symbol("question", program))
    return text.replace(" ;", ";").replace(" a other ", " another ").capitalize() + "?"


@cache
def _get_rules(symbol: str, op: str) -> list[Rule]:
    return [rule for rule in RULES[symbol] if rule.pattern.op in (op, "describe")]


class _TextGenerator:
    def __init__(self, rng: random.Random, plain: bool) -> None:
        self.rng = rng
        self.plain = plain

    def expand_symbol(self, symbol: str, program: Program) -> list[str]:
        expansions, bindings = self.rng.choice(self._find_templates(symbol, program))
        words: list[str] = []
        for token in self.rng.choice(expansions):
            if isinstance(token, str):
                words.append(token)
            else:
                words += self._expand_slot(token, bindings)
        return words

    def _find_templates(
        self, symbol: str, program: Program
    ) -> list[tuple[tuple[Phrase, ...], Bindings]]:
        matches = []
        for pattern, templates in _get_rules(symbol, program.op):
            bindings: Bindings = {}
            if match_pattern(pattern, program, bindings):
                matches += [(expansions, bindings) for expansions in templates]
                if self.plain:
                    break
        if not matches:
            raise RedcubeError(f"No rule of the CLEVR grammar matches the program '{program}'.")
        return matches

    def _expand_slot(self, slot: Slot, bindings: Bindings) -> Sequence[str]:
        match slot.symbol:
            case "thing" | "things":
                return self.expand_symbol(slot.symbol, bindings[slot.variable])
            case "noun" | "nouns":
                return self._generate_noun_phrase(bindings[slot.variable], slot.symbol == "nouns")
            case "relation":
                return [
                    self._sample_synonym(
                        get_registered("relation", bindings[slot.variable], RELATIONS)
                    )
                ]
            case "other":
                return ["other"] if self._should_insert_other(bindings) else []
            case _:
                return [bindings[slot.variable]]

    def _generate_noun_phrase(self, filters: Filters, plural: bool) -> list[str]:
        values = dict(filters)
        if len(values) < len(filters):
            raise RedcubeError(f"The program filters twice by the same attribute: {filters}.")
        shape = values.pop(NOUN_ATTRIBUTE, None)
        adjectives = [self._sample_synonym(get_synonyms(value)) for value in values.values()]
        noun = self._sample_synonym(get_synonyms(shape) if shape else GENERIC_NOUNS)
        return [*adjectives, noun + "s" if plural else noun]

    def _should_insert_other(self, bindings: Bindings) -> bool:
        """Decide whether to insert "other", which is valid only if the anchor could match too."""
        anchor_filters = dict(split_filters(bindings["thing"])[1])
        if any(
            anchor_filters.get(attribute, value) != value for attribute, value in bindings["noun"]
        ):
            return False
        return not bindings["noun"] or self.rng.random() < 0.5

    def _sample_synonym(self, words: Sequence[str]) -> str:
        return words[0] if self.plain else self.rng.choice(words)
