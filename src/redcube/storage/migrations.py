"""Upgrade a manifest in memory, one format version at a time. Opening never rewrites a file.

A step uses literal keys and values only, so that later changes to the code cannot alter it.
"""

from collections.abc import Callable

from redcube.utils.types import Json

FORMAT_VERSION = 2


def upgrade_manifest(manifest: Json) -> None:
    """Bring `manifest` to `FORMAT_VERSION`, in place."""
    for version in range(manifest["format"], FORMAT_VERSION):
        MIGRATIONS[version](manifest)
        manifest["format"] = version + 1


def _upgrade_format_1(manifest: Json) -> None:
    if manifest["kind"] == "data" and manifest["finished"]:
        # Format 1 labeled every import that was not ShapeWorld as CLEVR.
        is_generic = "imported_from" in manifest["config"] and not manifest["schema"]
        if manifest.setdefault("world", "clevr") == "clevr" and is_generic:
            manifest["world"] = "generic"
    if manifest["kind"] == "run":
        _upgrade_format_1_run_config(manifest["config"])
        if manifest["finished"]:
            manifest["vocabulary"].setdefault("tokenizer_version", 1)


def _upgrade_format_1_run_config(config: Json) -> None:
    for key in ("recipe", "trained_with"):
        if config.get(key):
            added = {"max_grad_norm": None, "accumulation_steps": 1, "precision": "auto"}
            config[key] = added | config[key]
    if "world" in config:
        config["world"] = config["world"] or "clevr"
    if "init" in config:  # written by `train`
        config.setdefault("tokenizer_version", 1)
    if config.get("init"):
        _upgrade_format_1_run_config(config["init"])


MIGRATIONS: dict[int, Callable[[Json], None]] = {1: _upgrade_format_1}
