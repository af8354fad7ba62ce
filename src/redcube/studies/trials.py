"""Trials (`cells` in the user docs) and the datasets, base models and GANs that they share.

A shared artifact is created once, under a file lock, by the first trial that needs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from redcube.adaptation.adapt import adapt
from redcube.data.generate import generate
from redcube.data.images import encode_png
from redcube.data.store import Dataset
from redcube.gan.train import train_gan
from redcube.storage.atomic import write_bytes
from redcube.training.train import train
from redcube.utils.types import Json
from redcube.worlds.clevr.task import REF, TASKS, ClevrTask
from redcube.worlds.task import combinations

STUDY_TASKS: dict[str, ClevrTask] = {
    "ref": REF,
    "ref-material": replace(
        REF,
        name="ref-material",
        held_out=(
            *combinations(color=["red", "green", "purple", "cyan"], material="metal"),
            *combinations(color=["gray", "blue", "brown", "yellow"], material="rubber"),
        ),
    ),
    "onehop": TASKS["clevr-onehop"],
    "cogent": TASKS["clevr-cogent"],
}


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Scale settings for a whole study. A field that is None takes the study's default."""

    size: str = "compact"
    seeds: tuple[int, ...] = (1, 2, 3)
    images: int | None = None
    image_size: str = "144x96"
    steps: int | None = None
    encoder: str | None = None


@dataclass(frozen=True, kw_only=True)
class Budget:
    """One trial's image count and step counts. A field that is None takes the command's default."""

    images: int | None = None
    training: int | None = None
    adapting: int | None = None


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One unit of a study: a treatment (`arm`) applied to one task, bias, model and seed."""

    task: str = "ref"
    bias: float = 0.0
    model: str = "film"
    seed: int = 0
    arm: str = "base"
    budget: Budget = Budget()
    profile: Profile
    directory: Path
    device: str

    @property
    def name(self) -> str:
        """For example `ref-1-base` or `ref-0.5%-tbd-1-disco`. Zero bias and `film` are omitted."""
        return f"{self._config_name}-{self.arm}"

    @property
    def settings(self) -> dict[str, Json]:
        """The settings that a stored result depends on and that `name` does not encode."""
        profile = {name: value for name, value in vars(self.profile).items() if name != "seeds"}
        return {"profile": profile, "budget": vars(self.budget)}

    @property
    def result_file(self) -> Path:
        return self.directory / f"{self.name}.json"

    @property
    def run_directory(self) -> Path:
        """The output directory of this trial's run."""
        return self.get_work_directory(self.arm)

    def get_work_directory(self, name: str) -> Path:
        """Return the work subdirectory `name` for this task, bias, model and seed."""
        return self.directory / "work" / self._config_name / name

    def prepare_dataset(self) -> Path:
        """Generate the dataset if it is missing, and return its directory."""
        with lock_directory(
            replace(self, model="film").get_work_directory("data")
        ) as output_directory:
            return self.generate_dataset(output_directory)

    def prepare_unlabeled_images(self) -> Path:
        """Write the test images as PNG files and return their directory. `bias` has no effect."""
        with lock_directory(self._unbiased_trial.get_work_directory("pool")) as output_directory:
            for index, image in enumerate(Dataset(self.prepare_dataset())["test"].images):
                path = output_directory / f"{index:06d}.png"
                if not path.exists():
                    write_bytes(path, encode_png(image))
            return output_directory

    def prepare_base_run(self) -> Path:
        """Train the base model if it is unfinished, and return its run directory."""
        with lock_directory(self.get_work_directory("base")) as output_directory:
            return self.train_model(output_directory, **self.model_options)

    def prepare_gan(self) -> Path:
        """Train a GAN on the unlabeled images if it is unfinished, and return its directory."""
        with lock_directory(self.gan_directory) as output_directory:
            gan_options: Json = {"size": self.profile.size, "image_size": self.profile.image_size}
            return train_gan(
                self.prepare_unlabeled_images(),
                out=output_directory,
                **gan_options,
                **self.get_training_options(),
            ).gan

    @property
    def gan_directory(self) -> Path:
        return self._unbiased_trial.get_work_directory("gan")

    def generate_dataset(self, output_directory: Path, **overrides: Any) -> Path:
        """Generate this trial's dataset. `overrides` replace arguments of `generate_dataset`."""
        options: Json = {
            "images": self.profile.images or self.budget.images,
            "bias": self.bias,
            "size": self.profile.image_size,
            "seed": self.seed,
        }
        return generate(
            STUDY_TASKS[self.task], out=output_directory, workers=1, **options | overrides
        ).data

    def train_model(self, output_directory: Path, **options: Any) -> Path:
        return train(
            self.prepare_dataset(),
            out=output_directory,
            **self.get_training_options(self.budget.training),
            **options,
        ).run

    def adapt_base_model(self, **overrides: Any) -> None:
        """Adapt the base model. `overrides` add to or replace arguments of `adapt_base_model`."""
        options: Json = (
            {"unlabeled": self.prepare_unlabeled_images()}
            | self.get_training_options(self.budget.adapting)
            | overrides
        )
        adapt(self.prepare_base_run(), out=self.run_directory, **options)

    @property
    def model_options(self) -> Json:
        """The arguments of `train_model` that select the model."""
        encoder = self.profile.encoder
        finetune = bool(encoder) and self.model == "nscl"  # as in the DisCo paper
        return {
            "model": self.model,
            "size": self.profile.size,
            "encoder": encoder,
            "finetune": finetune,
        }

    def get_training_options(self, steps: int | None = None) -> Json:
        """Return the arguments shared by training commands. `profile.steps` overrides `steps`."""
        steps = self.profile.steps or steps
        return {"steps": steps, "resume": True, "seed": self.seed, "device": self.device}

    @property
    def _unbiased_trial(self) -> "Trial":
        return replace(self, bias=0.0, model="film")

    @property
    def _config_name(self) -> str:
        bias = f"-{100 * self.bias:g}%" if self.bias else ""
        model = "" if self.model == "film" else f"-{self.model}"
        return f"{self.task}{bias}{model}-{self.seed}"


@contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Hold an exclusive lock on `directory`, blocking while another trial holds it."""
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        yield directory
