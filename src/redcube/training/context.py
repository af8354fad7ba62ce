"""Build and describe the `TrainingContext` that `train` and `adapt` share."""

from collections.abc import Container, Sequence
from dataclasses import replace

from torch import nn

from redcube.config.training import OptimizationConfig
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.augmentations import MIRROR, SHIFT, VIEWS, View, resolve_views
from redcube.loaders.labeled import TrainingData
from redcube.models.layers.resnet import find_resnet
from redcube.storage.schema import encode
from redcube.training.objectives.supervised import TrainingContext
from redcube.utils.errors import require_range, require_seed
from redcube.utils.types import Json

MAX_STEPS = 100_000_000


def create_training_context(
    predictor: TorchPredictor,
    training_data: TrainingData,
    optimization: OptimizationConfig,
    *,
    steps: int,
    seed: int = 0,
    views: Sequence[str | View] | None = None,
) -> TrainingContext:
    """Validate the arguments. `views` defaults to `get_default_views`."""
    require_schedule(steps, seed)
    if views is None:
        views = get_default_views(training_data, predictor.model)
    return TrainingContext(
        predictor=replace(predictor, precision=optimization.precision),
        training_data=training_data,
        optimization=optimization,
        views=resolve_views(views, training_data.schema),
        steps=steps,
        seed=seed,
    )


def get_default_views(training_data: TrainingData, model: nn.Module) -> list[View]:
    """Return the label-preserving views that every world in `training_data` allows."""
    worlds = [component.world for component in training_data.components.values()]
    names = [name for name in VIEWS if all(name in world.default_views for world in worlds)]
    excluded = []
    schema = training_data.schema
    if not (schema and {"left", "right"} <= set(schema.relations)):
        excluded.append(MIRROR.name)  # only programs say which words it swaps
    resnet = find_resnet(model)
    if resnet and resnet.is_frozen:
        excluded.append(SHIFT.name)  # a shifted image would miss the feature cache
    return [VIEWS[name] for name in names if name not in excluded]


def require_schedule(steps: int, seed: int) -> None:
    require_range("--steps", steps, 1, MAX_STEPS)
    require_seed(seed)


def build_training_config(training: TrainingContext) -> Json:
    """Return the keys of a manifest's `config` that describe `training`."""
    return {
        "data": training.training_data.config,
        "recipe": encode(training.optimization),
        "views": [view.declaration for view in training.views],
        "steps": training.steps,
        "seed": training.seed,
    }


def list_supervision(
    views: Sequence[View], programs: str | None = None, components: Container[str] = ()
) -> list[str]:
    """Return the supervision that a run uses besides pixels and question text.

    Args:
        views: The run's augmentations.
        programs: Where the model gets programs from, if it executes any.
        components: The names of the components that were trained first.
    """
    is_used = {
        "answers": True,
        "programs": programs or any(view.destroys or view.swaps for view in views),
        "boxes": "detector" in components,
        "exact parser": programs == "parser",
    } | {f"view: {view.name}": view.chance for view in views}
    return [name for name in is_used if is_used[name]]
