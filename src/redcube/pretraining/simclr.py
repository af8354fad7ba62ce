"""SimCLR (Chen et al., 2020): contrastive learning on two random views of each image.

The views make the stem invariant to color and to horizontal flips, although questions ask about
color and about left and right.
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from numpy.typing import NDArray
from torch import Tensor, nn

from redcube.config.training import COMPACT_OPTIMIZATION, OptimizationConfig
from redcube.pretraining.base import PretextObjective
from redcube.runtime.device import autocast_context, copy_to_device

PROJECTION_DIM = 64
TEMPERATURE = 0.5
MIN_CROP_AREA = 0.08
MAX_CROP_ASPECT_RATIO = 4 / 3
JITTER_STRENGTH = 0.8
HUE_JITTER_STRENGTH = 0.2
JITTER_PROBABILITY = 0.8
GRAYSCALE_PROBABILITY = 0.2


class Simclr(PretextObjective):
    PAPER_OPTIMIZATION = OptimizationConfig(
        optimizer="adam",
        learning_rate=3e-4,
        weight_decay=0,
        use_lr_schedule=False,
        batch_size=128,
        max_questions_per_image=0,
    )
    COMPACT_OPTIMIZATION = replace(COMPACT_OPTIMIZATION, max_questions_per_image=0)
    COMPACT_STEPS = 400
    SUPERVISION = "unlabelled images (SimCLR, with its views)"

    def build_head(self, input_shape: torch.Size, feature_shape: torch.Size) -> nn.Module:
        channels = feature_shape[0]
        return nn.Sequential(
            nn.Linear(channels, channels, bias=False),
            nn.ReLU(),
            nn.Linear(channels, PROJECTION_DIM, bias=False),
        )

    def compute_loss(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        views = sample_views(torch.cat([images, images]), rng)
        # `encode` bypasses the feature cache, since random views never repeat.
        inputs = self.resnet.encode(views) if self.resnet else views
        with autocast_context(images.device):
            features = self.layers(inputs)
        return compute_nt_xent_loss(self.head(features.float().mean((2, 3))))


def compute_nt_xent_loss(projections: Tensor) -> Tensor:
    """Return the NT-Xent loss of `projections` [2n, dim]. Rows i and n + i are a positive pair."""
    normalized = F.normalize(projections, dim=1)
    rows = torch.arange(len(normalized), device=normalized.device)
    logits = (normalized @ normalized.T / TEMPERATURE).masked_fill(
        rows[:, None] == rows, -torch.inf
    )
    return F.cross_entropy(logits, rows.roll(len(rows) // 2))


def sample_views(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomly crop, flip, color-jitter and desaturate each of `images` [n, 3, height, width]."""
    views = crop_and_flip(images, rng).contiguous()  # color operations are faster channels-first
    jitter_indices = np.flatnonzero(rng.random(len(views)) < JITTER_PROBABILITY)
    views[jitter_indices] = _jitter_colors(views[jitter_indices], rng)
    grayscale_indices = np.flatnonzero(rng.random(len(views)) < GRAYSCALE_PROBABILITY)
    views[grayscale_indices] = _convert_to_grayscale(views[grayscale_indices])
    return views.contiguous(memory_format=torch.channels_last)


def crop_and_flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Resize a random crop of each image to full size and randomly flip it horizontally.

    A crop that exceeds the image is resampled.
    """
    crop_sizes = np.full((len(images), 2), np.inf)
    while (too_large := crop_sizes.max(axis=1) > 1).any():
        count = too_large.sum()
        area = rng.uniform(MIN_CROP_AREA, 1, (count, 1))
        aspect_ratio = np.exp(rng.uniform(-1, 1, (count, 1)) * math.log(MAX_CROP_ASPECT_RATIO))
        crop_sizes[too_large] = np.sqrt(area * aspect_ratio ** [1, -1])
    centers = rng.uniform(crop_sizes - 1, 1 - crop_sizes)
    crop_sizes[:, 0] *= rng.choice([-1, 1], len(images))
    affine = np.concatenate([crop_sizes[..., None] * np.eye(2), centers[..., None]], axis=2)
    grid = F.affine_grid(
        copy_to_device(affine, images.device, images.dtype), list(images.shape), False
    )
    return F.grid_sample(images, grid, "bilinear", "border", False)


def rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add `turns` [n, 1, 1, 1] to the HSV hue of `images` [n, 3, height, width]. 1 is 360°."""
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    green_or_blue_hue = torch.where(
        value == green, blue - red + 2 * chroma, red - green + 4 * chroma
    )
    hue_sextants = (
        torch.where(value == red, green - blue, green_or_blue_hue) / (chroma + 1e-8) + 6 * turns
    )
    # A channel equals `value` within 1/6 turn of its primary hue, and is minimal beyond 2/6 turn.
    hue_distance = hue_sextants - images.new_tensor([0, 2, 4])[:, None, None]
    hue_distance -= (hue_distance / 6).round_().mul_(6)
    return value - hue_distance.abs_().sub_(1).clamp_(0, 1).mul_(chroma)


def _jitter_colors(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomize brightness, contrast, saturation and hue, in one random order per batch."""

    def convert_to_tensor(values: NDArray[np.float64]) -> Tensor:
        return copy_to_device(values, images.device, images.dtype).view(-1, 1, 1, 1)

    for adjustment in rng.permutation(["brightness", "contrast", "saturation", "hue"]):
        if adjustment == "hue":
            images = rotate_hue(
                images,
                convert_to_tensor(
                    rng.uniform(-HUE_JITTER_STRENGTH, HUE_JITTER_STRENGTH, len(images))
                ),
            )
            continue
        factor = convert_to_tensor(
            rng.uniform(1 - JITTER_STRENGTH, 1 + JITTER_STRENGTH, len(images))
        )
        if adjustment == "brightness":
            images = images * factor
        else:
            gray = _convert_to_grayscale(images)
            neutral = gray.mean((2, 3), keepdim=True) if adjustment == "contrast" else gray
            images = (images * factor).add_(neutral * (1 - factor))
        images.clamp_(0, 1)
    return images


def _convert_to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
