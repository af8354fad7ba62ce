"""NS-CL's curriculum: small scenes and short programs first."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from redcube.data.store import Question
from redcube.loaders.labeled import BatchSampler, LabeledSampler, TrainingData


class CurriculumStage(NamedTuple):
    end_epoch: int
    max_objects: int
    max_program_length: int


# The published schedule, which lasts 90 epochs.
STAGES = (
    CurriculumStage(5, 3, 4),
    CurriculumStage(10, 3, 6),
    CurriculumStage(15, 3, 8),
    CurriculumStage(25, 4, 8),
    CurriculumStage(35, 4, 12),
    CurriculumStage(45, 5, 12),
    CurriculumStage(55, 6, 12),
    CurriculumStage(65, 7, 16),
    CurriculumStage(75, 8, 20),
    CurriculumStage(90, 9, 22),
)
MIN_STAGE_IMAGES = 200  # A stage with fewer images ignores `max_objects`.


class Curriculum:
    """Selects the sampler of every training step. Mixtures and streams have no stages.

    Args:
        training_data: The data to sample from.
        steps: The total number of training steps.
        fraction: The initial fraction of `steps` that `STAGES` is scaled to.
    """

    def __init__(self, training_data: TrainingData, steps: int, fraction: float) -> None:
        self.training_data = training_data
        self.steps = steps
        self.curriculum_steps = fraction * steps if training_data.is_stored else 0
        self._get_stage_sampler = cache(self._create_stage_sampler)

    def get_sampler(self, step: int, mixture_weights: Sequence[float] = (1,)) -> BatchSampler:
        """Return the sampler for `step`. `mixture_weights` scales the components of a mixture."""
        for stage in STAGES:
            if step < self.curriculum_steps * stage.end_epoch / STAGES[-1].end_epoch:
                return self._get_stage_sampler(stage)
        return self.training_data.get_sampler(step / self.steps, mixture_weights)

    def _create_stage_sampler(self, stage: CurriculumStage) -> LabeledSampler:
        sampler = self.training_data.train
        object_counts = self.training_data.split.object_counts[sampler.rows]
        rows = sampler.rows[object_counts <= stage.max_objects]

        def select_questions(row: int) -> list[Question]:
            """Return the questions within `max_program_length`, or else the image's shortest."""
            questions = sampler.get_questions(row)
            lengths = list(map(_count_program_nodes, questions))
            limit = max(stage.max_program_length, min(lengths))
            pairs = zip(questions, lengths, strict=True)
            return [question for question, length in pairs if length <= limit]

        if len(rows) < MIN_STAGE_IMAGES:
            rows = sampler.rows
        return replace(sampler, rows=rows, get_questions=select_questions)


def _count_program_nodes(question: Question) -> int:
    return sum(1 for _ in question.program.iterate_nodes()) if question.program else 0
