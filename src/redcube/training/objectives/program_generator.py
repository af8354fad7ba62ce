"""Train the program generator on the questions that have stored programs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from redcube.config.training import COMPACT_OPTIMIZATION
from redcube.logic import Program, Schema
from redcube.models.programs.generator import ProgramGenerator
from redcube.models.programs.provider import is_executable
from redcube.runtime.device import autocast_context
from redcube.training.checkpoints import History
from redcube.training.objectives.supervised import TrainingContext
from redcube.training.optimizers import build_optimizers
from redcube.training.trainer import Objective, Update
from redcube.utils.errors import RedcubeError

# (optimization config, steps for programs as long as CLEVR's). Shorter programs need fewer steps.
_COMPACT_SCHEDULE = replace(COMPACT_OPTIMIZATION, learning_rate=1e-2), 3_000
_PAPER_SCHEDULE = (
    replace(
        COMPACT_OPTIMIZATION,
        optimizer="adam",
        learning_rate=5e-4,
        weight_decay=0,
        use_lr_schedule=False,
    ),
    20_000,
)
CLEVR_PROGRAM_LENGTH = 20
QUESTIONS_PER_STEP = 64
MAX_EVALUATION_QUESTIONS = 1_000

QuestionProgramPair = tuple[str, Program]


class ProgramGeneratorObjective(Objective):
    def __init__(self, generator: ProgramGenerator, context: TrainingContext) -> None:
        training_data = context.training_data
        assert training_data.schema
        self.generator = generator
        self.schema = training_data.schema
        self.device = context.predictor.device
        components = training_data.components.values()
        self.table = pa.concat_tables(
            component.split.question_table.select(["text", "program"]) for component in components
        )
        # Without a validation split, some of the training images are held out for validation.
        is_training_row = np.concatenate(
            [
                component.has_val_split | ~np.isin(component.split.example_rows, component.val.rows)
                for component in components
            ]
        )
        self.rows = np.flatnonzero(is_training_row & self.table["program"].is_valid().to_numpy())
        self.sampled_pairs = self._sample_pairs(np.random.default_rng(0), MAX_EVALUATION_QUESTIONS)
        if not self.sampled_pairs:
            raise RedcubeError(
                "The program generator has no training examples: the programs of "
                f"{training_data.split} are too few, return no answer, or use concepts that are "
                "not in the data's schema."
            )
        val_questions = (
            question
            for row in training_data.val.rows
            for question in training_data.val.get_questions(row)
        )
        pairs = _filter_executable(
            ((question.text, question.program) for question in val_questions), self.schema
        )
        self.evaluation_pairs = list(islice(pairs, MAX_EVALUATION_QUESTIONS))
        self.optimization, max_steps = _PAPER_SCHEDULE if generator.published else _COMPACT_SCHEDULE
        max_length = max(len(list(program.iterate_nodes())) for _, program in self.sampled_pairs)
        steps = math.ceil(max_steps * min(1, max_length / CLEVR_PROGRAM_LENGTH) ** 2)
        super().__init__(
            generator, build_optimizers(self.optimization, generator), min(steps, context.steps)
        )

    def generate_updates(self, step: int, rng: np.random.Generator) -> Iterator[Update]:
        pairs = (
            self._sample_pairs(rng, QUESTIONS_PER_STEP) or self.sampled_pairs[:QUESTIONS_PER_STEP]
        )
        with autocast_context(self.device):
            loss = self.generator.compute_loss(*zip(*pairs, strict=True))
        yield Update(loss, self.optimizers, self.optimization.get_learning_rate(step, self.steps))

    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        """Return `exact_match`, or no metrics if no validation question has a program."""
        if not self.evaluation_pairs:
            return {}
        predicted_programs = self.generator.eval()(
            [question for question, _ in self.evaluation_pairs]
        )
        matches = [
            predicted == expected
            for predicted, (_, expected) in zip(
                predicted_programs, self.evaluation_pairs, strict=True
            )
        ]
        return {"exact_match": float(np.mean(matches))}

    def _sample_pairs(self, rng: np.random.Generator, count: int) -> list[QuestionProgramPair]:
        rows = rng.choice(self.rows, min(count, len(self.rows)), replace=False).tolist()
        texts, programs = self.table.columns
        pairs = ((texts[row].as_py(), Program.parse(programs[row].as_py())) for row in rows)
        return list(_filter_executable(pairs, self.schema))


def _filter_executable(
    pairs: Iterable[tuple[str, Program | None]], schema: Schema
) -> Iterator[QuestionProgramPair]:
    return (
        (text, program) for text, program in pairs if program and is_executable(program, schema)
    )
