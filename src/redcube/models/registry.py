"""The registered models."""

from torch import nn

from redcube.config.training import FILM_DEFAULTS, TrainingDefaults
from redcube.models.config import ModelConfig
from redcube.models.spec import ModelSpec
from redcube.utils.errors import get_registered
from redcube.utils.registry import Registry
from redcube.worlds.registry import WORLDS
from redcube.worlds.spec import GENERIC_WORLD

MODELS: Registry[ModelSpec] = Registry(
    "model",
    [
        "redcube.models.film:SPEC",
        "redcube.models.cnn_lstm:CNN_LSTM_SPEC",
        "redcube.models.cnn_lstm:CNN_LSTM_SA_SPEC",
        "redcube.models.graph.model:SPEC",
        "redcube.models.tbd:SPEC",
        "redcube.models.nscl.model:SPEC",
        "redcube.models.question_only:SPEC",
    ],
)


def register_model(spec: ModelSpec) -> ModelSpec:
    """Make the model `spec` available to every command, and return it."""
    return MODELS.register(spec)


def build_model(name: str, size: str, config: ModelConfig) -> nn.Module:
    """Build the registered model `name` with random weights."""
    spec = MODELS.get_required(name)
    get_registered("model size", size, {known_size: None for _, known_size in spec.defaults})
    return spec.build(config, size)


def get_model_spec(model: str | nn.Module) -> ModelSpec:
    """Return the spec of a registered name, or one that stands for a user's module."""
    if isinstance(model, str):
        return MODELS.get_required(model)
    name = type(model).__name__
    return ModelSpec(
        name=f"{name} (user-defined)" if name in MODELS else name,
        build=lambda config, size: model,
        defaults=FILM_DEFAULTS,
    )


def get_training_defaults(name: str, size: str, world: str = GENERIC_WORLD) -> TrainingDefaults:
    """Return the defaults of the model `name`. The name of a user's module gets FiLM's."""
    return MODELS.get(name, MODELS["film"]).get_defaults(
        WORLDS.get_required(world).preset_family, size
    )
