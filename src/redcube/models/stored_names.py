"""Keep the keys of stored weights fixed when a module's attributes are renamed."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn


def register_stored_names(module: nn.Module, /, **stored_names: str) -> None:
    """Make `state_dict` and `load_state_dict` use `stored_names[attribute]` for each attribute."""
    attribute_names = {stored: attribute for attribute, stored in stored_names.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_names))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_names: Mapping[str, str], module: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    renamed = {}
    for key in [key for key in state if key.startswith(prefix)]:
        name, separator, rest = key.removeprefix(prefix).partition(".")
        renamed[f"{prefix}{new_names.get(name, name)}{separator}{rest}"] = state.pop(key)
    state.update(renamed)
