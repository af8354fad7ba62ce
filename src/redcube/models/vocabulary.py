"""The words that a model reads and the answers that it can give."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from redcube.utils.errors import RedcubeError
from redcube.utils.text import remove_image_placeholders

PADDING, UNKNOWN = "<pad>", "<unknown>"
MAX_WORDS = 1_000  # CLEVR's longest question has 43
TOKENIZER_VERSION = 2
# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces.
UNSPACED_SCRIPTS = (
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0003ffff"
)


@cache
def _compile_token_pattern(version: int) -> re.Pattern[str]:
    if version == 1:
        return re.compile(r"\w+|;")
    categories = {chr(code): unicodedata.category(chr(code))[0] for code in range(0x80, 0x20000)}
    marks, symbols = (
        "".join(character for character, found in categories.items() if found == category)
        for category in "MS"
    )
    word = rf"[^\W{UNSPACED_SCRIPTS}]"
    operator = r"[<>!=]=|[;<>=+*/%^&|~$]|(?<![^\W\d])-(?![^\W\d])"
    return re.compile(
        rf"{word}+(?:[{marks}]+{word}*)*|{operator}|[{UNSPACED_SCRIPTS}{symbols}][{marks}]*"
    )


@lru_cache(maxsize=1 << 17)
def tokenize(question: str, version: int = TOKENIZER_VERSION) -> tuple[str, ...]:
    """Split `question` into case-folded tokens.

    Version 1 keeps runs of word characters and `;`. Version 2 also keeps operators, symbols and
    combining marks, and splits the scripts that have no spaces into characters.
    """
    text = remove_image_placeholders(question).casefold()
    if version > 1:
        text = unicodedata.normalize("NFC", text)
    words = tuple(_compile_token_pattern(version).findall(text))
    if not words:
        raise RedcubeError(f"The question {question!r} has no words.")
    if len(words) > MAX_WORDS:
        raise RedcubeError(f"A question has {len(words)} words; the limit is {MAX_WORDS}.")
    return words


@dataclass(frozen=True)
class Vocabulary:
    """A word's or an answer's id is its position. Growing never changes an id."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "words": "words",
        "answers": "answers",
        "tokenizer_version": "tokenizer_version",
    }

    words: tuple[str, ...] = (PADDING, UNKNOWN)
    answers: tuple[str, ...] = ()
    tokenizer_version: int = TOKENIZER_VERSION
    """The `version` of `tokenize` that produced `words`."""

    def __post_init__(self) -> None:
        if tuple(self.words[:2]) != (PADDING, UNKNOWN):
            raise RedcubeError(f"A vocabulary's words must start with {PADDING} and {UNKNOWN}.")

    def tokenize(self, question: str) -> tuple[str, ...]:
        return tokenize(question, self.tokenizer_version)

    def extend(self, questions: Iterable[str], answers: Iterable[str]) -> Self:
        words = {word for question in questions for word in self.tokenize(question)}
        return replace(
            self,
            words=(*self.words, *sorted(words.difference(self.words))),
            answers=(*self.answers, *sorted(set(answers).difference(self.answers))),
        )

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @cached_property
    def answer_ids(self) -> dict[str, int]:
        return {answer: index for index, answer in enumerate(self.answers)}

    def find_unknown_words(self, question: str) -> list[str]:
        return [
            word for word in dict.fromkeys(self.tokenize(question)) if word not in self.word_ids
        ]

    def encode(self, questions: Sequence[str]) -> NDArray[np.int64]:
        """Word ids [questions, words], padded on the right."""
        rows = {question: row for row, question in enumerate(dict.fromkeys(questions))}
        sentences = [self.tokenize(question) for question in rows]
        tokens = np.zeros((len(rows), max(map(len, sentences))), np.int64)
        ids, unknown = self.word_ids, self.word_ids[UNKNOWN]
        for row, words in enumerate(sentences):
            tokens[row, : len(words)] = [ids.get(word, unknown) for word in words]
        return tokens[[rows[question] for question in questions]]
