"""The convolutional stems of FiLM and its two baselines, for each world and model size."""

from typing import NamedTuple

from torch import nn

from redcube.models.config import ModelConfig
from redcube.models.layers.common import ConvSpec, build_stem
from redcube.models.layers.resnet import build_compact_resnet_stem, build_resnet_stem


class StemConfig(NamedTuple):
    layers: tuple[ConvSpec, ...]
    is_published: bool
    edge_channel: bool = False

    @property
    def out_channels(self) -> int:
        return self.layers[-1].channels

    def build(self, model_config: ModelConfig) -> nn.Sequential:
        """Build the stem. If the config has an encoder, a ResNet replaces `layers`."""
        if not model_config.encoder:
            # Batch norm cancels the biases, but the published networks include them.
            return build_stem(self.layers, edge_channel=self.edge_channel, bias=self.is_published)
        if self.is_published:
            return build_resnet_stem(
                model_config.encoder, (ConvSpec(self.out_channels),), append_coordinates=True
            )
        return build_compact_resnet_stem(model_config.encoder, self.out_channels)


CLEVR_COMPACT = StemConfig(
    (ConvSpec(16, stride=2), ConvSpec(32, pool_size=2), ConvSpec(64, pool_size=3), ConvSpec(64)),
    is_published=False,
    edge_channel=True,
)
CLEVR_PAPER = StemConfig((ConvSpec(128, kernel_size=4, stride=2),) * 4, is_published=True)
SHAPEWORLD_COMPACT = StemConfig(
    (
        ConvSpec(16, kernel_size=4, stride=2),
        ConvSpec(32, pool_size=2),
        ConvSpec(48, pool_size=2),
        ConvSpec(48),
    ),
    is_published=False,
    edge_channel=True,
)
SHAPEWORLD_PAPER = StemConfig(
    (ConvSpec(128), ConvSpec(128), ConvSpec(128, stride=2)) * 2, is_published=True
)
