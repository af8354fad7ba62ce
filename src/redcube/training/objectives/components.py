"""Pre-train the components that a model needs before it can be trained on answers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from redcube.inference.run import Run
from redcube.models.nscl.detector import Detector
from redcube.models.programs.generator import ProgramGenerator
from redcube.training.objectives.detector import DetectorObjective, has_boxes
from redcube.training.objectives.program_generator import ProgramGeneratorObjective
from redcube.training.objectives.supervised import TrainingContext
from redcube.training.run_directory import COMPONENTS_DIRECTORY
from redcube.training.trainer import Objective, run_training
from redcube.utils.logging import get_logger
from redcube.utils.types import Json

logger = get_logger(__name__)

METRIC_WARNING_THRESHOLD = 0.9


@dataclass(frozen=True)
class ComponentSpec:
    name: str
    objective: Callable[[Any, TrainingContext], Objective]


COMPONENT_SPECS: dict[type, ComponentSpec] = {
    Detector: ComponentSpec("detector", DetectorObjective),
    ProgramGenerator: ComponentSpec("generator", ProgramGeneratorObjective),
}


def pretrain_components(
    context: TrainingContext, output_directory: Path, initial_run: Run | None
) -> Json:
    """Train and freeze each component, and return its final metrics by component name.

    Args:
        context: The model and the training data.
        output_directory: The run directory. Each component resumes from its checkpoint in it.
        initial_run: The run that provided the initial weights, if any.
    """
    results = {}
    reused_metrics = _get_reusable_metrics(initial_run, context) if initial_run else {}
    for component in context.predictor.model.modules():
        if spec := COMPONENT_SPECS.get(type(component)):
            results[spec.name] = reused_metrics.get(spec.name) or _train_component(
                component, spec, context, output_directory
            )
    return results


def _get_reusable_metrics(initial_run: Run, context: TrainingContext) -> Json:
    """Return the metrics of the components of `initial_run` that this data need not retrain."""
    stored_metrics: Json = initial_run.manifest.get("parts", {})
    if initial_run.config["data"] == context.training_data.config:
        return stored_metrics
    return {} if has_boxes(context.training_data) else {"detector": stored_metrics.get("detector")}


def _train_component(
    component: nn.Module, spec: ComponentSpec, context: TrainingContext, output_directory: Path
) -> Json:
    objective = spec.objective(component.requires_grad_(), context)
    directory = output_directory / COMPONENTS_DIRECTORY / spec.name
    label = f"Training the {spec.name}"
    metrics = run_training(objective, directory, seed=context.seed, label=label)[-1]
    component.requires_grad_(False).zero_grad()
    for name, value in metrics.items():
        if name not in ("step", "loss") and value < METRIC_WARNING_THRESHOLD:
            logger.warning(f"The {spec.name}'s {name.replace('_', ' ')} is only {value:.2f}.")
    return metrics
