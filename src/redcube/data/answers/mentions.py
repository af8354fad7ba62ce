"""Find where a sentence mentions an answer, and decide whether it asserts that answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple

from redcube.data.answers import lexicon
from redcube.data.answers.normalize import normalize_spelling
from redcube.data.answers.sentences import Sentence, get_content_words, get_lemma, is_negation
from redcube.data.answers.space import AnswerSpace, AnswerType, tokenize

MAX_NOUN_PHRASE_WORDS = 5


class Role(Enum):
    ASSERTED = "It is red."
    HEDGED = "It might be red."
    ALTERNATIVE = "It is red or pink."
    NEGATED = "It is not red."
    INCIDENTAL = "It is left of the red cube. There are 2 red cubes, when asked about all cubes."


class Mention(NamedTuple):
    value: str
    start: int
    stop: int
    role: Role
    is_generic: bool = False
    """Whether it counts `objects`, where the question names a more specific noun."""


@dataclass
class QuestionContext:
    """A question's text and its valid answers."""

    text: str
    space: AnswerSpace

    @cached_property
    def words(self) -> list[str]:
        return tokenize(self.text)

    @cached_property
    def content_words(self) -> list[str]:
        """Those of the question proper, without any instruction that follows it."""
        return get_content_words(tokenize(self.text.partition("?")[0]))

    @cached_property
    def lemmas(self) -> frozenset[str]:
        return frozenset(self.content_words)

    @cached_property
    def bigrams(self) -> frozenset[tuple[str, str]]:
        return frozenset(pairwise(map(get_lemma, self.words)))


def find_mentions(sentence: Sentence, question: QuestionContext) -> list[Mention]:
    """Return the mentions of answers in `sentence`, in order."""
    words = sentence.words
    matches = list(_match_phrases(words, question.space))
    if not matches:
        return []
    negated, hedged = _find_scopes(words)
    mentions = []
    for index, (value, start, stop) in enumerate(matches):
        role = _classify(words, start, stop, question)
        if role is None:
            continue
        before = [w for w in words[max(0, start - 3) : start] if w not in lexicon.ARTICLES]
        following = words[stop : stop + 3]
        if negated[start] or _is_rejected(following):
            role = Role.NEGATED
        elif role is Role.INCIDENTAL:
            pass
        elif not lexicon.ALTERNATIVE_WORDS.isdisjoint(before[-1:] + following[:1]):
            # `silver or gray` offers one answer in two spellings.
            neighbors = [match[0] for match in matches[max(0, index - 1) : index + 2]]
            role = role if neighbors.count(value) > 1 else Role.ALTERNATIVE
        elif hedged[start]:
            role = Role.HEDGED
        noun = get_lemma(following[0]) if following else ""
        is_generic = noun == "object" and noun not in question.lemmas
        mentions.append(Mention(value, start, stop, role, is_generic))
    return mentions


def _match_phrases(words: Sequence[str], space: AnswerSpace) -> Iterator[tuple[str, int, int]]:
    """The longest phrase wins, so that `fire truck` does not also mention `truck`."""
    is_count = space.answer_type is AnswerType.COUNT
    stop = 0
    for start, word in enumerate(words):
        if start < stop:
            continue
        for length in space.phrase_lengths.get(word, ()):
            if value := space.phrases.get(tuple(words[start : start + length])):
                stop = min(start + length, len(words))
                yield value, start, stop
                break
        else:
            if is_count and word[-1].isdecimal() and not word[0].isalpha():
                yield normalize_spelling(word), start, start + 1


def _find_scopes(words: Sequence[str]) -> tuple[list[bool], list[bool]]:
    """For each word, whether a negation and whether a hedge precede it in its clause."""
    negated = []
    hedged = []
    is_negated = is_hedged = False
    is_conditional = not lexicon.CONDITION_WORDS.isdisjoint(words[:1])
    for previous, word, next_word in zip(["", *words], words, [*words[1:], ""], strict=False):
        negated.append(is_negated or is_conditional)
        hedged.append(is_hedged)
        if word in lexicon.CLAUSE_BOUNDARIES:
            is_negated = (previous, word) == ("anything", "but")
            is_hedged = False
        elif word == "no":
            is_negated = is_negated or _is_determiner_no(next_word)
        elif is_negation(word) or word in lexicon.UNCERTAINTY_WORDS:
            is_negated = True
        elif word in lexicon.EXCLUSION_WORDS:
            is_negated = is_negated or next_word not in ("likely", "probably", *lexicon.ARTICLES)
        elif word in lexicon.HEDGE_WORDS:
            is_hedged = True
    return negated, hedged


def _is_determiner_no(next_word: str) -> bool:
    return next_word.isalpha() and next_word not in lexicon.AFTER_INTERJECTION_NO


def _is_rejected(following: Sequence[str]) -> bool:
    """Whether `following` is like `is not the answer` or `would be wrong`."""
    if not following or following[0] not in ("is", "isn't", "would"):
        return False
    return any(is_negation(word) or word in lexicon.REJECTION_WORDS for word in following)


def _classify(words: list[str], start: int, stop: int, question: QuestionContext) -> Role | None:
    """Return ASSERTED or INCIDENTAL, or None if the words do not stand for an answer here."""
    answer_type = question.space.answer_type
    next_word = words[stop] if stop < len(words) else ""
    if answer_type is AnswerType.BOOLEAN:
        return Role.ASSERTED if _is_interjection(words, start) else None
    if answer_type is AnswerType.COUNT:
        return _classify_number(words, start, stop, question)
    if answer_type is AnswerType.OPTION:
        return Role.ASSERTED
    next_lemma = next_word and get_lemma(next_word)
    if answer_type is AnswerType.OPEN and _is_noun(next_word):
        return None  # `tennis ball` is not `tennis`
    is_incidental = (
        next_word in lexicon.BACKGROUND_WORDS
        or (next_lemma and (get_lemma(words[stop - 1]), next_lemma) in question.bigrams)
        or _is_reference(words, start, question)
        or _describes_other_object(words, start, question)
    )
    return Role.INCIDENTAL if is_incidental else Role.ASSERTED


def _is_interjection(words: list[str], index: int) -> bool:
    """Whether a word such as `no` or `true` is a verdict, as opposed to a modifier."""
    word = words[index]
    previous = words[index - 1] if index else ""
    next_word = words[index + 1] if index + 1 < len(words) else ""
    if words[index + 1 : index + 5] == [",", "i", "can", "help"]:
        return False
    if word == "no":
        return not _is_determiner_no(next_word)
    if word not in ("true", "false", "correct", "incorrect"):
        return True
    is_modifier = next_word.isalpha() and next_word not in ("or", "and", "because", "since")
    return not is_modifier and previous not in ("be", "not", "isn't", "partially", "partly")


def _is_noun(word: str) -> bool:
    """A guess, for the word after a mention: any content word but a participle or an adverb."""
    is_connective = word in lexicon.PREPOSITIONS | lexicon.CLAUSE_BOUNDARIES | {"or", "next"}
    is_content_word = word.isalpha() and bool(get_lemma(word)) and not is_connective
    return is_content_word and not word.endswith(("ing", "ed", "ly", "side", "s"))


def _is_reference(words: list[str], start: int, question: QuestionContext) -> bool:
    """Whether the mention is in a noun phrase that identifies an object, like `the red cube`."""
    index = start - 1
    while index >= max(0, start - MAX_NOUN_PHRASE_WORDS) and _is_descriptor(words[index]):
        index -= 1
    if index < 0 or words[index] not in lexicon.ARTICLES | lexicon.DEFINITE_DETERMINERS:
        return False
    before_head_word, head_word = ["", "", *words[max(0, index - 2) : index]][-2:]
    if head_word in lexicon.PREPOSITIONS:
        return head_word != "of" or before_head_word not in lexicon.BEFORE_DESCRIPTIVE_OF
    is_whole_sentence = len(words) <= MAX_NOUN_PHRASE_WORDS and lexicon.COPULAS.isdisjoint(words)
    if head_word in lexicon.COPULAS or head_word == ":" or is_whole_sentence:
        return False
    # In `The blue cylinder is ...`, a word that the question lacks may be the answer.
    subject = set(_get_noun_phrase(words, 1)) if index == 0 else set()
    adds_answer = subject - question.lemmas == {get_lemma(words[start])} and len(subject) > 1
    return words[index] in lexicon.DEFINITE_DETERMINERS and not adds_answer


def _describes_other_object(words: list[str], start: int, question: QuestionContext) -> bool:
    """Whether the mention ends `The sphere is red`, about an object that was not asked about."""
    if start < 2 or words[start - 1] not in lexicon.COPULAS:
        return False
    subject = get_lemma(words[start - 2])
    if subject in lexicon.BACKGROUND_WORDS:
        return True
    is_simple_subject = start < 4 or words[start - 4] in ("and", *lexicon.CLAUSE_BOUNDARIES)
    if subject not in lexicon.SHAPES or not is_simple_subject or not question.text:
        return False
    if subject not in question.lemmas:
        return "object" not in question.lemmas
    is_in_question = (get_lemma(words[start]), subject) in question.bigrams
    return is_in_question and question.content_words.count(subject) == 1


def _get_noun_phrase(words: list[str], start: int) -> list[str]:
    """Return the lemmas from `start` up to the next function word or punctuation."""
    return list(takewhile(bool, map(get_lemma, words[start : start + MAX_NOUN_PHRASE_WORDS])))


def _is_descriptor(word: str) -> bool:
    return word in lexicon.ATTRIBUTE_VALUE_BY_WORD


def _classify_number(
    words: list[str], start: int, stop: int, question: QuestionContext
) -> Role | None:
    previous = words[start - 1] if start else ""
    following = words[stop : stop + MAX_NOUN_PHRASE_WORDS]
    next_word = following[0] if following else ""
    is_pronoun = words[start:stop] == ["one"] and (
        previous in lexicon.BEFORE_PRONOUN_ONE or _is_descriptor(previous)
    )
    if is_pronoun or previous in lexicon.BEFORE_ORDINAL or next_word in lexicon.UNITS:
        return None
    if words[start] == "no" and not _is_determiner_no(next_word):
        return None
    if words[start] != "none" and next_word in ("of", *lexicon.COPULAS):
        return Role.ASSERTED if _is_partitive_answer(words, stop, question) else None
    if not next_word.isalpha() or not get_lemma(next_word) or next_word in ("or", "because"):
        return Role.ASSERTED
    noun_phrase = _get_noun_phrase(words, stop)
    end = stop + len(noun_phrase)
    if words[end : end + 1] in (["is"], ["are"]):
        noun_phrase += _get_noun_phrase(words, end + 1)
    descriptors = set(filter(_is_descriptor, noun_phrase))
    if question.text and (added := descriptors - question.lemmas - {"object"}):
        is_other_shape = added & lexicon.SHAPES and "object" not in question.lemmas
        return None if words[start] == "no" or is_other_shape else Role.INCIDENTAL
    is_about_question = descriptors or not question.lemmas.isdisjoint(noun_phrase)
    is_count = words[start] != "no" and (not start or previous in lexicon.BEFORE_COUNT)
    return Role.ASSERTED if is_about_question or is_count else None


def _is_partitive_answer(words: list[str], stop: int, question: QuestionContext) -> bool:
    """Whether `2 of them are cubes` or `2 is the answer` counts what the question asks about."""
    following = words[stop : stop + MAX_NOUN_PHRASE_WORDS]
    copulas = [index for index, word in enumerate(following) if word in lexicon.COPULAS]
    if not copulas or "answer" in following:
        return "answer" in following
    start = stop + copulas[0] + 1
    predicate = _get_noun_phrase(words, start + (words[start : start + 1] == ["a"]))
    return bool(predicate) and question.lemmas.issuperset(predicate)
