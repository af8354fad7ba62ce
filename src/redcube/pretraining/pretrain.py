"""The `pretrain` command: DisCo's baselines, which train on unlabeled images before any labels."""

import math
from dataclasses import dataclass
from pathlib import Path

from redcube.config.training import OptimizationConfig
from redcube.data.images import Pixels
from redcube.data.unlabeled import UnlabeledImages
from redcube.evaluation.seen_images import find_split, record_seen_images
from redcube.inference.run import WEIGHTS_FILENAME, build_run_metadata, save_tensors
from redcube.loaders.labeled import TrainingData
from redcube.pretraining.base import PretextObjective
from redcube.pretraining.simclr import Simclr
from redcube.pretraining.vae import Vae
from redcube.runtime.distributed import distributed_context
from redcube.storage.schema import encode
from redcube.training.context import require_schedule
from redcube.training.model_setup import set_up_model
from redcube.training.run_directory import write_run
from redcube.training.trainer import run_training
from redcube.utils.errors import RedcubeError, get_registered, require_seed, translate_memory_errors
from redcube.utils.types import Json, PathLike

PAPER_EPOCHS = 100

METHODS: dict[str, type[PretextObjective]] = {"vae": Vae, "simclr": Simclr}


@dataclass(frozen=True)
class PretrainResult:
    run: Path
    method: str
    selected_step: int
    """Always the last step."""
    steps: int
    first_loss: float
    last_loss: float
    """The method's loss on one fixed batch, before and after training."""


@distributed_context()
@translate_memory_errors()
def pretrain(
    data: PathLike,
    *,
    unlabeled: PathLike | Pixels,
    out: PathLike,
    method: str = "vae",
    model: str = "film",
    size: str = "compact",
    encoder: PathLike | None = None,
    finetune: bool = False,
    steps: int | None = None,
    resume: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> PretrainResult:
    """Train a model's stem on unlabeled images. Pass the resulting run to `train` as `init`.

    The other layers are initialized as `train` would initialize them for `data` and `seed`.

    Args:
        data: The data directory that determines the vocabulary and the image size.
        unlabeled: A directory of image files, `DATA:split`, or an array of images.
        out: The output directory.
        method: `vae` or `simclr`.
        model: The name of a registered model that has a stem.
        size: The model size: `compact` or `paper`.
        encoder: A pretrained image encoder. It stays frozen during pre-training.
        finetune: Whether the subsequent `train` updates `encoder`.
        steps: The number of training steps. None uses the default for `method` and `size`.
        resume: Whether to continue from existing work in `out`.
        seed: The random seed.
        device: The PyTorch device name, or `auto`.
    """
    out = Path(out)
    method_type = get_registered("method", method, METHODS)
    training_data = TrainingData(data)
    require_seed(seed)
    setup = set_up_model(
        training_data, model=model, size=size, encoder=encoder, finetune=finetune, seed=seed
    )
    if not hasattr(setup.module, "stem"):
        raise RedcubeError(f"The model {setup.name} has no image layers to pre-train.")
    predictor = setup.create_predictor(training_data, device)
    unlabeled_images = UnlabeledImages.open(unlabeled, predictor.image_size)
    if len(unlabeled_images.rows) < 2:
        raise RedcubeError(
            f"Pre-training needs at least 2 unlabeled images, not {len(unlabeled_images.rows)}."
        )
    optimization, default_steps = get_default_schedule(method, size, len(unlabeled_images.rows))
    steps = default_steps if steps is None else steps
    require_schedule(steps, seed)
    config = setup.config | {
        "data": training_data.data.manifest["config"],
        "unlabeled": unlabeled_images.fingerprint_config,
        "pretraining": method,
        "recipe": encode(optimization),
        "select": "last",
        "steps": steps,
        "seed": seed,
    }

    def train() -> Json:
        objective = method_type(predictor, unlabeled_images, optimization, steps, seed)
        history = run_training(objective, out, seed=seed, label=f"Pre-training ({method})")
        save_tensors(out / WEIGHTS_FILENAME, setup.module.state_dict())
        result = {
            "method": method,
            "selected_step": steps,
            "steps": steps,
            "first_loss": history[0]["fixed_loss"],
            "last_loss": history[-1]["fixed_loss"],
        }
        supervision = [*setup.supervision, method_type.SUPERVISION]
        record_seen_images(
            out, predictor.image_size, pool=unlabeled_images, pool_split=find_split(unlabeled)
        )
        metadata = build_run_metadata(predictor, training_data.data, out)
        return metadata | {"supervision": supervision, "result": result}

    result = write_run(out, config, train, resume=resume)
    return PretrainResult(out, **result)


def get_default_schedule(
    method: str, size: str, image_count: int
) -> tuple[OptimizationConfig, int]:
    """Return the default optimization config and step count for `image_count` unlabeled images."""
    if size != "paper":
        return METHODS[method].COMPACT_OPTIMIZATION, METHODS[method].COMPACT_STEPS
    optimization = METHODS[method].PAPER_OPTIMIZATION
    return optimization, PAPER_EPOCHS * math.ceil(image_count / optimization.batch_size)
