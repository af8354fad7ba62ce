"""A variational autoencoder (Kingma and Welling, 2014) whose encoder begins with a model's stem.

The loss and the latent size are those of the PyTorch-VAE code that DisCo cites. The decoder is
narrower, and ends without a tanh, since a ResNet's features are unbounded.
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.config.training import OptimizationConfig
from redcube.models.layers.common import ConvSpec, build_stem
from redcube.pretraining.base import PretextObjective
from redcube.runtime.device import autocast_context, copy_to_device

LATENT_DIM = 128
KL_WEIGHT = 0.00025
HIDDEN_CHANNELS = 32
MIN_DECODER_CHANNELS = 16
MAX_GRID_SIZE = 9
"""The maximum height and width of the feature maps directly before and after the latent vector."""


class Vae(PretextObjective):
    PAPER_OPTIMIZATION = OptimizationConfig(
        optimizer="adam",
        learning_rate=5e-3,
        weight_decay=0,
        use_lr_schedule=True,
        batch_size=64,
        max_questions_per_image=0,
    )
    COMPACT_OPTIMIZATION = replace(PAPER_OPTIMIZATION, learning_rate=3e-3, batch_size=16)
    COMPACT_STEPS = 1_000
    SUPERVISION = "unlabelled images (VAE)"

    def build_head(self, input_shape: torch.Size, feature_shape: torch.Size) -> nn.Module:
        return Bottleneck(feature_shape, input_shape)

    def compute_loss(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        inputs = self.compute_inputs(images)
        noise = copy_to_device(
            rng.standard_normal((len(images), LATENT_DIM), np.float32), images.device
        )
        with autocast_context(images.device):
            reconstruction, mean, log_variance = self.head(self.layers(inputs), noise)
        return compute_vae_loss(
            reconstruction, inputs if self.resnet else 2 * images - 1, mean, log_variance
        )


def compute_vae_loss(
    reconstruction: Tensor, target: Tensor, mean: Tensor, log_variance: Tensor
) -> Tensor:
    """Return the mean squared error plus the weighted KL divergence from a standard normal.

    `mean` and `log_variance` [images, latent_dim] are the parameters of the posterior.
    """
    kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean() / 2
    return F.mse_loss(reconstruction, target) + KL_WEIGHT * kl_divergence


class Bottleneck(nn.Module):
    """Encodes the stem's features as a latent vector, and decodes that to `target_shape`."""

    def __init__(self, feature_shape: torch.Size, target_shape: torch.Size) -> None:
        super().__init__()
        self.target_shape = target_shape
        downsample_count, grid = _compute_downsampling(feature_shape)
        self.encode = nn.Sequential(
            build_stem(
                (ConvSpec(HIDDEN_CHANNELS, stride=2),) * downsample_count,
                in_channels=feature_shape[0],
            ),
            nn.Flatten(),
            nn.Linear(HIDDEN_CHANNELS * math.prod(grid), 2 * LATENT_DIM),
        )
        upsample_count, grid = _compute_downsampling(target_shape)
        channels = [
            max(MIN_DECODER_CHANNELS, 2 * HIDDEN_CHANNELS >> level)
            for level in range(upsample_count)
        ]
        self.decode = nn.Sequential(
            nn.Linear(LATENT_DIM, channels[0] * math.prod(grid)),
            nn.Unflatten(1, (channels[0], *grid)),
        )
        for in_channels, out_channels in zip(
            channels, [*channels[1:], target_shape[0]], strict=True
        ):
            # Sub-pixel convolution: 4× the channels, rearranged into 2×2 pixel blocks.
            upsample = nn.Conv2d(in_channels, 4 * out_channels, 3, padding=1), nn.PixelShuffle(2)
            self.decode.extend([nn.BatchNorm2d(in_channels), nn.LeakyReLU(), *upsample])

    def forward(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the reconstruction, and the mean and log-variance of the latent vector."""
        mean, log_variance = self.encode(features).float().chunk(2, dim=1)
        reconstruction = self.decode(mean + noise * (log_variance / 2).exp())
        return (
            reconstruction[..., : self.target_shape[1], : self.target_shape[2]].float(),
            mean,
            log_variance,
        )


def _compute_downsampling(shape: torch.Size) -> tuple[int, list[int]]:
    """Return the number of 2× downsamplings (at least 1) to MAX_GRID_SIZE, and the final size."""
    downsample_count = max(1, math.ceil(math.log2(max(shape[1:]) / MAX_GRID_SIZE)))
    return downsample_count, [math.ceil(side / 2**downsample_count) for side in shape[1:]]
