"""The `train` command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from redcube.config.overrides import ConfigSource, apply_overrides, collect_overrides
from redcube.config.training import OptimizationConfig
from redcube.evaluation.seen_images import record_seen_images
from redcube.inference.run import WEIGHTS_FILENAME, Run, build_run_metadata, load_weights, open_run
from redcube.inference.world_matching import require_matching_world
from redcube.loaders.augmentations import View
from redcube.loaders.curriculum import Curriculum
from redcube.loaders.mixture import Mixture, TrainingDataSpec, open_training_data
from redcube.models.vocabulary import TOKENIZER_VERSION
from redcube.runtime.distributed import distributed_context
from redcube.storage.directories import get_artifact_type, read_manifest
from redcube.storage.schema import decode
from redcube.training.context import (
    build_training_config,
    create_training_context,
    list_supervision,
)
from redcube.training.defaults import get_default_steps
from redcube.training.model_setup import ModelSetup, set_up_model
from redcube.training.objectives.components import pretrain_components
from redcube.training.objectives.curriculum import CurriculumObjective, select_best_checkpoint
from redcube.training.objectives.supervised import TrainingContext
from redcube.training.run_directory import COMPONENTS_DIRECTORY, read_resumed_config, write_run
from redcube.training.trainer import run_training
from redcube.utils.errors import require_seed, translate_memory_errors
from redcube.utils.types import Json, PathLike


@dataclass(frozen=True)
class TrainResult:
    run: Path
    val: float
    """The validation accuracy of the selected checkpoint."""
    selected_step: int
    steps: int
    components: dict[str, float] | None = None
    """The validation accuracy of each component of a mixture."""
    excluded_val_images: int | None = None
    """How many images were left out of validation because training has them too, if any."""


@distributed_context()
@translate_memory_errors()
def train(
    data: TrainingDataSpec,
    *,
    out: PathLike,
    model: str | nn.Module | None = None,
    size: str | None = None,
    programs: str | None = None,
    encoder: PathLike | None = None,
    finetune: bool = False,
    from_scratch: bool = False,
    steps: int | None = None,
    rate: float | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    weight_decay: float | None = None,
    config: ConfigSource | None = None,
    views: Sequence[str | View] | None = None,
    init: PathLike | Run | None = None,
    resume: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> TrainResult:
    """Train on the `train` split, and keep the checkpoint with the highest accuracy on `val`.

    Args:
        data: A data directory, or a task to stream. A list such as `["a", "b=3"]` is a weighted
            mixture, in which the word `then` starts a new stage. A list of `Stage`s is the same.
        out: The run directory to create.
        model: A registered name, or a module sized for `vocabulary_of(data)`, which is trained in
            place. By default, the model of `init`, or else FiLM.
        size: `compact` or `paper`. By default, the size of `init`, or else `compact`.
        programs: `parser` or `learned`, for a model that executes programs.
        encoder: A pre-trained ResNet to use as the image encoder.
        finetune: Whether to train the `encoder` too.
        from_scratch: Whether the module `model` has random weights. Otherwise it is fine-tuned
            with Adam at a low learning rate.
        steps: The number of optimizer steps. By default, chosen from the model and the data.
        rate: The learning rate.
        batch_size: The number of images in a batch.
        optimizer: `muon`, `adam` or `adamw`.
        weight_decay: The optimizer's weight decay.
        config: Any fields of `OptimizationConfig`, as a mapping or a TOML file. The four arguments
            above take precedence.
        views: The augmentations, as names or `View`s. By default, those of the data's world.
        init: A run whose weights to start from.
        resume: Whether to continue from the last checkpoint in `out`.
        seed: Keys all randomness.
        device: The torch device, or `auto`.
    """
    output_directory = Path(out)
    overrides = collect_overrides(
        config,
        [OptimizationConfig],
        learning_rate=rate,
        batch_size=batch_size,
        optimizer=optimizer,
        weight_decay=weight_decay,
    )
    start = open_run(init) if init else None
    require_seed(seed)
    with open_training_data(data, seed) as training_data:
        if start:
            datasets = (component.data for component in training_data.components.values())
            require_matching_world(start, *datasets)
        setup = set_up_model(
            training_data,
            model=model,
            size=size,
            programs=programs,
            encoder=encoder,
            finetune=finetune,
            from_scratch=from_scratch,
            start=start,
            seed=seed,
            tokenizer_version=_get_tokenizer_version(output_directory),
        )
        if resume and isinstance(model, nn.Module):
            setup = _restore_muon_config(setup, read_resumed_config(output_directory))
        training = create_training_context(
            setup.create_predictor(training_data, device),
            training_data,
            apply_overrides(setup.defaults.optimization, overrides),
            steps=get_default_steps(training_data, setup.defaults) if steps is None else steps,
            seed=seed,
            views=views,
        )
        result = write_run(
            output_directory,
            _build_config(training, setup, start),
            partial(_train_model, training, setup, start, output_directory),
            resume=resume,
        )
    load_weights(setup.module, output_directory / WEIGHTS_FILENAME)
    return TrainResult(output_directory, **result)


def _restore_muon_config(setup: ModelSetup, stored_config: Json) -> ModelSetup:
    """Keep the optimization of a user's module whose checkpoint holds Muon's optimizer state."""
    name = type(setup.module).__name__
    if stored_config.get("model") != name or stored_config["recipe"]["optimizer"] != "muon":
        return setup
    optimization = decode(OptimizationConfig, stored_config["recipe"])
    return replace(setup, name=name, defaults=replace(setup.defaults, optimization=optimization))


def _get_tokenizer_version(output_directory: Path) -> int:
    """An existing run in `output_directory` keeps its tokenizer."""
    if get_artifact_type(output_directory) != "run":
        return TOKENIZER_VERSION
    config = read_manifest(output_directory, "run", finished=False)["config"]
    return int(config.get("tokenizer_version", TOKENIZER_VERSION))


def _reweights_by_error(training: TrainingContext, setup: ModelSetup) -> bool:
    data = training.training_data
    return setup.defaults.reweight_by_error and isinstance(data, Mixture) and data.has_equal_weights


def _build_config(training: TrainingContext, setup: ModelSetup, start: Run | None) -> Json:
    config = build_training_config(training) | setup.config
    config["init"] = start and start.config
    config["tokenizer_version"] = setup.model_config.vocabulary.tokenizer_version
    if _reweights_by_error(training, setup):
        config["follows_errors"] = True
    return config


def _train_model(
    training: TrainingContext, setup: ModelSetup, start: Run | None, output_directory: Path
) -> Json:
    """Train the components and then the model, and return the keys to add to the manifest."""
    data = training.training_data
    component_metrics = pretrain_components(training, output_directory, start)
    curriculum = Curriculum(data, training.steps, setup.defaults.curriculum_fraction)
    objective = CurriculumObjective(
        training, curriculum, output_directory, _reweights_by_error(training, setup)
    )
    history = run_training(objective, output_directory, seed=training.seed, label="Training")
    best = select_best_checkpoint(history)
    result: Json = {"val": best["val"], "selected_step": best["step"], "steps": training.steps}
    if len(data.components) > 1:
        result["components"] = {name: best[f"val: {name}"] for name in data.components}
    if data.excluded_val_image_count:
        result["excluded_val_images"] = data.excluded_val_image_count
    record_seen_images(
        output_directory,
        training.predictor.image_size,
        start=start,
        training_data=data,
        has_trained_detector=(output_directory / COMPONENTS_DIRECTORY / "detector").is_dir(),
    )
    supervision = list_supervision(training.views, setup.model_config.programs, component_metrics)
    stored_data = data.data if data.is_stored else None
    return build_run_metadata(training.predictor, stored_data, output_directory) | {
        "parts": component_metrics,
        "supervision": list(dict.fromkeys([*setup.supervision, *supervision])),
        "result": result,
    }
