"""The `adapt` command."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from redcube.adaptation.base import AdaptationContext, AdaptationMethod
from redcube.adaptation.crosscheck.correlations import get_destroyed_concepts
from redcube.adaptation.default_views import find_training_correlations, get_adaptation_views
from redcube.adaptation.method_config import build_method_config_entry, get_optimization_defaults
from redcube.adaptation.overturn import add_overturn_rates
from redcube.adaptation.proposals import plan_proposals
from redcube.adaptation.registry import METHODS
from redcube.adaptation.result import AdaptResult, build_stored_result
from redcube.adaptation.selection import get_selector, select_checkpoint
from redcube.adaptation.starting_point import StartingPoint, load_starting_point
from redcube.config.overrides import ConfigSource, apply_overrides, collect_overrides
from redcube.config.training import FINETUNE_OPTIMIZATION, OptimizationConfig
from redcube.data.images import Pixels
from redcube.data.unlabeled import UNLABELED_SUPERVISION, UnlabeledImages
from redcube.evaluation.seen_images import find_split, record_seen_images
from redcube.inference.run import (
    HISTORY_FILENAME,
    WEIGHTS_FILENAME,
    Run,
    build_run_metadata,
    get_snapshot_path,
    load_weights,
    save_tensors,
    serialize_tensors,
)
from redcube.inference.world_matching import require_matching_world
from redcube.loaders.augmentations import View
from redcube.loaders.labeled import TrainingData
from redcube.models.registry import MODELS, get_training_defaults
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.distributed import distributed_context, run_on_rank_zero
from redcube.storage.atomic import write_json
from redcube.storage.schema import decode, encode
from redcube.training.checkpoints import History
from redcube.training.context import (
    build_training_config,
    create_training_context,
    list_supervision,
)
from redcube.training.defaults import get_default_steps
from redcube.training.run_directory import read_resumed_config, write_run
from redcube.training.trainer import run_training
from redcube.utils.errors import require_range, translate_memory_errors
from redcube.utils.logging import get_logger
from redcube.utils.types import Json, PathLike

logger = get_logger(__name__)


@distributed_context()
@translate_memory_errors()
def adapt(
    run: PathLike | Run | nn.Module,
    *,
    unlabeled: PathLike | Pixels,
    out: PathLike,
    method: str = "crosscheck",
    proposals: str = "direct",
    gan: PathLike | None = None,
    labeled: PathLike | None = None,
    vocabulary: Vocabulary | None = None,
    views: Sequence[str | View] | None = None,
    steps: int | None = None,
    rate: float | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    weight_decay: float | None = None,
    config: ConfigSource | None = None,
    percentile: float = 30,
    select: str | None = None,
    veto: bool = True,
    resume: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> AdaptResult:
    """Adapt a trained model to unlabeled images, and select a checkpoint without target labels.

    Args:
        run: A run, or a trained module. A module receives the selected weights in place.
        unlabeled: A directory of image files, `DATA:split`, or a uint8 array of shape
            [images, height, width, 3].
        out: The run directory to create.
        method: A registered name: `crosscheck`, `disco`, `disco-unfiltered`, `fixmatch`, `tent`,
            `control`, `batchnorm`, or one added with `register_method`.
        proposals: `direct` trains on the unlabeled images, and `gan` on samples from a GAN that
            is trained on them.
        gan: The directory in which that GAN is stored or reused. By default, inside `out`.
        labeled: The labeled data directory. By default, the training data of `run`. Required for
            a module.
        vocabulary: The vocabulary of a module. By default, `vocabulary_of(labeled)`.
        views: The augmentations, as names or `View`s. By default, chosen from the method and the
            correlations in the labeled data.
        steps: The number of optimizer steps. By default, chosen from the model and the data.
        rate: The learning rate. By default, the method derives it from that of `run`.
        batch_size: The number of images in a batch.
        optimizer: `muon`, `adam` or `adamw`.
        weight_decay: The optimizer's weight decay.
        config: Any fields of `OptimizationConfig` and of the method's `Config`, as a mapping or a
            TOML file. The four arguments above take precedence.
        percentile: The percentile of the starting model's entropies that is the threshold for
            coverage, and for DisCo's pseudo-labels.
        select: The checkpoint selection metric: `coverage`, `val`, `last`, or one of the method's
            `EXTRA_METRICS`, such as `agreement`. By default, the method's `SELECTION_METRIC`.
        veto: Whether to reject checkpoints that overturn the starting model's answers about a
            concept that a view destroys. False reproduces a method as published.
        resume: Whether to continue from the last checkpoint in `out`.
        seed: Keys all randomness.
        device: The torch device, or `auto`.
    """
    out = Path(out)
    method_type = METHODS.get_required(method)
    select = select or method_type.SELECTION_METRIC
    selector = get_selector(select, method, method_type.EXTRA_METRICS)
    require_range("--percentile", percentile, 0, 100)
    overrides = collect_overrides(
        config,
        [OptimizationConfig, method_type.Config],
        learning_rate=rate,
        batch_size=batch_size,
        optimizer=optimizer,
        weight_decay=weight_decay,
    )
    method_config = apply_overrides(method_type.Config(), overrides)

    start = load_starting_point(run, labeled, vocabulary, device)
    predictor = start.predictor
    training_data = start.training_data
    pool_split = find_split(unlabeled)
    if start.run and pool_split is not None:
        require_matching_world(start.run, pool_split.data)
    trained_with = get_base_optimization(start.run, out) if start.run else FINETUNE_OPTIMIZATION
    optimization = apply_overrides(
        method_type.get_optimization_config(trained_with),
        get_optimization_defaults(method_config) | overrides,
    )
    requested_steps = steps
    if steps is None:
        model_config = start.model_config
        steps = get_adaptation_steps(training_data, model_config["model"], model_config["size"])
    if views is None:
        views = get_adaptation_views(method_type, training_data, predictor.model)
    training = create_training_context(
        predictor, training_data, optimization, views=views, steps=steps, seed=seed
    )
    pool = UnlabeledImages.open(unlabeled, predictor.image_size)
    gan_proposals = plan_proposals(proposals, gan, pool, training, out, requested_steps)
    context = AdaptationContext(
        training=training,
        pool=pool,
        config=method_config,
        output_directory=out,
        percentile=percentile,
    )
    # Constructed on the real images first, so that unmet requirements raise before a GAN trains.
    objective = method_type(context)

    run_config = start.model_config | build_training_config(training)
    run_config |= {
        "start": hashlib.sha256(serialize_tensors(predictor.model.state_dict())).hexdigest(),
        "unlabeled": pool.fingerprint_config,
        "proposals": gan_proposals and proposals,
        "gan": gan_proposals and gan_proposals.config,
        "trained_with": encode(trained_with),
        "method": method,
        "select": select,
        "percentile": percentile,
    }
    run_config |= build_method_config_entry(method_config, read_resumed_config(out))
    if not veto:  # An absent key means True, so that format 1 runs resume.
        run_config["veto"] = False

    def train_and_save() -> Json:
        nonlocal objective
        if gan_proposals:
            objective = method_type(replace(context, pool=gan_proposals.generate_pool(out)))
        history = _train_and_measure(objective, pool)
        selection = select_checkpoint(history, selector, veto=veto)
        load_weights(predictor.model, get_snapshot_path(out, int(selection.entry["step"])))
        save_tensors(out / WEIGHTS_FILENAME, predictor.model.state_dict())
        run_on_rank_zero(write_json)(out / HISTORY_FILENAME, history)
        record_seen_images(
            out,
            predictor.image_size,
            start=start.run,
            training_data=training_data,
            pool=pool if method_type.USES_UNLABELED_IMAGES else None,
            pool_split=pool_split,
        )
        stored_result = build_stored_result(
            objective, history, selection, select, uses_gan=bool(gan_proposals)
        )
        return _build_metadata(objective, start) | {"result": stored_result}

    result = AdaptResult(out, **write_run(out, run_config, train_and_save, resume=resume))
    if isinstance(run, nn.Module):
        load_weights(run, out / WEIGHTS_FILENAME)
    for message in filter(None, (result.warning, result.estimate_withheld)):
        logger.warning(message)
    return result


def get_adaptation_steps(training_data: TrainingData, model: str, size: str) -> int:
    """Return the default number of adaptation steps for the model named `model`."""
    defaults = get_training_defaults(model, size, training_data.data.world)
    return defaults.get_adaptation_steps(get_default_steps(training_data, defaults))


def get_base_optimization(run: Run, output_directory: Path) -> OptimizationConfig:
    """Return the config from which a method derives its own for `run`.

    It is the one that `run` was trained with, except that a user's module is not adapted with Muon.
    An adaptation that has begun in `output_directory` keeps its config.
    """
    if resumed := read_resumed_config(output_directory).get("trained_with"):
        return decode(OptimizationConfig, resumed)
    stored = decode(OptimizationConfig, run.config.get("trained_with") or run.config["recipe"])
    is_registered = run.config["model"] in MODELS and run.custom_model is None
    return stored if is_registered or stored.optimizer != "muon" else FINETUNE_OPTIMIZATION


def _train_and_measure(method: AdaptationMethod, real_images: UnlabeledImages) -> History:
    """Train, and return the history with every metric that checkpoint selection reads."""
    training = method.training
    directory = method.context.output_directory
    history = run_training(method, directory, seed=training.seed, label=f"Adapting ({method.name})")
    history = method.add_final_metrics(history)
    if not get_destroyed_concepts(training.views):
        return history
    correlations = find_training_correlations(training.training_data)
    return add_overturn_rates(history, training, real_images, correlations, directory)


def _build_metadata(method: AdaptationMethod, start: StartingPoint) -> Json:
    supervision = [*start.supervision, *list_supervision(method.training.views)]
    if method.USES_UNLABELED_IMAGES:
        supervision.append(UNLABELED_SUPERVISION)
    directory = method.context.output_directory
    return (
        build_run_metadata(start.predictor, start.training_data.data, directory)
        | method.get_metadata()
        | {"parts": start.components, "supervision": list(dict.fromkeys(supervision))}
    )
