"""`train_gan` and its output directory.

manifest.json        format, config, result
model.safetensors    the exponential moving average (EMA) of the generator's weights
samples.png          a grid of generated images, rewritten at each checkpoint
history.json         the metrics at each checkpoint
events/              the same metrics for TensorBoard
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from redcube.data.images import Pixels, Size, encode_png, parse_size, resize
from redcube.data.unlabeled import UnlabeledImages, write_temporary_memmap
from redcube.gan import networks as stylegan
from redcube.gan.networks import Discriminator, Generator, StyleGanConfig
from redcube.gan.objective import AdversarialObjective, GanOptimizationConfig
from redcube.inference.run import (
    WEIGHTS_FILENAME,
    load_weights,
    save_tensors,
    verify_manifest_files,
)
from redcube.runtime.device import autocast_context, choose_device
from redcube.runtime.distributed import distributed_context, run_on_rank_zero
from redcube.runtime.random_state import fork_random_state
from redcube.storage.atomic import write_bytes
from redcube.storage.directories import read_manifest
from redcube.storage.schema import decode, encode
from redcube.training.checkpoints import History
from redcube.training.context import require_schedule
from redcube.training.run_directory import write_run
from redcube.training.trainer import run_training
from redcube.utils.errors import (
    get_registered,
    require_range,
    require_seed,
    translate_memory_errors,
)
from redcube.utils.types import Json, PathLike

SAMPLES_FILENAME = "samples.png"
SAMPLE_GRID_SIZE = 6
SAMPLE_BATCH_SIZE = 36
MAX_SAMPLES = 10_000_000


@dataclass(frozen=True)
class GanDefaults:
    architecture: StyleGanConfig
    optimization: GanOptimizationConfig
    steps: int


GAN_DEFAULTS = {
    "compact": GanDefaults(
        stylegan.COMPACT,
        GanOptimizationConfig(
            learning_rate=0.01, batch_size=8, r1_gamma=0.5, r1_interval=16, path_length_interval=16
        ),
        steps=12_000,
    ),
    "paper": GanDefaults(
        stylegan.PAPER,
        GanOptimizationConfig(
            learning_rate=0.002, batch_size=32, r1_gamma=10, r1_interval=16, path_length_interval=4
        ),
        steps=150_000,
    ),
}


@dataclass(frozen=True)
class GanResult:
    gan: Path
    samples: Path
    steps: int
    variety: float
    """The per-pixel standard deviation over generated images, relative to that over real images.

    Real images score 1, and mode collapse scores 0.
    """


class Gan:
    """A finished GAN directory at `path`."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path, "gan")
        self.config: Json = self.manifest["config"]
        self.image_size = parse_size(self.config["image_size"])
        verify_manifest_files(self.path, self.manifest)

    def sample(
        self, count: int, seed: int = 0, size: str | Size | None = None, device: str = "auto"
    ) -> Pixels:
        """Generate a read-only array [count, height, width, 3]. Image i is independent of `count`.

        Args:
            count: The number of images.
            seed: The random seed.
            size: The image size, as `WIDTHxHEIGHT` or a tuple. None uses the training size.
            device: The PyTorch device name, or `auto`.
        """
        require_range("The number of samples", count, 1, MAX_SAMPLES)
        require_seed(seed)
        output_size = self.image_size if size is None else parse_size(size)
        with fork_random_state():
            generator = Generator(decode(StyleGanConfig, self.config["design"]), self.image_size)
        load_weights(generator, self.path / WEIGHTS_FILENAME)
        images = itertools.islice(
            _generate_images(generator.to(choose_device(device)), seed), count
        )
        return write_temporary_memmap(images, count, output_size, "Generating images")


@distributed_context()
@translate_memory_errors()
def train_gan(
    unlabeled: PathLike | Pixels,
    *,
    out: PathLike,
    image_size: str | Size = "144x96",
    size: str = "compact",
    steps: int | None = None,
    resume: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> GanResult:
    """Train a StyleGAN2 on unlabeled images.

    Args:
        unlabeled: A directory of image files, `DATA:split`, or an array of images.
        out: The output directory.
        image_size: The size that the images are resized to, as `WIDTHxHEIGHT` or a tuple.
        size: The model size: `compact` or `paper`.
        steps: The number of training steps. None uses the default for `size`.
        resume: Whether to continue from existing work in `out`.
        seed: The random seed.
        device: The PyTorch device name, or `auto`.
    """
    out = Path(out)
    image_size = parse_size(image_size)
    unlabeled_images = UnlabeledImages.open(unlabeled, image_size)
    config = build_gan_config(unlabeled_images, image_size, size, steps, seed)
    run_gan_training(unlabeled_images, config, out, resume=resume, device=device)
    return GanResult(out, out / SAMPLES_FILENAME, **Gan(out).manifest["result"])


def build_gan_config(
    unlabeled_images: UnlabeledImages, image_size: Size, size: str, steps: int | None, seed: int
) -> Json:
    """Return the manifest's `config`. `train_gan` describes the arguments."""
    defaults = get_registered("size", size, GAN_DEFAULTS)
    steps = defaults.steps if steps is None else steps
    require_schedule(steps, seed)
    return {
        "unlabeled": unlabeled_images.fingerprint_config,
        "image_size": image_size,
        "size": size,
        "design": encode(defaults.architecture),
        "recipe": encode(defaults.optimization),
        "steps": steps,
        "seed": seed,
    }


def run_gan_training(
    unlabeled_images: UnlabeledImages,
    config: Json,
    output_directory: Path,
    *,
    resume: bool,
    device: str,
) -> None:
    """Train the GAN that `config`, from `build_gan_config`, describes into `output_directory`."""
    torch_device = choose_device(device)

    def train() -> Json:
        objective = GanObjective(unlabeled_images, config, output_directory, torch_device)
        history = run_training(
            objective, output_directory, seed=config["seed"], label="Training the GAN"
        )
        save_tensors(output_directory / WEIGHTS_FILENAME, objective.ema_generator.state_dict())
        return {"result": {"steps": config["steps"], "variety": history[-1]["variety"]}}

    write_run(output_directory, config, train, resume=resume, artifact_type="gan")


class GanObjective(AdversarialObjective):
    """Builds the networks from `config`, and saves samples of the EMA generator at checkpoints."""

    def __init__(
        self,
        unlabeled_images: UnlabeledImages,
        config: Json,
        output_directory: Path,
        device: torch.device,
    ) -> None:
        self.output_directory = output_directory
        self.image_size = parse_size(config["image_size"])
        architecture = decode(StyleGanConfig, config["design"])
        with fork_random_state(seed=config["seed"]):
            generator = Generator(architecture, self.image_size).to(device)
            discriminator = Discriminator(architecture, self.image_size).to(device)
        images = (unlabeled_images.images[row] for row in unlabeled_images.rows)
        resized = write_temporary_memmap(
            images, len(unlabeled_images.rows), generator.output_size, "Resizing images"
        )
        real = UnlabeledImages.open(resized, generator.output_size)
        optimization = decode(GanOptimizationConfig, config["recipe"])
        super().__init__(generator, discriminator, real, optimization, config["steps"])

    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        generated = np.stack(
            list(
                itertools.islice(_generate_images(self.ema_generator, seed=0), SAMPLE_GRID_SIZE**2)
            )
        )
        tiles = [resize(image, self.image_size) for image in generated]
        grid = np.vstack(
            [np.hstack(tiles[row::SAMPLE_GRID_SIZE]) for row in range(SAMPLE_GRID_SIZE)]
        )
        run_on_rank_zero(write_bytes)(self.output_directory / SAMPLES_FILENAME, encode_png(grid))
        real = self.real.images[self.real.sample(np.random.default_rng(0), len(generated))]
        generated_variance = float(generated.var(axis=0).mean())
        real_variance = float(real.var(axis=0).mean())
        return {"variety": (generated_variance / max(real_variance, 1)) ** 0.5}


def _generate_images(generator: Generator, seed: int) -> Iterator[Pixels]:
    """Yield an infinite sequence of images of the size `generator.output_size`."""
    device = generator.constant.device
    for batch_index in itertools.count():
        batch_seed = int(np.random.default_rng([seed, batch_index, 4]).integers(2**63))
        with fork_random_state(device, batch_seed), torch.no_grad(), autocast_context(device):
            pixels = generator.denormalize_images(
                generator(generator.sample_styles(SAMPLE_BATCH_SIZE))
            )
        yield from pixels.cpu().numpy()
