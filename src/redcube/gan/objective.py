"""StyleGAN2's objective: logistic loss, lazy R1 and path length penalties, and weight averaging."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from redcube.data.unlabeled import UnlabeledImages
from redcube.gan.networks import Discriminator, Generator
from redcube.runtime.device import autocast_context, copy_to_device
from redcube.training.trainer import Objective, Update

STYLE_MIXING_PROBABILITY = 0.9
PATH_LENGTH_WEIGHT = 2
PATH_LENGTH_EMA_RATE = 0.01
EMA_HALF_LIFE_IMAGES = 10_000
"""The half-life of the exponential moving average (EMA) of the generator's weights."""
EMA_RAMPUP_FRACTION = 0.05
"""Caps the half-life at this fraction of the elapsed steps, so the random initialization decays."""
MAX_MEAN_SAMPLE_IMAGES = 2_000
"""The maximum number of images from which the mean image is computed."""


@dataclass(frozen=True, kw_only=True)
class GanOptimizationConfig:
    """The hyperparameters of GAN training."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "rate": "learning_rate",
        "images": "batch_size",
        "r1": "r1_gamma",
        "r1_every": "r1_interval",
        "path_every": "path_length_interval",
    }

    learning_rate: float
    batch_size: int
    r1_gamma: float
    """The weight of the R1 penalty."""
    r1_interval: int
    """The number of steps between R1 penalty updates."""
    path_length_interval: int
    """The number of steps between path length penalty updates."""


class AdversarialObjective(Objective):
    """Trains both networks on `real`, whose images must have the size `generator.output_size`."""

    def __init__(
        self,
        generator: Generator,
        discriminator: Discriminator,
        real: UnlabeledImages,
        optimization: GanOptimizationConfig,
        steps: int,
    ) -> None:
        self.device = generator.constant.device
        stride = -(-len(real.rows) // MAX_MEAN_SAMPLE_IMAGES)
        mean_image = real.images[real.rows[::stride]].mean(axis=0)
        generator.mean_image.copy_(torch.tensor(mean_image).permute(2, 0, 1))
        self.generator = generator
        self.discriminator = discriminator
        self.ema_generator = deepcopy(generator).requires_grad_(False)
        self.real = real
        self.optimization = optimization
        self._create_generator_update, generator_optimizer = _build_lazy_adam(
            generator, optimization, optimization.path_length_interval
        )
        self._create_discriminator_update, discriminator_optimizer = _build_lazy_adam(
            discriminator, optimization, optimization.r1_interval
        )
        networks = {
            "generator": generator,
            "discriminator": discriminator,
            "average": self.ema_generator,
        }
        super().__init__(
            nn.ModuleDict(networks), [generator_optimizer, discriminator_optimizer], steps
        )
        self.extra_state["path_mean"] = torch.zeros(())

    def generate_updates(self, step: int, rng: np.random.Generator) -> Iterator[Update]:
        optimization = self.optimization
        pixels = self.real.images[self.real.sample(rng, optimization.batch_size)]
        real = self.generator.normalize_pixels(copy_to_device(pixels, self.device))
        # As in DisCo's code, both updates use the same fake images, saving a forward pass.
        with autocast_context(self.device):
            fake = self.generator(
                self.generator.sample_styles(optimization.batch_size, STYLE_MIXING_PROBABILITY)
            )
        real_logits, fake_logits = self._discriminate(torch.cat([real, fake.detach()])).chunk(2)
        yield self._create_discriminator_update(
            (F.softplus(-real_logits) + F.softplus(fake_logits)).mean()
        )
        if step % optimization.r1_interval == 0:
            penalty = (
                optimization.r1_gamma / 2 * compute_r1_penalty(self._discriminate, real).mean()
            )
            yield self._create_discriminator_update(penalty * optimization.r1_interval)
        self.discriminator.requires_grad_(False)
        fake_logits = self._discriminate(fake)
        self.discriminator.requires_grad_(True)
        yield self._create_generator_update(F.softplus(-fake_logits).mean())
        if step % optimization.path_length_interval == 0:
            yield self._create_generator_update(
                self._compute_path_length_penalty() * optimization.path_length_interval
            )
        self._update_ema(step)

    def _discriminate(self, images: Tensor) -> Tensor:
        with autocast_context(self.device):
            return self.discriminator(images)

    def _compute_path_length_penalty(self) -> Tensor:
        with autocast_context(self.device):
            styles = self.generator.sample_styles(
                self.optimization.batch_size // 2, STYLE_MIXING_PROBABILITY
            )
            images = self.generator(styles)
        lengths = compute_path_lengths(images, styles, torch.randn_like(images))
        mean = self.extra_state["path_mean"].to(self.device)
        self.extra_state["path_mean"] = mean.lerp(lengths.detach().mean(), PATH_LENGTH_EMA_RATE)
        return PATH_LENGTH_WEIGHT * (lengths - self.extra_state["path_mean"]).square().mean()

    def _update_ema(self, step: int) -> None:
        half_life = min(
            EMA_HALF_LIFE_IMAGES / self.optimization.batch_size, EMA_RAMPUP_FRACTION * (step + 1)
        )
        update_ema = get_ema_multi_avg_fn(decay=0.5 ** (1 / half_life))
        update_ema(list(self.ema_generator.parameters()), list(self.generator.parameters()), None)


def compute_r1_penalty(discriminate: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return the squared norm of the gradient of `discriminate` at each of `images`: [images]."""
    images = images.detach().requires_grad_()
    (gradients,) = torch.autograd.grad(discriminate(images).sum(), images, create_graph=True)
    return gradients.square().sum(dim=(1, 2, 3))


def compute_path_lengths(images: Tensor, styles: Tensor, direction: Tensor) -> Tensor:
    """Return the norm of the gradient of `images * direction` with respect to `styles`: [images].

    Args:
        images: The generator's output for `styles`: [images, 3, height, width].
        styles: The style vectors: [images, style inputs, latent_dim].
        direction: Random noise with the shape of `images`.
    """
    projection = (images * direction).sum() / images[0, 0].numel() ** 0.5
    (gradients,) = torch.autograd.grad(projection, styles, create_graph=True)
    return gradients.float().square().sum(dim=2).mean(dim=1).sqrt()


def _build_lazy_adam(
    network: nn.Module, optimization: GanOptimizationConfig, penalty_interval: int
) -> tuple[Callable[[Tensor], Update], Optimizer]:
    """Return a function that wraps a loss in an `Update`, and the Adam optimizer that it uses.

    The learning rate and beta2 are corrected for the extra step in every `penalty_interval`.
    """
    correction = penalty_interval / (penalty_interval + 1)
    adam = torch.optim.Adam(network.parameters(), betas=(0.0, 0.99**correction), fused=True)
    return lambda loss: Update(loss, [adam], optimization.learning_rate * correction), adam
