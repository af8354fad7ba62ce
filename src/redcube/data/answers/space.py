"""The valid answers to a question, and the phrases that stand for each of them."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import cached_property, lru_cache
from string import ascii_lowercase

from redcube.data.answers import lexicon
from redcube.data.answers.normalize import normalize_spelling
from redcube.logic import Schema
from redcube.worlds.clevr.schema import SCHEMA

AnswerType = Enum("AnswerType", "BOOLEAN COUNT ATTRIBUTE OPTION OPEN")
Phrase = tuple[str, ...]

BOOLEAN_ANSWERS = frozenset(("yes", "no"))
DEFAULT_OPTION_LETTERS = frozenset("abcde")
OPTION_PREFIX = "option_"
"""Marks an option letter as a token of its own, so that `A` differs from the article."""
TOKEN = re.compile(r"-?\d+(?:[.,]\d+)*\w*|[^\W\d_]\w*(?:'\w+)?|\*\*|[^\s*_`\"“”'$]")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
OPTION_LABEL = re.compile(r"(?<!\S)\(?([A-Z])[.):]\s+")


def tokenize(text: str) -> list[str]:
    """Split lowercased `text` into words, numbers and punctuation, without quotes."""
    return TOKEN.findall(text.lower())


class AnswerSpace:
    """The answers of one type, such as all colors.

    Args:
        answer_type: Selects the rules that apply to a mention of an answer.
        answers: The canonical answers. Every number is valid in a space of counts.
        labels: The labels of every type in the split. None of them is read as a synonym.
        aliases: More texts that stand for an answer, such as those of multiple-choice options.
    """

    def __init__(
        self,
        answer_type: AnswerType,
        answers: Collection[str],
        labels: frozenset[str] = frozenset(),
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.answer_type = answer_type
        self.answers = frozenset(answers)
        self.labels = labels
        self.aliases = aliases or {}

    def __contains__(self, value: str) -> bool:
        is_count = self.answer_type is AnswerType.COUNT
        return value in self.answers or (is_count and bool(NUMBER.fullmatch(value)))

    @cached_property
    def phrases(self) -> dict[Phrase, str]:
        """The value of each phrase. A value outside the space is a competing, invalid answer."""
        if self.answer_type is AnswerType.BOOLEAN:
            return {(word,): value for word, value in lexicon.BOOLEAN_BY_WORD.items()}
        if self.answer_type is AnswerType.COUNT:
            return lexicon.NUMBER_PHRASES
        if self.answer_type is AnswerType.OPTION:
            numbers = {" ".join(phrase): n for phrase, n in lexicon.NUMBER_PHRASES.items()}
            synonyms = (lexicon.ATTRIBUTE_VALUE_BY_WORD | numbers).items()
            values = {word: self.aliases[text] for word, text in synonyms if text in self.aliases}
            values |= self.aliases
        else:
            plurals = {f"{answer}s": answer for answer in self.answers if len(answer) > 2}
            values = plurals | self._get_related_values() | {word: word for word in self.answers}
        return {
            phrase: value
            for text, value in values.items()
            if (phrase := tuple(tokenize(text))) and not lexicon.FUNCTION_WORDS.issuperset(phrase)
        }

    @cached_property
    def phrase_lengths(self) -> dict[str, list[int]]:
        """For each first word, the lengths of its phrases in descending order."""
        lengths: dict[str, set[int]] = {}
        for phrase in self.phrases:
            lengths.setdefault(phrase[0], set()).add(len(phrase))
        return {word: sorted(values, reverse=True) for word, values in lengths.items()}

    def _get_related_values(self) -> dict[str, str]:
        """Return the synonyms of the answers, and the invalid values that compete with them."""
        values = {
            word: word
            for name, words in lexicon.OTHER_ATTRIBUTE_VALUES.items()
            if not self.answers.isdisjoint(SCHEMA.attributes[name])
            for word in (*words, *SCHEMA.attributes[name])
        }
        for word, value in lexicon.ATTRIBUTE_VALUE_BY_WORD.items():
            if value in values:
                values[word] = word if word in self.labels else value
        # The label `dark red` is not a mention of `red`.
        longer = (label for label in self.labels if not self.answers.isdisjoint(label.split()))
        return values | {label: label for label in longer}


class AnswerSpaces:
    """Assigns each question of a split the space that its label belongs to."""

    def __init__(self, labels: Iterable[str | None], schema: Schema | None) -> None:
        present = self.labels = frozenset(filter(None, labels))
        letters = present.intersection(ascii_lowercase)
        groups = [
            (AnswerType.BOOLEAN, BOOLEAN_ANSWERS),
            (AnswerType.COUNT, frozenset(filter(str.isdecimal, present))),
            *(
                (AnswerType.ATTRIBUTE, frozenset(values))
                for values in (schema or SCHEMA).attributes.values()
            ),
            (AnswerType.OPTION, letters and letters | DEFAULT_OPTION_LETTERS),
        ]
        groups.append((AnswerType.OPEN, present.difference(*(answers for _, answers in groups))))
        self.spaces: list[AnswerSpace] = []
        self._space_by_label: dict[str, AnswerSpace] = {}
        for answer_type, answers in groups:
            if own_labels := present.intersection(answers).difference(self._space_by_label):
                self.spaces.append(_create_space(answer_type, answers, present))
                self._space_by_label |= dict.fromkeys(own_labels, self.spaces[-1])

    def get_space(self, label: str, question: str) -> AnswerSpace:
        return _create_option_space(question, frozenset([label])) or self._space_by_label[label]


def infer_space(candidates: frozenset[str], question: str) -> AnswerSpace:
    """Return the space of a question whose valid canonical answers are `candidates`."""
    return _create_option_space(question, candidates) or _infer_space(candidates)


@lru_cache(maxsize=64)
def _infer_space(candidates: frozenset[str]) -> AnswerSpace:
    spaces = AnswerSpaces(candidates, None).spaces
    answer_type = spaces[0].answer_type if len(spaces) == 1 else AnswerType.OPEN
    return _create_space(answer_type, candidates, candidates)


def _create_space(
    answer_type: AnswerType, answers: frozenset[str], labels: frozenset[str]
) -> AnswerSpace:
    letters = answers if answer_type is AnswerType.OPTION else ()
    return AnswerSpace(answer_type, answers, labels, {OPTION_PREFIX + x: x for x in letters})


@lru_cache(maxsize=256)
def _create_option_space(question: str, labels: frozenset[str]) -> AnswerSpace | None:
    """Return the options `A. text` of `question`, if `labels` are their letters or their texts."""
    _, *parts = OPTION_LABEL.split(question)
    letters = [letter.lower() for letter in parts[::2]]
    if len(letters) < 2 or letters != list(ascii_lowercase[: len(letters)]):
        return None
    texts = [normalize_spelling(text.partition("\n")[0].rstrip(",; ")) for text in parts[1::2]]
    for answers in (letters, texts):
        if all(label in answers for label in labels):
            aliases = dict(zip(texts, answers, strict=True))
            aliases |= zip((OPTION_PREFIX + letter for letter in letters), answers, strict=True)
            return AnswerSpace(AnswerType.OPTION, answers, aliases=aliases)
    return None
