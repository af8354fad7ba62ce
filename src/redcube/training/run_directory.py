"""Lock, train into and finish the directory of a run or a GAN."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from redcube.data.integrity import record_file
from redcube.runtime.distributed import all_reduce_any, run_on_rank_zero
from redcube.storage.directories import (
    find_changed_keys,
    get_artifact_type,
    lock_output_directory,
    mark_finished,
    read_manifest,
)
from redcube.storage.schema import ArtifactType
from redcube.training.checkpoints import CHECKPOINT_FILENAME
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

COMPONENTS_DIRECTORY = "parts"
"""Holds the checkpoints of the components that are trained first, such as a detector."""
RESUMABLE_KEYS = ("rate", "max_grad_norm", "precision")
"""The keys of `recipe` that may change on resuming, to recover from divergence."""


def write_run(
    directory: Path,
    config: Json,
    train: Callable[[], Json],
    *,
    resume: bool,
    artifact_type: ArtifactType = "run",
) -> Json:
    """Lock `directory`, call `train` unless it is finished, and return the manifest's `result`.

    Args:
        directory: The output directory.
        config: The resolved settings. Unless a checkpoint exists, they replace any stored ones.
        train: Trains, saves the weights, and returns the keys to add to the manifest.
        resume: Whether to accept existing work with the same `config`.
        artifact_type: `run` or `gan`.
    """

    def may_replace(changed_keys: set[str]) -> bool:
        if not _has_checkpoint(directory):
            return True
        stored = read_manifest(directory, artifact_type, finished=False)["config"]["recipe"]
        changes = find_changed_keys(stored, config["recipe"])
        return resume and changed_keys == {"recipe"} and changes.issubset(RESUMABLE_KEYS)

    with ExitStack() as stack:
        lock = lock_output_directory(
            directory, artifact_type, config, resume=resume, may_replace=may_replace
        )
        manifest = run_on_rank_zero(stack.enter_context)(lock)
        has_other_config = bool(find_changed_keys(manifest["config"], config))
        if all_reduce_any(has_other_config or not directory.is_dir()):
            raise RedcubeError(
                "All ranks need the same data and settings, "
                f"and must share the directory {directory}."
            )
        if not manifest["finished"]:
            _finish_run(directory, train())
        # Also for a finished run, whose command may have been killed just before this.
        _delete_checkpoints(directory)
    return read_manifest(directory, artifact_type)["result"]


def read_resumed_config(directory: Path) -> Json:
    """Return the config of the work that `resume` finds in `directory`, or `{}` if none."""
    if get_artifact_type(directory) != "run":
        return {}
    manifest = read_manifest(directory, "run", finished=False)
    return manifest["config"] if manifest["finished"] or _has_checkpoint(directory) else {}


def _has_checkpoint(directory: Path) -> bool:
    patterns = (CHECKPOINT_FILENAME, f"{COMPONENTS_DIRECTORY}/*/{CHECKPOINT_FILENAME}")
    return any(chain.from_iterable(map(directory.glob, patterns)))


@run_on_rank_zero
def _finish_run(directory: Path, metadata: Json) -> None:
    paths = sorted(set(directory.glob("*.safetensors")) - {directory / CHECKPOINT_FILENAME})
    mark_finished(directory, **metadata, files={path.name: record_file(path) for path in paths})


@run_on_rank_zero
def _delete_checkpoints(directory: Path) -> None:
    (directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)
    shutil.rmtree(directory / COMPONENTS_DIRECTORY, ignore_errors=True)
