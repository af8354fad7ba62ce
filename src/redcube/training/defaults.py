"""Choose the default number of training steps for a model and its data."""

import sys

from redcube.config.training import TrainingDefaults
from redcube.loaders.labeled import TrainingData
from redcube.logic import Program

DIFFICULTY_SAMPLE_QUESTIONS = 500
DEFAULT_DIFFICULTY = 1
MIN_STEPS = 500
MAX_STEPS_PER_IMAGE = 5


def get_default_steps(training_data: TrainingData, defaults: TrainingDefaults) -> int:
    """Return the preset steps, summed over a mixture and reduced for very little data."""
    return defaults.get_mixture_steps(
        min(get_preset_steps(component, defaults), _get_step_limit(component))
        for component in training_data.components.values()
    )


def get_preset_steps(training_data: TrainingData, defaults: TrainingDefaults) -> int:
    """Return the preset steps for the most difficult question in a sample of the data."""
    texts = training_data.split.question_table["program"][:DIFFICULTY_SAMPLE_QUESTIONS]
    programs = map(Program.parse, texts.drop_null().to_pylist())
    difficulty = max(map(training_data.world.get_difficulty, programs), default=DEFAULT_DIFFICULTY)
    return defaults.steps[difficulty]


def _get_step_limit(training_data: TrainingData) -> int:
    if not training_data.is_stored:
        return sys.maxsize
    return max(MIN_STEPS, MAX_STEPS_PER_IMAGE * len(training_data.train.rows))
