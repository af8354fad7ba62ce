"""Parse question text into a program, using the same grammar as text generation."""

import re
import reprlib
from collections.abc import Iterator

from redcube.logic import Program, Schema
from redcube.utils.errors import RedcubeError
from redcube.utils.text import remove_image_placeholders
from redcube.worlds.clevr.grammar import RULES, Bindings, Phrase, Slot, build_program
from redcube.worlds.clevr.lexicon import GENERIC_NOUNS, NOUN_ATTRIBUTE, RELATIONS, get_synonyms
from redcube.worlds.clevr.schema import SCHEMA

MAX_WORDS = 80  # well above the longest question of any family

SlotMatch = tuple[object, int]
"""The value parsed for a slot, and the index of the next token."""


def parse(text: str, schema: Schema = SCHEMA) -> Program:
    """Parse a CLEVR question into its program. Case, whitespace and punctuation are ignored.

    Args:
        text: The question. Text that is empty, ambiguous, outside the grammar or longer than
            `MAX_WORDS` words raises `RedcubeError`.
        schema: The attributes, values and relations that `text` may use.
    """
    words = re.sub(r"\banother\b", "a other", remove_image_placeholders(text).lower())
    tokens = re.findall(r"[^\s;,.?!]+", words)
    if not tokens:
        raise RedcubeError("The question is empty.")
    if len(tokens) > MAX_WORDS:
        raise RedcubeError(f"The question has {len(tokens):,} words; the limit is {MAX_WORDS}.")
    parser = _ChartParser(tokens, schema)
    programs = parser.parse_symbol("question", 0).get(len(tokens), [])
    if len(programs) > 1:
        raise RedcubeError(f"The question is ambiguous: '{programs[0]}' or '{programs[1]}'?")
    if not programs:
        raise RedcubeError(f"Cannot read the question: {parser.format_error()}.")
    return programs[0]


class _ChartParser:
    """A top-down parser that tries every rule and memoizes results by (symbol, position)."""

    def __init__(self, tokens: list[str], schema: Schema) -> None:
        self.tokens = tokens
        self.schema = schema
        self.filter_by_word = {
            word: (attribute, value)
            for attribute, values in schema.attributes.items()
            for value in values
            for word in get_synonyms(value)
        }
        self.furthest_position = 0  # the length of the longest prefix that a rule matched
        self.chart: dict[tuple[str, int], dict[int, list[Program]]] = {}

    def parse_symbol(self, symbol: str, start: int) -> dict[int, list[Program]]:
        """Return the programs for `symbol` that begin at token `start`, keyed by end position."""
        if (symbol, start) not in self.chart:
            programs_by_end = self.chart[symbol, start] = {}
            for pattern, templates in RULES[symbol]:
                for phrase in (phrase for expansions in templates for phrase in expansions):
                    for bindings, end in self._match_phrase(phrase, start, {}):
                        programs = programs_by_end.setdefault(end, [])
                        program = build_program(pattern, bindings)
                        # Two programs prove ambiguity; keeping all could take exponential time.
                        if len(programs) < 2 and program not in programs:
                            programs.append(program)
        return self.chart[symbol, start]

    def format_error(self) -> str:
        if self.furthest_position == len(self.tokens):
            return "it ends too early"
        context = " ".join(self.tokens[: self.furthest_position][-4:])
        location = f"after {context!r}" if context else "at the start"
        token = self.tokens[self.furthest_position]
        return f"{reprlib.repr(token)} is not understood {location}"

    def _match_phrase(
        self, phrase: Phrase, position: int, bindings: Bindings
    ) -> Iterator[tuple[Bindings, int]]:
        if not phrase:
            yield bindings, position
            return
        element = phrase[0]
        if isinstance(element, Slot):
            for value, end in self._match_slot(element.symbol, position):
                yield from self._match_phrase(
                    phrase[1:], end, {**bindings, element.variable: value}
                )
        elif element == ";":
            yield from self._match_phrase(phrase[1:], position, bindings)
        elif self._match_token(position, element) or (
            element == "a" and self._match_token(position, "an")
        ):
            yield from self._match_phrase(phrase[1:], position + 1, bindings)

    def _match_slot(self, symbol: str, position: int) -> Iterator[SlotMatch]:
        match symbol:
            case "thing" | "things":
                for end, programs in self.parse_symbol(symbol, position).items():
                    yield from ((program, end) for program in programs)
            case "noun" | "nouns":
                yield from self._match_noun_phrase(position, "s" if symbol == "nouns" else "")
            case "relation":
                for relation in self.schema.relations:
                    for words in map(str.split, RELATIONS[relation]):
                        if all(self._match_token(*pair) for pair in enumerate(words, position)):
                            yield relation, position + len(words)
            case "other":
                yield None, position + self._match_token(position, "other")
            case _:
                for name in self.schema.attributes:
                    if self._match_token(position, name):
                        yield name, position + 1

    def _match_noun_phrase(self, start: int, suffix: str) -> Iterator[SlotMatch]:
        """Match adjectives in any order, at most one per attribute, then a noun plus `suffix`."""
        filters: dict[str, str] = {}
        for position in range(start, len(self.tokens)):
            token = self.tokens[position]
            stem = token.removesuffix(suffix) if token.endswith(suffix) else ""
            attribute, value = self.filter_by_word.get(stem, ("", ""))
            if attribute == NOUN_ATTRIBUTE or stem in GENERIC_NOUNS:
                filters[attribute] = value
                self._update_furthest_position(position + 1)
                names = self.schema.attributes
                ordered = tuple((name, filters[name]) for name in names if name in filters)
                yield ordered, position + 1
                return
            attribute, value = self.filter_by_word.get(token, ("", ""))
            if attribute in ("", NOUN_ATTRIBUTE, *filters):
                return
            filters[attribute] = value
            self._update_furthest_position(position + 1)

    def _match_token(self, position: int, word: str) -> bool:
        is_match = position < len(self.tokens) and self.tokens[position] == word
        if is_match:
            self._update_furthest_position(position + 1)
        return is_match

    def _update_furthest_position(self, position: int) -> None:
        self.furthest_position = max(self.furthest_position, position)
