"""A run directory: a trained model that remains loadable after it is moved.

manifest.json        format, config, vocabulary, image size, supervision, results
model.safetensors    the weights of the selected checkpoint
history.json         the metrics at each checkpoint
events/              the same metrics for TensorBoard
snapshots/           an adapted run's weights at each checkpoint
"""

import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from redcube.data.integrity import verify_file
from redcube.data.store import Dataset
from redcube.inference.predictor import TorchPredictor
from redcube.models.config import ModelConfig
from redcube.models.registry import MODELS, build_model
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.device import choose_device
from redcube.runtime.distributed import run_on_rank_zero
from redcube.runtime.random_state import fork_random_state
from redcube.storage.atomic import write_bytes
from redcube.storage.directories import get_artifact_type, read_manifest
from redcube.storage.records import read_record, validate_record
from redcube.storage.schema import History, decode, encode
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json, PathLike

WEIGHTS_FILENAME = "model.safetensors"
HISTORY_FILENAME = "history.json"


class Run:
    """A finished run.

    Args:
        path: The run directory.
        model: The module to load the weights into, if the run's class is not registered.
    """

    def __init__(self, path: PathLike, model: nn.Module | None = None) -> None:
        self.path = Path(path)
        self.custom_model = model
        self.manifest = read_manifest(self.path, "run")
        self.config: Json = self.manifest["config"]
        self.vocabulary = decode(Vocabulary, self.manifest["vocabulary"])
        verify_manifest_files(self.path, self.manifest)

    @property
    def history(self) -> list[dict[str, float]]:
        history = read_record(self.path / HISTORY_FILENAME)
        validate_record(history, History, self.path / HISTORY_FILENAME)
        return history

    def load_predictor(self, device: str = "auto", step: int | None = None) -> TorchPredictor:
        """Load the selected checkpoint onto `device`, or an adapted run's snapshot at `step`."""
        model = self._build_model() if self.custom_model is None else self.custom_model
        load_weights(
            model,
            self.path / WEIGHTS_FILENAME if step is None else get_snapshot_path(self.path, step),
        )
        size = tuple(self.manifest["image_size"])
        return TorchPredictor(model.eval(), self.vocabulary, size, choose_device(device))

    def find_labeled_data(self, option: str = "--data") -> Dataset:
        """Open the run's training data at its stored relative or absolute path.

        Args:
            option: The command-line option that the error message suggests if neither path has it.
        """
        if not self.manifest["data_places"]:
            raise RedcubeError(
                f"{self.path} was trained on a mix or a stream. Pass a data directory as {option}."
            )
        for stored_path in self.manifest["data_places"]:
            path = (self.path / stored_path).resolve()
            if (
                get_artifact_type(path) == "data"
                and Dataset(path).manifest["config"] == self.config["data"]
            ):
                return Dataset(path)
        raise RedcubeError(
            f"The data that {self.path} was trained on is no longer at "
            f"{self.manifest['data_places'][-1]}. Pass its path as {option}."
        )

    def _build_model(self) -> nn.Module:
        name = self.config["model"]
        size = self.config["size"]
        if name not in MODELS:
            raise RedcubeError(
                f"{self.path} holds the weights of your own class {name}. Register it as a model, "
                "or open it from Python with redcube.Run(path, model=your_module)."
            )
        with fork_random_state():
            return build_model(name, size, ModelConfig.from_manifest(self.config, self.vocabulary))


def verify_manifest_files(directory: Path, manifest: Json) -> None:
    """Check the files in `directory` against the `files` of `manifest`, if it has that key.

    Only the weights must exist, so that a run can be shared without its other files.
    """
    for filename, record in manifest.get("files", {}).items():
        if filename == WEIGHTS_FILENAME or (directory / filename).exists():
            verify_file(directory / filename, record)


def open_run(run: "PathLike | Run") -> Run:
    return run if isinstance(run, Run) else Run(run)


def build_run_metadata(predictor: TorchPredictor, data: Dataset | None, run: Path) -> Json:
    """Return the manifest keys that `Run` needs to open the directory `run`.

    Args:
        predictor: Provides the vocabulary and the image size.
        data: The training data, or None for a mixture or a stream.
        run: The run directory, to which the stored data path is relative.
    """
    run = run.resolve()
    absolute_paths = [data.path.resolve()] if data else []
    relative_paths = [
        os.path.relpath(path, run) for path in absolute_paths if path.drive == run.drive
    ]
    return {
        "vocabulary": encode(predictor.vocabulary),
        "image_size": predictor.image_size,
        "data_places": [*relative_paths, *absolute_paths],
    }


def get_snapshot_path(run: Path, step: int) -> Path:
    return run / "snapshots" / f"{step}.safetensors"


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    # safetensors rejects tensors that are non-contiguous or share memory, so they are copied.
    return save(
        {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    )


@run_on_rank_zero
def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_bytes(path, serialize_tensors(tensors))


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Read `path` into memory. Windows cannot replace or delete a memory-mapped file."""
    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise RedcubeError(f"Cannot read {path}: {error}") from None


def load_weights(model: nn.Module, path: Path) -> None:
    set_weights(model, load_tensors(path), path)


def set_weights(model: nn.Module, weights: dict[str, Tensor], weights_path: Path) -> None:
    """Load `weights` into `model`. The error message for a mismatch names `weights_path`."""
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise RedcubeError(
            f"The weights in {weights_path} do not match the model. {error}"
        ) from None
