"""The hyperparameters of cross-check."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from redcube.utils.errors import RedcubeError

Count = Annotated[int, Meta(ge=1, le=10**9)]
SmallCount = Annotated[int, Meta(ge=1, le=4_096)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
OpenFraction = Annotated[float, Meta(gt=0, lt=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]


@dataclass(frozen=True, kw_only=True)
class CrosscheckConfig:
    """The hyperparameters of `adapt(method="crosscheck")`."""

    # Schedule and EMA teacher.
    relabel_fractions: Annotated[list[FractionBelowOne], Meta(min_length=1)] = field(
        default_factory=lambda: [0.25, 0.5, 0.75]
    )
    """The fractions of the run at which pseudo-labels are generated."""
    relabel_images: Count = 4_000
    """The maximum number of unlabeled training images that each relabeling covers."""
    final_view_scale: Fraction = 0.4
    """Multiplies the probability of concept-destroying views after the last relabeling."""
    ema_time_constant_steps: Count = 50
    """The time constant of the teacher's exponential moving average."""
    ema_update_interval: Count = 5
    """The number of steps between teacher updates."""
    holdout_fraction: FractionBelowOne = 0.1
    """The fraction of the unlabeled images that is held out to measure agreement."""
    max_holdout_images: Count = 300
    """The maximum number of held-out unlabeled images. The minimum is 1."""

    # Spurious correlations.
    question_sample_images: Count = 4_000
    """The number of labeled images whose questions represent the training data."""
    min_cramers_v: Fraction = 0.25
    """Two attributes are correlated only if Cramér's V exceeds this."""
    max_p_value: Fraction = 1e-4
    """Two attributes are correlated only if the chi-squared test's p-value is below this."""
    min_group_size: Count = 50
    """The number of validation questions that a group needs to count in worst-group accuracy."""

    # Probes.
    max_probes: Count = 320
    """The maximum number of reliable questions that the teacher answers for each image."""
    max_augmented_passes: SmallCount = 3
    """The maximum number of randomly augmented forward passes per probe and view set."""
    answer_error_rate: OpenFraction = 0.1
    """The assumed probability that an answer to a probe is wrong, whatever its confidence."""
    confidence_exponent: NonNegativeFloat = 48.0
    """An answer from a single pass is weighted by its confidence raised to this power."""
    min_answer_prior: OpenFraction = 0.02
    """The lower bound of an answer's mean probability over images, which divides its evidence."""
    independent_probes: Count = 160
    """With more probes than this, positive evidence is scaled down in proportion."""

    # Scene search.
    object_cost: NonNegativeFloat = 2.0
    """The log-score penalty for each object of a candidate scene."""
    mcmc_chains: SmallCount = 3
    """The number of annealed Markov chains per image."""
    mcmc_steps: Count = 1_200
    """The number of Metropolis steps of each chain, and of the sampling phase."""
    initial_temperature: Annotated[float, Meta(ge=1, le=1e6)] = 4.0
    """The temperature at which annealing starts. It ends at 1."""
    scene_samples: SmallCount = 12
    """The number of candidate scenes per image."""

    # Pseudo-labels.
    labels_per_image: SmallCount = 48
    """The number of pseudo-labels that are sampled for each image, with replacement."""
    value_swap_probability: Fraction = 0.6
    """The probability of permuting the values of destroyed attributes in a training question."""
    unreliable_question_weight: NonNegativeFloat = 2.0
    """The sampling weight of an unreliable question, relative to a reliable one."""
    min_valid_scene_fraction: Fraction = 0.75
    """The fraction of an image's candidate scenes on which a question must be well posed."""

    # ShapeWorld captions.
    max_caption_probes: Count = 600
    """Replaces `max_probes`. The default covers each color, shape and pair, in each direction."""
    caption_layouts: SmallCount = 16
    """The number of sampled layouts of two objects."""
    captions_per_image: SmallCount = 24
    """The number of pseudo-labeled captions per image."""
    min_log_odds_margin: NonNegativeFloat = 1.0
    """The log-odds margin that an image's best colors and shapes need over the second best."""
    entailed_pairs: Annotated[int, Meta(ge=0, le=4_096)] = 4
    """The maximum number of entailed true and false probe pairs per labeled image and attribute."""

    def __post_init__(self) -> None:
        for name, limit_name in (
            ("ema_update_interval", "ema_time_constant_steps"),
            ("scene_samples", "mcmc_steps"),
        ):
            value = getattr(self, name)
            limit = getattr(self, limit_name)
            if value > limit:
                raise RedcubeError(f"{name}={value} must not exceed {limit_name}={limit}.")


DEFAULT_CONFIG = CrosscheckConfig()
