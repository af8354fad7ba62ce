"""Load the model that `adapt` starts from, and its labeled data."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from torch import nn

from redcube.inference.predictor import TorchPredictor
from redcube.inference.run import Run, open_run
from redcube.inference.world_matching import require_matching_world
from redcube.loaders.labeled import TrainingData
from redcube.models.config import ModelConfig
from redcube.models.registry import get_model_spec
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.device import choose_device
from redcube.utils.errors import RedcubeError
from redcube.utils.logging import get_logger
from redcube.utils.types import Json, PathLike

logger = get_logger(__name__)


@dataclass(frozen=True, kw_only=True)
class StartingPoint:
    predictor: TorchPredictor
    """Holds a copy of the model, which adaptation modifies."""
    training_data: TrainingData
    model_config: Json
    """The keys of a manifest's `config` that describe the model."""
    supervision: Sequence[str]
    components: Json
    """The manifest's `parts`: the components that were trained before the model."""
    run: Run | None
    """None for a user's module."""


def load_starting_point(
    run: PathLike | Run | nn.Module,
    labeled: PathLike | None,
    vocabulary: Vocabulary | None,
    device: str,
) -> StartingPoint:
    """Load a copy of the model of `run`. The arguments are those of `adapt`."""
    if isinstance(run, nn.Module):
        start = _load_from_module(run, labeled, vocabulary, device)
    else:
        start = _load_from_run(open_run(run), labeled, device)
    model_vocabulary = start.predictor.vocabulary
    answers = start.training_data.build_vocabulary(model_vocabulary).answers
    if unknown_answers := answers[len(model_vocabulary.answers) :]:
        raise RedcubeError(
            f"{start.training_data.split} has answers that the model cannot give: "
            f"{', '.join(unknown_answers[:20])}."
        )
    return start


def _load_from_module(
    module: nn.Module, labeled: PathLike | None, vocabulary: Vocabulary | None, device: str
) -> StartingPoint:
    if labeled is None:
        raise RedcubeError("Your own model needs `labeled`: the data directory it was trained on.")
    training_data = TrainingData(labeled)
    if not training_data.has_val_split:
        logger.warning(
            f"{labeled} has no val split, so training images are used for validation. If the model "
            "has memorized them, validation accuracy is biased against every adapted checkpoint."
        )
    vocabulary = vocabulary or training_data.build_vocabulary()
    if vocabulary.words == Vocabulary().words:
        vocabulary = replace(vocabulary, words=training_data.build_vocabulary().words)
    return StartingPoint(
        predictor=TorchPredictor(
            deepcopy(module), vocabulary, training_data.data.image_size, choose_device(device)
        ),
        training_data=training_data,
        model_config={"model": get_model_spec(module).name, "size": "compact", "objects": None},
        supervision=["answers"],
        components={},
        run=None,
    )


def _load_from_run(run: Run, labeled: PathLike | None, device: str) -> StartingPoint:
    if "pretraining" in run.config:
        raise RedcubeError(
            f"{run.path} is pre-trained, and has seen no answers yet. Pass it to `train --init`."
        )
    predictor = run.load_predictor(device)
    training_data = TrainingData(labeled or run.find_labeled_data("--labeled"))
    require_matching_world(run, training_data.data)
    return StartingPoint(
        predictor=replace(predictor, model=deepcopy(predictor.model)),
        training_data=training_data,
        model_config={key: run.config[key] for key in ("model", "size")}
        | ModelConfig.from_manifest(run.config, run.vocabulary).config,
        supervision=run.manifest["supervision"],
        components=run.manifest.get("parts", {}),
        run=run,
    )
