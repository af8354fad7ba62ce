"""What a model declares, so that training and inference need no knowledge of its class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from redcube.config.training import TrainingDefaults
from redcube.models.config import ModelConfig
from redcube.utils.errors import RedcubeError, get_registered


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model that commands can build by name. Register one with `redcube.register_model`."""

    name: str
    build: Callable[[ModelConfig, str], nn.Module]
    """Maps the model config and a size, such as `compact`, to a module with random weights."""
    defaults: Mapping[tuple[str, str], TrainingDefaults]
    """By preset family and size. Its keys are the families and sizes that the model supports."""
    requires_programs: bool = False
    """Whether the model executes programs, and so needs them in training."""
    requires_attributes: bool = False
    """Whether the training programs must name attributes."""
    supports_encoder: bool = False
    """Whether `build` uses the pre-trained encoder in its config."""

    @property
    def preset_families(self) -> set[str]:
        return {family for family, _ in self.defaults}

    def get_defaults(self, preset_family: str, size: str) -> TrainingDefaults:
        """Raise RedcubeError if the model does not support `preset_family` or `size`."""
        sizes = {key[1]: value for key, value in self.defaults.items() if key[0] == preset_family}
        if not sizes:
            raise RedcubeError(
                f"The model {self.name} is for data with {' or '.join(self.preset_families)}, "
                f"and this data has {preset_family}. film takes any."
            )
        return get_registered("model size", size, sizes)
