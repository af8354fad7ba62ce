"""Extract the one answer that a free-text reply commits to."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from redcube.data.answers import lexicon, markup
from redcube.data.answers.mentions import QuestionContext, Role
from redcube.data.answers.normalize import canonicalize_answer, normalize_spelling
from redcube.data.answers.sentences import split_sentences
from redcube.data.answers.space import AnswerSpace, AnswerType, infer_space
from redcube.data.answers.statements import NO_ANSWER, Statement, create_statements

ANSWER_STATEMENT = re.compile(
    r"\b(?:answer|(?:correct|best|right) (?:option|choice))(?: to (?:the|this|your) question)?"
    r"(?: (?:is|(?:would|should|must|will) be)\b(?: :)?| [:=-]|$)"
)
LIST_SEPARATOR = re.compile(r"[,;/|\n]| and ")
MAX_SHORT_ANSWER_WORDS = 3


def extract_answer(reply: str, candidates: Collection[str], question: str = "") -> str | None:
    """Return the canonical answer that `reply` commits to, or None if there is not exactly one.

    An echoed prompt and reasoning tags are removed. Then the first rule that applies decides:

    1. Closed `<answer>` tags, a JSON `answer` key, or `\\boxed{}`. Repeats must agree.
    2. The last explicit statement, such as `The answer is 3` or `Answer: 3`.
    3. A short answer at the start, such as `No, because ...`.
    4. The concluding sentence, such as `So there are 3 in total`.

    Negated answers, lists of answers and truncated reasoning give None.

    Args:
        reply: The model's text.
        candidates: The valid answers of the question's type, such as all colors. If they are
            integers, any number can be returned.
        question: The question's text. It identifies an echo, option texts, and the objects that
            the reply mentions in passing.
    """
    space = infer_space(frozenset(map(canonicalize_answer, candidates)), question)
    return extract_from_space(reply, space, question)


def extract_from_space(reply: str, space: AnswerSpace, question: str) -> str | None:
    """Do what `extract_answer` does, with a space that is built once for many replies."""
    reply = unicodedata.normalize("NFC", reply).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    answer = _match_label(reply, space)
    if answer is None:
        context = QuestionContext(question, space)
        reply = unicodedata.normalize("NFKC", reply)
        reply = markup.remove_reasoning(markup.remove_prompt(reply, question))
        parts = markup.find_structured_answers(reply) or {reply}
        answers = {_extract_from_prose(markup.remove_formatting(part), context) for part in parts}
        answer = answers.pop() if len(answers) == 1 else NO_ANSWER
    return answer if answer in space else None


def _match_label(text: str, space: AnswerSpace) -> str | None:
    """Return the label that all of `text` spells, if any."""
    spelling = normalize_spelling(text)
    if spelling in space or spelling in space.labels:
        return spelling
    return space.aliases.get(spelling)


def _extract_from_prose(text: str, question: QuestionContext) -> str:
    space = question.space
    if (label := _match_label(text, space)) is not None:
        return label
    if _is_label_list(text, space):
        return NO_ANSWER
    sentences = split_sentences(text, has_options=space.answer_type is AnswerType.OPTION)
    statements = create_statements(sentences, question)
    corrections = [i for i, s in enumerate(sentences) if lexicon.CORRECTION_WORDS & {*s.words[:2]}]
    if corrections and corrections[-1]:
        corrected = _apply_rules(statements[corrections[-1] :])
        if corrected or _is_truncated(statements):
            return corrected
    return _apply_rules(statements)


def _is_label_list(text: str, space: AnswerSpace) -> bool:
    """Whether `text` is only a list of answers, of any types."""
    items = set(map(normalize_spelling, LIST_SEPARATOR.split(text))) - {""}
    max_item_count = 2 if space.answer_type is AnswerType.BOOLEAN else 1  # as in `No, blue`
    return len(items) > max_item_count and all(
        item in space.labels
        or item in lexicon.ATTRIBUTE_VALUE_BY_WORD
        or item in lexicon.BOOLEAN_BY_WORD
        or item.isdecimal()
        for item in items
    )


def _apply_rules(statements: Sequence[Statement]) -> str:
    for rule in (_find_explicit_answer, _find_leading_answer, _find_concluding_answer):
        if statements and (result := rule(statements)):
            answer, index = result
            return NO_ANSWER if _has_competing_answer(statements, index, answer) else answer
    return NO_ANSWER


def _find_explicit_answer(statements: Sequence[Statement]) -> tuple[str, int] | None:
    for index in reversed(range(len(statements))):
        statement = statements[index]
        text = " ".join(statement.words)
        if not (matches := list(ANSWER_STATEMENT.finditer(text))):
            continue
        start = len(text[: matches[-1].end()].split())
        if start == len(statement.words):
            if text.endswith("answer") and start > MAX_SHORT_ANSWER_WORDS:
                continue
            if index + 1 == len(statements):
                return NO_ANSWER, index
            # After a heading, the answer is on the next line.
            index += 1
            statement = statements[index]
            start = 0
        if (answer := statement.get_short_answer(start)) is not None:
            return answer, index
        if not statement.sentence.is_instruction and (values := statement.get_values(start)):
            return _get_only_value(statement.get_conclusion() & values or values), index
        is_negated = any(m.role is Role.NEGATED for m in statement.mentions if m.start >= start)
        if is_negated or len(statement.words) - start <= MAX_SHORT_ANSWER_WORDS:
            return NO_ANSWER, index
    return None


def _find_leading_answer(statements: Sequence[Statement]) -> tuple[str, int] | None:
    first = statements[0]
    if first.sentence.is_list_item and len(statements) > 1:
        return None
    answer = first.get_short_answer()
    return None if answer is None else (answer, 0)


def _find_concluding_answer(statements: Sequence[Statement]) -> tuple[str, int] | None:
    """Prefer a marked conclusion, then a restated question, then what all sentences agree on."""
    instruction_indices = [i for i, s in enumerate(statements) if s.sentence.is_instruction]
    start = instruction_indices[-1] if instruction_indices else 0
    usable = {
        index: statement
        for index, statement in enumerate(statements)
        if index >= start and not _reports_failure(statement)
    }
    if _is_truncated(statements):
        if instruction_indices:
            return None
    else:
        for index, statement in reversed(usable.items()):
            if values := statement.get_conclusion():
                return _get_only_value(values), index
        usable = {i: s for i, s in usable.items() if not s.sentence.is_instruction}
        restated = {i: s.get_values() for i, s in usable.items() if s.restates_question}
        if values := set().union(*restated.values()):
            return _get_only_value(values), min(i for i in restated if restated[i])
        if result := _find_unanimous_answer(usable):
            return result
    first = statements[0]
    is_direct_answer = (
        first.sentence.is_terminated
        and first.restates_question
        and not (first.sentence.is_list_item or first.sentence.is_instruction)
        and not (_reports_failure(first) or first.words[0] == "first")
    )
    return (_get_only_value(first.get_values()), 0) if is_direct_answer else None


def _find_unanimous_answer(statements: dict[int, Statement]) -> tuple[str, int] | None:
    prose = [s for s in statements.values() if not s.sentence.is_list_item or len(statements) == 1]
    values = {value for statement in prose for value in statement.get_values()}
    incidental = [value for statement in prose for value in statement.get_incidental_values()]
    adds_objects = any({"also", "another"}.intersection(statement.words) for statement in prose)
    if not values and len(incidental) == 1 and not adds_objects:
        values = set(incidental)
    if len(statements) > 1:
        values = values and values.union(incidental)
    return (values.pop(), min(statements)) if len(values) == 1 else None


def _reports_failure(statement: Statement) -> bool:
    return not lexicon.FAILURE_WORDS.isdisjoint(statement.words[:4])


def _is_truncated(statements: Sequence[Statement]) -> bool:
    last = statements[-1]
    if not last.words or last.words[-1] == ":":
        return True
    if last.sentence.is_terminated:
        return False
    if last.words[-1] in lexicon.INCOMPLETE_SENTENCE_ENDINGS:
        return True
    is_conclusion = last.get_conclusion() or (last.restates_question and last.get_values())
    return (len(statements) > 1 or last.sentence.is_list_item) and not is_conclusion


def _has_competing_answer(statements: Sequence[Statement], index: int, answer: str) -> bool:
    """Whether a later hedge or an adjacent list item offers another answer than `answer`."""
    for statement in statements[index:]:
        for mention in statement.mentions:
            if mention.value != answer and mention.role in (Role.HEDGED, Role.ALTERNATIVE):
                return True
    if index and statements[index].is_answer_only:
        previous = statements[index - 1].get_conclusion()
        if len(previous) == 1 and answer not in previous:
            return True
    following = statements[index + 1 : index + 2]
    return any(
        (item.is_answer_only or item.starts_with_option) and item.get_values() - {answer}
        for item in following
    )


def _get_only_value(values: set[str]) -> str:
    return next(iter(values)) if len(values) == 1 else NO_ANSWER
