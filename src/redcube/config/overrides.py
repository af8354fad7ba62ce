"""Apply a user's settings, from keywords, TOML files or `KEY=VALUE` words, to typed configs."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec

from redcube.utils.errors import RedcubeError, make_unknown_name_error

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str | os.PathLike[str]]
"""The `config` option: a mapping, a TOML file, or a list of TOML files and `KEY=VALUE` words."""
ConfigT = TypeVar("ConfigT")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, with its top-level keys in lowercase."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RedcubeError(f"Cannot read {path}: {error}") from None
    return {key.lower(): value for key, value in settings.items()}


def collect_overrides(
    config: ConfigSource | None, config_types: Sequence[Any], **keywords: object
) -> dict[str, Any]:
    """Merge `config` with the `keywords` that are not None, which take precedence.

    Raises:
        RedcubeError: If a key is a field of none of the dataclasses `config_types`.
    """
    overrides: dict[str, Any] = {}
    for item in config if isinstance(config, list | tuple) else [config or {}]:
        overrides |= _read_source(item)
    overrides |= {key: value for key, value in keywords.items() if value is not None}
    valid_keys = [field.name for config_type in config_types for field in fields(config_type)]
    for key in overrides:
        if key not in valid_keys:
            raise make_unknown_name_error("config key", key, valid_keys)
    return overrides


def apply_overrides(config: ConfigT, overrides: Mapping[str, Any]) -> ConfigT:
    """Return the dataclass `config` with those `overrides` that name its fields, validated."""
    dataclass_config: Any = config
    field_types = get_type_hints(type(config), include_extras=True)
    changes = {}
    for name in (field.name for field in fields(dataclass_config) if field.name in overrides):
        try:
            changes[name] = msgspec.convert(overrides[name], field_types[name], strict=False)
        except msgspec.ValidationError as error:
            raise RedcubeError(f"Invalid {name} {overrides[name]!r}: {error}.") from None
    return replace(dataclass_config, **changes)


def _read_source(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    key, separator, value = os.fspath(source).partition("=")
    if not (separator and key.isidentifier()) or Path(source).is_file():
        return read_toml(Path(source))
    try:
        return tomllib.loads(f"{key} = {value}")
    except tomllib.TOMLDecodeError:
        return {key: value}  # a string without quotes
