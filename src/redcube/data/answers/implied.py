"""Answers that a sentence implies without naming them, as in `There is no red cube`."""

from redcube.data.answers import lexicon
from redcube.data.answers.mentions import Mention, QuestionContext, Role
from redcube.data.answers.sentences import Sentence, get_content_words, is_negation
from redcube.data.answers.space import AnswerType

UNCERTAIN_WORDS = lexicon.UNCERTAINTY_WORDS | lexicon.HEDGE_WORDS | {"sure", "certain", "or"}
IDIOMATIC_DENIALS = ("i don't think so", "i do not think so", "not really", "not at all")
STATEMENT_WORDS = frozenset(("statement", "caption", "description", "that", "that's", "this"))
AGREEMENT_WORDS = frozenset(("true", "correct", "accurate", "accurately", "match", "matches"))


def find_implied_answer(sentence: Sentence, question: QuestionContext) -> Mention | None:
    """Return the yes, no or 0 that the first conclusive clause of `sentence` implies."""
    answer_type = question.space.answer_type
    if answer_type not in (AnswerType.BOOLEAN, AnswerType.COUNT):
        return None
    if not UNCERTAIN_WORDS.difference(question.words).isdisjoint(sentence.words):
        return None
    if answer_type is AnswerType.BOOLEAN and " ".join(sentence.words) in IDIOMATIC_DENIALS:
        return Mention("no", 0, len(sentence.words), Role.ASSERTED)
    for clause in sentence.split_clauses():
        words = sentence.words[clause.start : clause.stop]
        if answer_type is AnswerType.COUNT:
            value = "0" if "any" in words and _denies_existence(words, question) else None
        elif (agrees := _get_agreement(words, sentence, question)) is not None:
            negation_count = sum(is_negation(word) or word in ("zero", "0") for word in words)
            value = "yes" if agrees == (negation_count % 2 == 0) else "no"
        else:
            asks_existence = "there" in question.words and "than" not in question.words
            is_denial = (asks_existence or not question.text) and _denies_existence(words, question)
            value = "no" if is_denial else None
        if value:
            return Mention(value, clause.start, clause.stop, Role.ASSERTED)
    return None


def _get_agreement(words: list[str], sentence: Sentence, question: QuestionContext) -> bool | None:
    """Return whether the clause `words`, without its negations, affirms or denies the question."""
    is_about_statement = not STATEMENT_WORDS.isdisjoint(words[:2]) and "be" not in words
    if is_about_statement and not AGREEMENT_WORDS.isdisjoint(words) and sentence.is_terminated:
        return True
    if any(map(is_negation, question.words)):
        return None
    content = get_content_words(words)
    if _includes(content, question.content_words):
        return True
    opposites = [lexicon.OPPOSITE_COMPARATIVES.get(word, word) for word in question.content_words]
    if _includes(content, opposites):
        return False
    compares_same = (
        "same" in question.words
        and words[:1] in (["they"], ["their"], ["both"])
        and lexicon.ATTRIBUTE_NAMES.intersection(words) <= set(question.words)
    )
    if compares_same and {"same", "different", "differ"}.intersection(words):
        return "same" in words
    is_elliptical = (
        sentence.is_terminated
        and words == sentence.words
        and words[:1] in (["it"], ["there"], ["they"])
        and all(is_negation(w) or w in ("is", "are", "does", "do", "any") for w in words[1:])
    )
    return True if is_elliptical else None


def _includes(words: list[str], sequence: list[str]) -> bool:
    return bool(sequence) and f" {' '.join(sequence)} " in f" {' '.join(words)} "


def _denies_existence(words: list[str], question: QuestionContext) -> bool:
    """Whether the clause is like `There are no cubes`, about objects that the question names."""
    content = set(get_content_words(words)) - {"such", "object"}
    known = question.lemmas if question.text else set(lexicon.ATTRIBUTE_VALUE_BY_WORD.values())
    is_existential = not {"there", "there's", "see"}.isdisjoint(words)
    return is_existential and content <= known and sum(map(is_negation, words)) == 1
