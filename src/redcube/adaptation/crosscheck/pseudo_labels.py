"""Generate pseudo-labels by running the programs of training questions on candidate scenes."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from redcube.adaptation.crosscheck.compiled_programs import (
    ILL_POSED,
    CompiledPrograms,
    SceneCandidates,
    compute_consensus_answers,
    get_outcome_names,
)
from redcube.adaptation.crosscheck.config import CrosscheckConfig
from redcube.adaptation.crosscheck.protocols import PseudoLabels
from redcube.data.store import Question
from redcube.loaders.augmentations import View, swap_concepts
from redcube.logic import Program, Schema


class ProgramPseudoLabeler:
    """A `PseudoLabeler` whose labels are pairs of an index into `questions` and an outcome code.

    In some questions, the values of destroyed attributes are permuted. Those can then name
    combinations that the labeled data does not contain.

    Args:
        training_questions: Answered questions with programs.
        schema: Defines the attributes and relations of their programs.
        views: The training augmentations.
        is_reliable: Returns whether the model answers a program without the shortcut.
        rng: The source of the permutations.
        config: The hyperparameters of the pseudo-labels.
    """

    def __init__(
        self,
        training_questions: Sequence[Question],
        schema: Schema,
        views: Sequence[View],
        is_reliable: Callable[[Program], bool],
        rng: np.random.Generator,
        config: CrosscheckConfig,
    ) -> None:
        self.config = config
        destroyed = [name for view in views for name in view.destroys if name in schema.attributes]
        questions_by_text = {}
        for question in training_questions:
            permutations = (rng.permutation(schema.attributes[name]).tolist() for name in destroyed)
            swaps = tuple(
                pair
                for values in permutations
                for pair in zip(values[::2], values[1::2], strict=False)
            )
            if swaps and rng.random() < config.value_swap_probability:
                question = swap_concepts(question, swaps) or question
            questions_by_text[question.text] = question
        self.questions = list(questions_by_text.values())
        programs = [question.program for question in self.questions if question.program]
        self.compiled_programs = CompiledPrograms.from_programs(programs, schema)
        self.outcomes = get_outcome_names(schema)

        self._question_weights = np.array(
            [self._get_question_weight(program, is_reliable(program)) for program in programs]
        )
        functions = list(dict.fromkeys(program.function for program in programs))
        self._function_indices = np.array(
            [functions.index(program.function) for program in programs]
        )
        answer_counts = Counter(
            (question.program.function, question.answer)
            for question in training_questions
            if question.program
        )
        self._training_counts = np.array(
            [[answer_counts[name, outcome] for outcome in self.outcomes] for name in functions]
        )

    def generate_labels(
        self, scenes: Sequence[SceneCandidates], rng: np.random.Generator
    ) -> PseudoLabels:
        """Sample, for each image, questions on whose answer its candidate `scenes` agree."""
        consensus_by_image = []
        for candidates in scenes:
            min_scene_count = round(self.config.min_valid_scene_fraction * len(candidates.counts))
            answers = compute_consensus_answers(self.compiled_programs, candidates, min_scene_count)
            indices = np.flatnonzero(answers != ILL_POSED).astype(np.int32)
            consensus_by_image.append((indices, answers[indices]))

        # Unspecific questions are well posed on many images, and most counts are zero. Importance
        # weights correct both, so that questions and answers are about as frequent as in training.
        image_counts = np.zeros(len(self.questions))
        for indices, _ in consensus_by_image:
            image_counts[indices] += 1
        consensus_counts = np.zeros(self._training_counts.shape)
        for indices, outcomes in consensus_by_image:
            groups = (self._function_indices[indices], outcomes)
            np.add.at(consensus_counts, groups, 1 / image_counts[indices])
        label_count = self.config.labels_per_image
        labels = np.full((len(scenes), label_count, 2), ILL_POSED, np.int32)
        for image_index, (indices, outcomes) in enumerate(consensus_by_image):
            groups = (self._function_indices[indices], outcomes)
            group_weights = self._training_counts[groups] / consensus_counts[groups]
            weights = group_weights / image_counts[indices] * self._question_weights[indices]
            if weights.any():
                selected = rng.choice(len(indices), label_count, p=weights / weights.sum())
                labels[image_index] = np.column_stack([indices[selected], outcomes[selected]])
        return labels

    def decode_labels(self, labels: NDArray[np.int32]) -> list[Question]:
        """Return the answered questions that one image's `labels` [labels, 2] encode."""
        return [
            self.questions[index]._replace(answer=self.outcomes[outcome])
            for index, outcome in labels.tolist()
            if index != ILL_POSED
        ]

    def _get_question_weight(self, program: Program, is_reliable: bool) -> float:
        if not is_reliable:
            return self.config.unreliable_question_weight
        # A candidate scene may omit an object, so the model's own reliable counts are better.
        uses_count = any(node.op in ("count", "exist") for node in program.iterate_nodes())
        return 0.0 if uses_count else 1.0
