"""StyleGAN2 (Karras et al., 2020): the skip generator and the residual discriminator.

Differences from the paper: the initial grid has the image's aspect ratio, and both networks operate
on the difference from the mean image. The compact config also generates a smaller image, with
several pixels per grid cell (pixel shuffle).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.data.images import MAX_SIDE, Size
from redcube.gan.layers import (
    ACTIVATION_GAIN,
    LEAKY_RELU_SLOPE,
    EqualizedConv,
    EqualizedLinear,
    ModulatedConv,
    StyledConv,
    append_minibatch_stddev,
)

MIN_INITIAL_GRID_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class StyleGanConfig:
    """The architecture of the generator and the discriminator."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "latent": "latent_dim",
        "mapping_layers": "mapping_layers",
        "mapping_pace": "mapping_lr_multiplier",
        "widths": "channels",
        "taps": "filter_taps",
        "patch": "patch_size",
        "most_pixels": "max_pixels",
        "unit": "pixel_scale",
    }

    latent_dim: int
    """The dimension of z and w."""
    mapping_layers: int
    mapping_lr_multiplier: float
    """The learning-rate multiplier of the mapping network."""
    channels: tuple[int, ...]
    """The channels at each resolution, lowest first. Further resolutions repeat the last value."""
    filter_taps: tuple[int, ...]
    """The coefficients of the low-pass resampling filter."""
    patch_size: int
    """The height and width, in pixels, of one cell of the highest-resolution grid."""
    max_pixels: int
    """The image size is halved until its pixel count is at most this value."""
    pixel_scale: float
    """The difference from the mean image, on the 0-255 scale, that is normalized to 1."""

    def compute_layout(self, image_size: Size) -> "Layout":
        """Compute the grids and channels of the networks for `image_size` (width, height)."""
        width, height = (side / self.patch_size for side in image_size)
        while width * height * self.patch_size**2 > self.max_pixels:
            width /= 2
            height /= 2
        upsample_count = max(0, math.floor(math.log2(min(width, height) / MIN_INITIAL_GRID_SIZE)))
        columns, rows = (math.ceil(side / 2**upsample_count) for side in (width, height))
        cell_size = self.patch_size * 2**upsample_count
        channels = [
            self.channels[min(level, len(self.channels) - 1)] for level in range(upsample_count + 1)
        ]
        return Layout((rows, columns), channels, (columns * cell_size, rows * cell_size))


@dataclass(frozen=True)
class Layout:
    initial_grid: tuple[int, int]  # rows, columns
    channels: list[int]
    output_size: Size
    """The size of the generator's output and of the discriminator's input."""


COMPACT = StyleGanConfig(
    latent_dim=64,
    mapping_layers=2,
    mapping_lr_multiplier=0.1,
    channels=(64, 48, 32),
    filter_taps=(1, 1),
    patch_size=2,
    max_pixels=64 * 64,
    pixel_scale=48,
)
PAPER = StyleGanConfig(
    latent_dim=512,
    mapping_layers=8,
    mapping_lr_multiplier=0.01,
    channels=(512, 512, 512, 512, 512, 256, 128, 64, 32),
    filter_taps=(1, 3, 3, 1),
    patch_size=1,
    max_pixels=MAX_SIDE**2,
    pixel_scale=127.5,
)


class Generator(nn.Module):
    mean_image: Tensor

    def __init__(self, config: StyleGanConfig, image_size: Size) -> None:
        super().__init__()
        layout = config.compute_layout(image_size)
        latent_dim = config.latent_dim
        self.config = config
        self.output_size = layout.output_size
        self.mapping = nn.Sequential()
        for _ in range(config.mapping_layers):
            self.mapping.append(
                EqualizedLinear(
                    latent_dim,
                    latent_dim,
                    lr_multiplier=config.mapping_lr_multiplier,
                    gain=ACTIVATION_GAIN,
                )
            )
            self.mapping.append(nn.LeakyReLU(LEAKY_RELU_SLOPE))
        channels = layout.channels[0]
        self.constant = nn.Parameter(torch.randn(1, *layout.initial_grid, channels))
        self.convs = nn.ModuleList([StyledConv(channels, channels, latent_dim)])
        for in_channels, out_channels in pairwise(layout.channels):
            self.convs.append(StyledConv(in_channels, out_channels, latent_dim, config.filter_taps))
            self.convs.append(StyledConv(out_channels, out_channels, latent_dim))
        self.to_rgb = nn.ModuleList(
            ModulatedConv(in_channels, 3 * config.patch_size**2, 1, latent_dim)
            for in_channels in layout.channels
        )
        self.register_buffer("mean_image", torch.zeros(3, *layout.output_size[::-1]))

    def sample_styles(self, count: int, mixing_probability: float = 0) -> Tensor:
        """Sample style vectors w: [count, style inputs, latent_dim].

        With probability `mixing_probability`, a sample switches to a second w at a random layer.
        """
        device = self.constant.device
        style_count = len(self.convs) + 1
        z = torch.randn(count, 2, self.config.latent_dim, device=device)
        first, second = self.mapping(F.rms_norm(z, z.shape[2:])).split(1, dim=1)
        crossover = torch.randint(1, style_count, (count, 1, 1), device=device)
        is_mixed = torch.rand(count, 1, 1, device=device) < mixing_probability
        is_after_crossover = torch.arange(style_count, device=device)[:, None] >= crossover
        return torch.where(is_mixed & is_after_crossover, second, first)

    def forward(self, styles: Tensor) -> Tensor:
        """Generate normalized differences from the mean image: [images, 3, height, width]."""
        w = styles.unbind(dim=1)
        x = self.constant.to(styles.dtype).expand(len(styles), -1, -1, -1).permute(0, 3, 1, 2)
        rgb_outputs = []
        for index, conv in enumerate(self.convs):
            x = conv(x, w[index])
            if index % 2 == 0:
                rgb_outputs.append(self.to_rgb[index // 2](x, w[index + 1]))
        image, *higher_resolutions = (
            F.pixel_shuffle(rgb.float(), self.config.patch_size) for rgb in rgb_outputs
        )
        for rgb in higher_resolutions:  # bilinear 2× upsampling equals the filter [1, 3, 3, 1]
            image = F.interpolate(image, scale_factor=2, mode="bilinear") + rgb
        return image

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Normalize uint8 `pixels` [images, height, width, 3] to the format of `forward`."""
        return (pixels.permute(0, 3, 1, 2) - self.mean_image) / self.config.pixel_scale

    def denormalize_images(self, images: Tensor) -> Tensor:
        """Convert the output of `forward` to uint8 [images, height, width, 3]."""
        pixels = images * self.config.pixel_scale + self.mean_image
        return pixels.round().clamp(0, 255).byte().permute(0, 2, 3, 1)


class Discriminator(nn.Module):
    def __init__(self, config: StyleGanConfig, image_size: Size) -> None:
        super().__init__()
        layout = config.compute_layout(image_size)
        self.patch_size = config.patch_size
        final_channels = layout.channels[0]
        self.from_rgb = EqualizedConv(3 * config.patch_size**2, layout.channels[-1], 1)
        self.blocks = nn.Sequential(
            *(
                _ResidualBlock(in_channels, out_channels, config.filter_taps)
                for in_channels, out_channels in pairwise(layout.channels[::-1])
            )
        )
        self.last_conv = EqualizedConv(final_channels + 1, final_channels, 3)
        self.head = nn.Sequential(
            EqualizedLinear(
                final_channels * math.prod(layout.initial_grid),
                final_channels,
                gain=ACTIVATION_GAIN,
            ),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            EqualizedLinear(final_channels, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the logit that each image is real: [images]."""
        x = F.pixel_unshuffle(images, self.patch_size).contiguous(memory_format=torch.channels_last)
        x = self.last_conv(append_minibatch_stddev(self.blocks(self.from_rgb(x))))
        return self.head(x.permute(0, 2, 3, 1).flatten(1)).squeeze(1).float()


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, filter_taps: tuple[int, ...]) -> None:
        super().__init__()
        self.conv = EqualizedConv(in_channels, in_channels, 3)
        self.down = EqualizedConv(in_channels, out_channels, 3, filter_taps)
        self.skip = EqualizedConv(in_channels, out_channels, 1, filter_taps, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.conv(x), math.sqrt(0.5)) + self.skip(x, math.sqrt(0.5))
