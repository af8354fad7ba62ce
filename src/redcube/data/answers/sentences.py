"""Split a reply into tokenized sentences and clauses."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from redcube.data.answers import lexicon
from redcube.data.answers.space import OPTION_PREFIX, tokenize

SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])(?<!\be\.g\.)(?:\*\*)?\s+|(?<=[。])")
LINE_BOUNDARY = re.compile(r"[\r\n]+|(?<=[.:] )(?=Step \d)")
LIST_MARKER = re.compile(
    r"[\s#*>]*(?:(?P<step>step \d+\b[*:.)\s]*)|(?P<number>\d{1,3})[.)](?:\s+(?=\S)|$)|[-•]\s+)?",
    re.IGNORECASE,
)
TERMINAL_PUNCTUATION = frozenset(".!?。")
OPTION_LETTER = re.compile(
    # An uppercase letter, unless it is the article or the pronoun at the start of a clause.
    r"(?<![\w'.-])(?:(?<=[a-z] )(?=A)|(?![AI] (?!is\b|because\b|or\b|and\b|[A-Z]\b)\w))"
    r"([A-Z])(?![\w'])"
    # A lowercase letter that is followed by no word.
    r"|(?<![\w'.-])([a-z])(?=[).,*]|\s*$)(?!\.\w)"
)
OPTION_PERIOD = re.compile(r"^([A-Z])\.(?= )")
"""The period in `B. a red cube`, which does not end a sentence."""
MAX_SHORT_QUESTION_WORDS = 2


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    """Lowercase tokens, without the list marker and the final punctuation."""
    bold_indices: frozenset[int]
    is_terminated: bool
    """Whether punctuation or a line break ends it."""
    is_list_item: bool
    """Whether it follows `Step 2:` or a list number."""

    @property
    def is_instruction(self) -> bool:
        """Whether it describes a step to take, such as `Keep the rubber objects`."""
        first_words = self.words[:3]
        if first_words == ["let", "me", "know"] or first_words[1:2] == [":"]:
            return False
        if ("need", "to") in pairwise(self.words):
            return True
        while first_words[:1] in (["i"], ["we"], ["to"], ["first"], ["then"], [","]):
            if first_words[:2] == ["i", "count"]:
                return False
            first_words = first_words[1:]
        return not lexicon.INSTRUCTION_VERBS.isdisjoint(first_words[:1])

    def split_clauses(self) -> Iterator[range]:
        start = 0
        for index, word in enumerate(self.words):
            if word in lexicon.CLAUSE_BOUNDARIES:
                yield range(start, index)
                start = index + 1
        yield range(start, len(self.words))


def split_sentences(text: str, *, has_options: bool) -> list[Sentence]:
    """Split `text`, without questions and confidence ratings. `has_options` marks letters."""
    sentences = []
    lines = LINE_BOUNDARY.split(text.strip())
    list_number = 0
    for line_index, line in enumerate(lines):
        marker = LIST_MARKER.match(line)
        assert marker
        body = line[marker.end() :]
        if marker["number"]:
            # `3. I counted them` is an answer, and so is `1.` alone.
            is_next = int(marker["number"]) in (1, list_number + 1)
            is_marker = is_next and bool(body or list_number)
            list_number = int(marker["number"]) if is_marker else list_number
            body = body if is_marker else line
        is_list_item = bool(marker["step"] or marker["number"]) and body is not line
        prefix = "**" * (line[: len(line) - len(body)].count("**") % 2)
        if has_options:
            body = OPTION_PERIOD.sub(r"\1)", body)
        for part in SENTENCE_BOUNDARY.split(prefix + body):
            if has_options:
                part = OPTION_LETTER.sub(lambda m: f"{OPTION_PREFIX}{m[1] or m[2]}", part)
            sentence = _create_sentence(part, line_index < len(lines) - 1, is_list_item)
            is_question = part.rstrip().endswith("?")
            if is_question and len(sentence.words) > MAX_SHORT_QUESTION_WORDS:
                continue
            if not lexicon.CONFIDENCE_WORDS.isdisjoint(sentence.words[:1]):
                continue
            if sentence.words or (is_list_item and not body):
                sentences.append(sentence)
    return sentences


def is_negation(word: str) -> bool:
    return word in lexicon.NEGATIONS or word.endswith("n't")


def get_content_words(words: Iterable[str]) -> list[str]:
    """Return the lemmas of the words that carry meaning, in order."""
    return [lemma for word in words if (lemma := get_lemma(word))]


@lru_cache(maxsize=1 << 14)
def get_lemma(word: str) -> str:
    """Return one form for plurals and synonyms, or "" for punctuation and function words."""
    if word in lexicon.FUNCTION_WORDS or is_negation(word) or not word[0].isalnum():
        return ""
    return lexicon.ATTRIBUTE_VALUE_BY_WORD.get(word) or word.removesuffix("s") or word


def _create_sentence(text: str, ends_line: bool, is_list_item: bool) -> Sentence:
    words: list[str] = []
    bold_indices = set()
    is_bold = False
    for token in tokenize(text):
        if token == "**":
            is_bold = not is_bold
            continue
        if is_bold:
            bold_indices.add(len(words))
        words.append(token)
    token_count = len(words)
    while words and words[-1] in TERMINAL_PUNCTUATION:
        words.pop()
    is_terminated = ends_line or len(words) < token_count
    return Sentence(words, frozenset(bold_indices), is_terminated, is_list_item)
