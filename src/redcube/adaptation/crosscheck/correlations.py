"""Find spurious correlations between attributes, and the questions that are reliable despite them.

If the labeled data correlates two attributes, a model may predict either from the other. Training
with a view that destroys one of them removes that shortcut, but only for questions that do not
mention the destroyed attribute. So a question is reliable unless it involves both a destroyed
attribute and an attribute that is correlated with it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import partial
from itertools import combinations

import numpy as np
from scipy.stats import chi2_contingency

from redcube.adaptation.crosscheck.config import DEFAULT_CONFIG, CrosscheckConfig
from redcube.data.store import Question
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.augmentations import View, apply_views, get_concepts
from redcube.loaders.labeled import LabeledSampler
from redcube.logic import Program

CorrelatedPair = frozenset[str]
ViewSet = tuple[View, ...]
"""Views that are applied together in one forward pass."""


def find_correlated_attributes(
    questions: Iterable[Question], config: CrosscheckConfig = DEFAULT_CONFIG
) -> set[CorrelatedPair]:
    """Return the correlated pairs of attributes, using only programs and answers.

    Args:
        questions: Answered training questions.
        config: Supplies `min_cramers_v` and `max_p_value`.
    """
    value_counts: dict[tuple[str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
    for question in questions:
        for attributes in _iterate_object_attributes(question):
            for first, second in combinations(sorted(attributes), 2):
                value_counts[first, second][attributes[first], attributes[second]] += 1
    return {
        frozenset(pair) for pair, counts in value_counts.items() if _is_correlated(counts, config)
    }


def get_destroyed_concepts(views: Iterable[View]) -> set[str]:
    """Return the attributes and relations that any of `views` destroys."""
    return {concept for view in views for concept in view.destroys}


def is_reliable_question(
    program: Program, correlated_pairs: Iterable[CorrelatedPair], views: Sequence[View]
) -> bool:
    """Return False if `program` involves both attributes of a pair of which `views` destroy one."""
    destroyed = get_destroyed_concepts(views)
    return not any(pair <= get_concepts(program) for pair in correlated_pairs if pair & destroyed)


def select_view_sets(
    concepts: Set[str], correlated_pairs: Iterable[CorrelatedPair], views: Sequence[View]
) -> list[ViewSet]:
    """Return the view sets under which to predict `concepts`.

    Every attribute that is correlated with `concepts` is destroyed in every forward pass, since
    the shortcut would otherwise contribute to the averaged prediction.

    Args:
        concepts: The attributes and relations to predict.
        correlated_pairs: The correlated attributes of the training data.
        views: Concept-destroying views, all of which preserve `concepts`.
    """
    correlated = {concept for pair in correlated_pairs if pair & concepts for concept in pair}
    required_views = tuple(view for view in views if correlated.intersection(view.destroys))
    return [required_views] if required_views else [(view,) for view in views]


def deduplicate_view_sets(view_sets: Sequence[ViewSet]) -> list[ViewSet]:
    """Return `view_sets` without repeats. A user's view may hold lists, which are unhashable."""
    return [views for index, views in enumerate(view_sets) if views not in view_sets[:index]]


def compute_worst_group_accuracy(
    predictor: TorchPredictor, labeled: LabeledSampler, views: Sequence[View], min_group_size: int
) -> tuple[float, str] | None:
    """Return the lowest accuracy of any question group and its name, or None if no group counts.

    Args:
        predictor: The model to evaluate.
        labeled: The validation data.
        views: Each concept-destroying view forms one group with each question function.
        min_group_size: The number of questions that a group needs to count.
    """
    rng = np.random.default_rng(0)
    is_correct_by_group = defaultdict(list)
    for view in (view for view in views if view.destroys):
        image_indices = []
        questions = []
        for index in labeled.rows.tolist():
            for question in filter(
                None, map(view.transform_question, labeled.get_questions(index))
            ):
                image_indices.append(index)
                questions.append(question)
        log_probs = predictor.predict_log_probs(
            labeled.images,
            np.array(image_indices, int),
            questions,
            partial(apply_views, [view], rng),
        )
        for question, answer_id in zip(questions, log_probs.argmax(dim=1).tolist(), strict=True):
            assert question.program
            group_name = f"{question.program.function} questions right under {view.name}"
            prediction = predictor.vocabulary.answers[answer_id]
            is_correct_by_group[group_name].append(prediction == question.answer)
    accuracies = (
        (sum(is_correct) / len(is_correct), group_name)
        for group_name, is_correct in is_correct_by_group.items()
        if len(is_correct) >= min_group_size
    )
    return min(accuracies, default=None)


def _iterate_object_attributes(question: Question) -> Iterator[dict[str, str]]:
    """Yield the attribute values that `question` and its answer give for each `unique` object."""
    program = question.program
    for node in program.iterate_nodes() if program else ():
        if node.op != "unique":
            continue
        attributes = {}
        child = node.inputs[0]
        while child.op == "filter":
            attributes[child.attribute] = child.value
            child = child.inputs[0]
        if program and program.op == "query" and node is program.inputs[0] and question.answer:
            attributes[program.attribute] = question.answer
        yield attributes


def _is_correlated(counts: Counter[tuple[str, str]], config: CrosscheckConfig) -> bool:
    rows, columns = (sorted(set(values)) for values in zip(*counts, strict=True))
    if min(len(rows), len(columns)) < 2:
        return False
    table = np.array([[counts[row, column] for column in columns] for row in rows])
    test = chi2_contingency(table)
    cramers_v = np.sqrt(test.statistic / table.sum() / (min(table.shape) - 1))
    return bool(cramers_v > config.min_cramers_v and test.pvalue < config.max_p_value)
