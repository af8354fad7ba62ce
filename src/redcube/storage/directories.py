"""Read a directory's manifest, and lock a directory for one writer."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from redcube.storage.atomic import get_scratch_paths, write_json
from redcube.storage.migrations import FORMAT_VERSION, upgrade_manifest
from redcube.storage.records import DamagedFileError, read_json, read_record, validate_record
from redcube.storage.schema import FINISHED_MANIFESTS, ArtifactType, Header
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

MANIFEST_FILENAME = "manifest.json"
LOCK_FILENAME = ".lock"
DERIVED_CONFIG_KEYS = ("world",)
"""Keys that follow from the others, and so do not show that the settings have changed."""


def get_artifact_type(directory: Path) -> ArtifactType | None:
    """Return what redcube wrote to `directory`, or None if it did not write it."""
    path = directory / MANIFEST_FILENAME
    manifest = read_json(path) if path.is_file() else None
    return manifest.get("kind") if isinstance(manifest, dict) and "redcube" in manifest else None


def read_manifest(directory: Path, artifact_type: ArtifactType, *, finished: bool = True) -> Json:
    """Return the validated manifest of `directory`, upgraded to the current format.

    Args:
        directory: A directory that redcube wrote.
        artifact_type: What the directory must hold.
        finished: Whether to refuse a directory whose command has not finished.
    """
    if not directory.exists():
        raise RedcubeError(f"There is no {artifact_type} directory at {directory}.")
    if (actual_type := get_artifact_type(directory)) != artifact_type:
        cause = f"it is a {actual_type} directory"
        if not actual_type:
            cause = f"it has no valid {MANIFEST_FILENAME}"
        raise RedcubeError(f"{directory} is not a redcube {artifact_type} directory: {cause}.")
    path = directory / MANIFEST_FILENAME
    manifest: Json = read_record(path)
    if isinstance(manifest["format"], int) and manifest["format"] > FORMAT_VERSION:
        raise RedcubeError(
            f"{directory} has format {manifest['format']}, written by redcube "
            f"{manifest['redcube']}. This version reads up to format {FORMAT_VERSION}: "
            "upgrade redcube."
        )
    validate_record(manifest, Header, path)
    try:
        upgrade_manifest(manifest)
    except (TypeError, AttributeError) as error:
        raise DamagedFileError(path, f"it does not fit its format ({error})") from None
    if manifest["finished"]:
        validate_record(manifest, FINISHED_MANIFESTS[artifact_type], path)
    elif finished:
        option = "" if artifact_type == "data" else " with --resume"
        raise RedcubeError(f"{directory} is unfinished. Repeat the command that made it{option}.")
    return manifest


def mark_finished(directory: Path, **metadata: object) -> None:
    """Add `metadata` to the manifest of the locked `directory`, and mark it as finished."""
    manifest = read_json(directory / MANIFEST_FILENAME)
    upgrade_manifest(manifest)
    write_json(directory / MANIFEST_FILENAME, manifest | metadata | {"finished": True})


@contextmanager
def lock_output_directory(
    directory: Path,
    artifact_type: ArtifactType,
    config: Json,
    *,
    resume: bool,
    may_replace: Callable[[set[str]], bool] = lambda changed_keys: False,
) -> Iterator[Json]:
    """Lock `directory` for writing, and yield its manifest.

    Args:
        directory: A new or empty directory or, with `resume`, one that has the same `config`.
        artifact_type: What the directory will hold.
        config: The resolved settings of the command.
        resume: Whether to accept existing work.
        may_replace: Given the config keys that differ, whether unfinished work may take `config`.
    """
    if not is_empty_directory(directory) and get_artifact_type(directory) != artifact_type:
        raise RedcubeError(f"{directory} already holds something else. Choose another --out.")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILENAME, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise RedcubeError(f"Another command is writing to {directory}.") from None
    try:
        stored = None
        if get_artifact_type(directory):
            stored = read_manifest(directory, artifact_type, finished=False)
        changed_keys = find_changed_keys(stored["config"], config) if stored else set()
        if stored is None or (not stored["finished"] and may_replace(changed_keys)):
            header = Header(
                kind=artifact_type,
                format=FORMAT_VERSION,
                redcube=version("redcube"),
                finished=False,
                config=config,
            )
            write_json(directory / MANIFEST_FILENAME, header)
        elif changed_keys:
            changes = _describe_changes(stored["config"], _round_trip(config), changed_keys)
            raise RedcubeError(
                f"{directory} was made with other settings ({changes}). Choose another --out."
            )
        elif not resume:
            raise RedcubeError(
                f"{directory} already exists. Add --resume, or choose another --out."
            )
        yield read_manifest(directory, artifact_type, finished=False)
    finally:
        lock.release()


def find_changed_keys(stored: Json, config: Json) -> set[str]:
    """Return the keys in which `config`, once stored, would differ from `stored`."""
    requested = _round_trip(config)
    keys = {*stored, *requested}.difference(DERIVED_CONFIG_KEYS)
    return {key for key in keys if stored.get(key) != requested.get(key)}


def is_finished(directory: Path) -> bool:
    has_manifest = bool(get_artifact_type(directory))
    return has_manifest and read_record(directory / MANIFEST_FILENAME)["finished"]


def is_empty_directory(directory: Path) -> bool:
    """Whether `directory` is absent, or holds only the lock files of a killed command."""
    if not directory.exists():
        return True
    ignored = {directory / LOCK_FILENAME, *get_scratch_paths(directory / MANIFEST_FILENAME)}
    return directory.is_dir() and all(entry in ignored for entry in directory.iterdir())


def _round_trip(config: Json) -> Json:
    return json.loads(json.dumps(config, default=os.fspath))


def _describe_changes(stored: Json, requested: Json, keys: set[str], prefix: str = "") -> str:
    """Name the innermost keys that differ, with both values."""
    changes = []
    for key in sorted(keys):
        old = stored.get(key)
        new = requested.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            inner_keys = {name for name in {*old, *new} if old.get(name) != new.get(name)}
            changes.append(_describe_changes(old, new, inner_keys, f"{prefix}{key}."))
        else:
            changes.append(f"{prefix}{key}: {old!r:.40} is stored, {new!r:.40} is requested")
    return "; ".join(changes)
