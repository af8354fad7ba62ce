"""The images that a method trains on: the unlabeled ones, or samples of a GAN trained on them."""

from dataclasses import dataclass
from pathlib import Path

from redcube.data.images import parse_size
from redcube.data.unlabeled import UnlabeledImages
from redcube.gan.train import (
    GAN_DEFAULTS,
    SAMPLES_FILENAME,
    Gan,
    build_gan_config,
    run_gan_training,
)
from redcube.runtime.distributed import run_on_rank_zero
from redcube.storage.atomic import write_bytes
from redcube.storage.directories import is_empty_directory, is_finished, read_manifest
from redcube.training.objectives.supervised import TrainingContext
from redcube.utils.errors import RedcubeError, make_unknown_name_error
from redcube.utils.logging import get_logger
from redcube.utils.types import Json, PathLike

logger = get_logger(__name__)

PROPOSALS = ("direct", "gan")
GENERATED_IMAGES = 10_000


@dataclass(frozen=True)
class GanProposals:
    """A GAN's settings, resolved before training so that the run's directory can be locked."""

    real_images: UnlabeledImages
    training: TrainingContext
    directory: Path
    config: Json

    def generate_pool(self, run_directory: Path) -> UnlabeledImages:
        """Finish training the GAN, copy its preview to `run_directory`, and sample the pool."""
        training = self.training
        image_size = training.predictor.image_size
        device = str(training.predictor.device)
        # A finished GAN is only read, so that many runs can share it at once.
        if not run_on_rank_zero(is_finished)(self.directory):
            run_gan_training(
                self.real_images, self.config, self.directory, resume=True, device=device
            )
        else:
            logger.info(
                f"Using the GAN in {self.directory}, trained for {self.config['steps']:,} steps."
            )
        run_on_rank_zero(write_bytes)(
            run_directory / SAMPLES_FILENAME, (self.directory / SAMPLES_FILENAME).read_bytes()
        )
        image_count = min(GENERATED_IMAGES, training.steps * training.optimization.batch_size)
        images = Gan(self.directory).sample(image_count, training.seed, image_size, device)
        return UnlabeledImages.open(images, image_size)


def plan_proposals(
    name: str,
    gan: PathLike | None,
    real_images: UnlabeledImages,
    training: TrainingContext,
    output_directory: Path,
    steps: int | None,
) -> GanProposals | None:
    """Resolve the settings of the GAN, or return None for direct proposals.

    Args:
        name: `direct` or `gan`.
        gan: The GAN's directory. By default, a subdirectory of `output_directory`.
        real_images: The unlabeled images.
        training: The context of the adaptation run.
        output_directory: The directory of the adaptation run.
        steps: The user's `steps` argument, which also limits the training of a new GAN.
    """
    if name not in PROPOSALS:
        raise make_unknown_name_error("proposal type", name, PROPOSALS)
    if name == "direct":
        if gan is not None:
            raise RedcubeError("--gan has no effect without --proposals gan.")
        return None
    directory = output_directory / "gan" if gan is None else Path(gan)
    image_size = training.predictor.image_size
    if directory.resolve() == output_directory.resolve():
        raise RedcubeError("--gan and --out must be different folders.")
    if is_empty_directory(directory):
        gan_steps = steps and min(steps, GAN_DEFAULTS["compact"].steps)
        config = build_gan_config(real_images, image_size, "compact", gan_steps, training.seed)
    else:
        config = read_manifest(directory, "gan", finished=False)["config"]
        if config["unlabeled"] != real_images.fingerprint_config:
            width, height = parse_size(config["image_size"])
            is_same_size = (width, height) == image_size
            size_note = "" if is_same_size else f", or read them at another size ({width}x{height})"
            raise RedcubeError(
                f"The GAN in {directory} was trained on other images{size_note}. "
                f"Choose another {'--out' if gan is None else '--gan'}."
            )
    return GanProposals(real_images, training, directory, config)
