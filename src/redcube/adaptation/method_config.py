"""Resolve a method's hyperparameters, and store them in the manifest."""

from dataclasses import fields
from typing import Any

import msgspec

from redcube.config.training import OptimizationConfig
from redcube.storage.directories import find_changed_keys
from redcube.utils.types import Json

OPTIMIZATION_FIELDS = frozenset(field.name for field in fields(OptimizationConfig))


def get_optimization_defaults(config: Any) -> dict[str, Any]:
    """Return the fields of the method's `config` that set fields of `OptimizationConfig`."""
    names = [field.name for field in fields(config) if field.name in OPTIMIZATION_FIELDS]
    return {name: getattr(config, name) for name in names}


def encode_method_config(config: Any) -> Json:
    """Return the stored form of `config`, without the fields that the key `recipe` stores."""
    default_keys = {field.name: field.name for field in fields(config)}
    return {
        key: msgspec.json.decode(msgspec.json.encode(getattr(config, name)))
        for key, name in getattr(config, "STORED_KEYS", default_keys).items()
        if name not in OPTIMIZATION_FIELDS
    }


def build_method_config_entry(config: Any, resumed_config: Json) -> Json:
    """Return the `method_config` entry of a manifest's `config`.

    An absent `method_config`, or an absent key in it, means the default. If `resumed_config` is
    equivalent to `config` under that rule, its entry is returned, so that the run can resume.

    Args:
        config: An instance of the method's `Config`.
        resumed_config: The stored config of the run in the output directory, or `{}` if none.
    """
    requested = encode_method_config(config)
    stored = encode_method_config(type(config)()) | resumed_config.get("method_config", {})
    if resumed_config and not find_changed_keys(stored, requested):
        return {key: value for key, value in resumed_config.items() if key == "method_config"}
    return {"method_config": requested}
