"""Extract the answers that one sentence of a reply asserts."""

from itertools import pairwise

from redcube.data.answers import lexicon
from redcube.data.answers.implied import find_implied_answer
from redcube.data.answers.mentions import Mention, QuestionContext, Role, find_mentions
from redcube.data.answers.sentences import Sentence, get_content_words
from redcube.data.answers.space import OPTION_PREFIX, AnswerType

NO_ANSWER = ""
"""A rule applied and found no single answer. None means that the next rule should be tried."""
MIN_RESTATED_FRACTION = 0.6


class Statement:
    """A sentence with the answers that it mentions."""

    def __init__(self, sentence: Sentence, question: QuestionContext) -> None:
        self.sentence = sentence
        self.words = sentence.words
        self.question = question
        self.mentions = find_mentions(sentence, question)
        self.is_implied = False
        if not self.mentions and (implied := find_implied_answer(sentence, question)):
            self.mentions = [implied]
            self.is_implied = True

    def get_values(self, start: int = 0) -> set[str]:
        """Return the values asserted from word `start` on. An alternative adds NO_ANSWER."""
        mentions = [
            mention
            for mention in self.mentions
            if mention.start >= start and mention.role not in (Role.NEGATED, Role.INCIDENTAL)
        ]
        if any(mention.role is Role.ALTERNATIVE for mention in mentions):
            return {NO_ANSWER}
        if self.question.space.answer_type is AnswerType.OPEN:
            mentions = [m for m in mentions if not self._is_in_question(m)] or mentions
        bold = [mention for mention in mentions if mention.start in self.sentence.bold_indices]
        return {mention.value for mention in bold or mentions}

    def get_incidental_values(self) -> list[str]:
        """Return the incidental mentions that may be the answer if nothing else is."""
        if self.question.space.answer_type is AnswerType.ATTRIBUTE:
            return []
        incidental = (mention for mention in self.mentions if mention.role is Role.INCIDENTAL)
        return [mention.value for mention in incidental if not self._is_in_question(mention)]

    def get_short_answer(self, start: int = 0) -> str | None:
        """Return the answer at `start`, if punctuation or a reason follows it."""
        mentions = [mention for mention in self.mentions if mention.start >= start]
        if self.is_implied or not mentions:
            return None
        first = mentions[0]
        if not lexicon.SHORT_ANSWER_PREFIXES.issuperset(self.words[start : first.start]):
            return None
        is_delimited = (
            self.question.space.answer_type is AnswerType.BOOLEAN
            or self.words[first.start].startswith(OPTION_PREFIX)
            or lexicon.SHORT_ANSWER_TERMINATORS.issuperset(self.words[first.stop : first.stop + 1])
        )
        if not is_delimited or first.role in (Role.NEGATED, Role.INCIDENTAL):
            return None
        is_list = first.role is Role.ALTERNATIVE or any(
            mention.value != first.value and self._is_list_item(previous, mention)
            for previous, mention in pairwise(mentions)
        )
        return NO_ANSWER if is_list else first.value

    def get_conclusion(self) -> set[str]:
        """Return the values that follow `so` or `therefore`, or are a total, bold or alone."""
        for index in reversed(range(len(self.words))):
            if self.words[index : index + 2] == ["so", "far"]:
                return set()
            if self.words[index] in lexicon.CONCLUSION_WORDS and not (self.is_implied and index):
                return self.get_values(index + 1)
            if self.words[index] in lexicon.TOTAL_WORDS:
                clause = next(c for c in self.sentence.split_clauses() if index in c)
                return self.get_values(clause.start) or self.get_values()
        has_bold = any(mention.start in self.sentence.bold_indices for mention in self.mentions)
        return self.get_values() if has_bold or self.is_answer_only else set()

    @property
    def is_answer_only(self) -> bool:
        if self.is_implied or not self.mentions:
            return False
        # An option's letter may be followed by its text.
        mentions = self.mentions[: 2 if self.starts_with_option else 1]
        covered = {index for mention in mentions for index in range(mention.start, mention.stop)}
        return all(
            index in covered or word in lexicon.SHORT_ANSWER_PREFIXES or not word.isalnum()
            for index, word in enumerate(self.words)
        )

    @property
    def starts_with_option(self) -> bool:
        return (
            any(word.startswith(OPTION_PREFIX) for word in self.words[:2]) and ")" in self.words[:3]
        )

    @property
    def restates_question(self) -> bool:
        lemmas = self.question.lemmas
        shared_count = len(lemmas.intersection(get_content_words(self.words)))
        return self.is_implied or shared_count >= MIN_RESTATED_FRACTION * len(lemmas) > 0

    def _is_in_question(self, mention: Mention) -> bool:
        words = get_content_words(self.words[mention.start : mention.stop])
        return self.question.lemmas.issuperset(words)

    def _is_list_item(self, previous: Mention, mention: Mention) -> bool:
        """Whether only separators precede `mention`, and no noun follows it."""
        if mention.role in (Role.NEGATED, Role.INCIDENTAL):
            return False
        between = get_content_words(self.words[previous.stop : mention.start])
        following = get_content_words(self.words[mention.stop : mention.stop + 1])
        is_count = self.question.space.answer_type is AnswerType.COUNT
        return not between and not (is_count and following)


def create_statements(sentences: list[Sentence], question: QuestionContext) -> list[Statement]:
    """In `Of the 7 objects, 2 are cubes`, the specific count displaces the generic one."""
    statements = [Statement(sentence, question) for sentence in sentences]
    mentions = (mention for statement in statements for mention in statement.mentions)
    if question.space.answer_type is AnswerType.COUNT and any(
        mention.role is Role.ASSERTED and not mention.is_generic for mention in mentions
    ):
        for statement in statements:
            if not (statement is statements[-1] and lexicon.CONCLUSION_WORDS & {*statement.words}):
                statement.mentions = [item for item in statement.mentions if not item.is_generic]
    return statements
