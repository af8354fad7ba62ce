"""The settings of a training run, and the defaults that a model declares for them."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

OptimizerName = Literal["muon", "adam", "adamw"]
Precision = Literal["auto", "float32", "bfloat16"]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e30)]

WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.6
PAPER_STEPS = 100_000
FINETUNING_LEARNING_RATE = 1e-4


@dataclass(frozen=True, kw_only=True)
class OptimizationConfig:
    """The hyperparameters of supervised training and of adaptation."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "optimizer": "optimizer",
        "rate": "learning_rate",
        "weight_decay": "weight_decay",
        "decays": "use_lr_schedule",
        "images": "batch_size",
        "questions": "max_questions_per_image",
        "max_grad_norm": "max_grad_norm",
        "accumulation_steps": "accumulation_steps",
        "precision": "precision",
    }

    optimizer: OptimizerName
    """`muon` uses Muon for hidden matrices, and AdamW for the other parameters."""
    learning_rate: PositiveFloat
    weight_decay: Annotated[float, Meta(ge=0, le=1e30)]
    use_lr_schedule: bool
    """Whether the learning rate warms up and then decays to zero, or stays constant."""
    batch_size: Annotated[int, Meta(ge=2, le=65_536)]
    """The number of images in a batch."""
    max_questions_per_image: Annotated[int, Meta(ge=1)]
    max_grad_norm: PositiveFloat | None = None
    """Gradients are clipped to this total L2 norm. None disables clipping."""
    accumulation_steps: Annotated[int, Meta(ge=1, le=4_096)] = 1
    """The number of batches whose gradients are averaged in one step."""
    precision: Precision = "auto"
    """`auto` is bfloat16 if the device has it and the model sets `SUPPORTS_AUTOCAST`."""

    def get_learning_rate(self, step: int, step_count: int) -> float:
        if not self.use_lr_schedule:
            return self.learning_rate
        warmup = (step + 1) / (WARMUP_FRACTION * step_count + 1)
        decay = (step_count - step) / (DECAY_FRACTION * step_count)
        return self.learning_rate * min(warmup, 1, decay)

    def convert_to_finetuning(self) -> "OptimizationConfig":
        """Replace Muon, whose defaults would overwrite pre-trained weights, with Adam."""
        if self.optimizer != "muon":
            return self
        return replace(
            self, optimizer="adam", learning_rate=FINETUNING_LEARNING_RATE, weight_decay=0
        )


@dataclass(frozen=True)
class TrainingDefaults:
    """How one size of a model is trained on one family of worlds, unless the user overrides it."""

    optimization: OptimizationConfig
    steps: tuple[int, int, int]
    """By the difficulty of the questions, as `WorldSpec.get_difficulty` rates it."""
    curriculum_fraction: float = 0
    """The fraction of the steps that follows NS-CL's curriculum."""
    adaptation_step_cap: int = 6_000
    max_training_steps: int = sys.maxsize
    """Limits the steps of a mixture, which are otherwise the sum over its components."""
    has_fixed_steps: bool = False
    """Whether the step count is that of a paper, and independent of the data."""
    reweight_by_error: bool = False
    """Whether an equally weighted mixture is reweighted by each component's validation error."""

    def get_mixture_steps(self, component_steps: Iterable[int]) -> int:
        if self.has_fixed_steps:
            return self.steps[0]
        return min(sum(component_steps), self.max_training_steps)

    def get_adaptation_steps(self, training_steps: int) -> int:
        """Up to 4 times `training_steps`: unlearning a shortcut is slower than learning it."""
        return max(training_steps, min(4 * training_steps, self.adaptation_step_cap))


def create_paper_defaults(
    optimization: OptimizationConfig, curriculum_fraction: float = 0
) -> TrainingDefaults:
    steps = (PAPER_STEPS, PAPER_STEPS, PAPER_STEPS)
    return TrainingDefaults(optimization, steps, curriculum_fraction, has_fixed_steps=True)


COMPACT_OPTIMIZATION = OptimizationConfig(
    optimizer="muon",
    learning_rate=1.5e-2,
    weight_decay=0.05,
    use_lr_schedule=True,
    batch_size=32,
    max_questions_per_image=10,
)
CAPTION_OPTIMIZATION = replace(COMPACT_OPTIMIZATION, learning_rate=1e-2, max_questions_per_image=8)
FINETUNE_OPTIMIZATION = OptimizationConfig(
    optimizer="adam",
    learning_rate=1e-3,
    weight_decay=0,
    use_lr_schedule=True,
    batch_size=32,
    max_questions_per_image=6,
)
"""What `adapt` assumes for a module that was trained elsewhere."""
FILM_PAPER_OPTIMIZATION = OptimizationConfig(
    optimizer="adam",
    learning_rate=3e-4,
    weight_decay=1e-5,
    use_lr_schedule=False,
    batch_size=16,
    max_questions_per_image=4,
)
"""The published settings, with the 64 questions of a batch grouped four to an image."""

FILM_DEFAULTS = {
    ("questions", "compact"): TrainingDefaults(COMPACT_OPTIMIZATION, (1_000, 2_500, 30_000)),
    ("questions", "paper"): create_paper_defaults(FILM_PAPER_OPTIMIZATION),
    ("captions", "compact"): TrainingDefaults(CAPTION_OPTIMIZATION, (9_000, 15_000, 15_000)),
    ("captions", "paper"): create_paper_defaults(
        replace(FILM_PAPER_OPTIMIZATION, batch_size=64, max_questions_per_image=1)
    ),
}
"""By preset family and model size. FiLM's baselines use them too."""
