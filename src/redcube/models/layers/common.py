"""Layers that several models share."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.models.base import Batch
from redcube.models.layers.recurrent import Gru
from redcube.models.stored_names import register_stored_names
from redcube.runtime.device import copy_to_device


class QuestionEncoder(nn.Module):
    """Encodes each question as an RNN's hidden state at its last word: [questions, hidden_dim]."""

    def __init__(
        self,
        vocabulary_size: int,
        embedding_dim: int,
        hidden_dim: int,
        rnn_class: Callable[..., nn.Module] = Gru,
        layer_count: int = 1,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, embedding_dim)
        self.rnn = rnn_class(embedding_dim, hidden_dim, layer_count, batch_first=True)
        register_stored_names(self, embedding="embed", rnn="gru")

    def forward(self, batch: Batch) -> Tensor:
        # Encode each distinct question once, even if it occurs with many images.
        rows = {question: row for row, question in enumerate(batch.questions)}
        unique_indices = {question: index for index, question in enumerate(rows)}
        tokens = batch.tokens.index_select(
            0, copy_to_device(list(rows.values()), batch.tokens.device)
        )
        states, _ = self.rnn(self.embedding(tokens))
        inverse = copy_to_device(
            [unique_indices[question] for question in batch.questions], tokens.device
        )
        return gather_final_states(states, tokens.count_nonzero(dim=1)).index_select(0, inverse)


def gather_final_states(states: Tensor, lengths: Tensor) -> Tensor:
    """Select step `lengths - 1` of `states` [sequences, steps, dim]: [sequences, dim]."""
    return states[torch.arange(len(states), device=states.device), lengths - 1]


class FreezableModule(nn.Module):
    """A submodule that is trained separately. While frozen, it stays in evaluation mode."""

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen)


class ConvSpec(NamedTuple):
    """A stem convolution with `channels` output channels, max-pooled if `pool_size` > 1."""

    channels: int
    kernel_size: int = 3
    stride: int = 1
    padding: int = 1
    pool_size: int = 1


class EdgeChannel(nn.Module):
    """Centers the RGB channels and appends a saturating edge magnitude (Roberts cross).

    Weak and strong edges get similar values. The channel is therefore almost independent of an
    object's color, which makes shape much faster to learn.
    """

    HALF_SATURATION = 0.02  # the gradient magnitude at which the channel is half its maximum

    def forward(self, images: Tensor) -> Tensor:
        diagonal = images[..., 1:, 1:] - images[..., :-1, :-1]
        antidiagonal = images[..., 1:, :-1] - images[..., :-1, 1:]
        red, green, blue = (diagonal * diagonal).addcmul_(antidiagonal, antidiagonal).unbind(dim=1)
        magnitude = (red + green).add_(blue).sqrt_()
        edges = F.pad(magnitude / (magnitude + self.HALF_SATURATION) / 2, (1, 0, 1, 0))
        return torch.stack([*(images - 0.5).unbind(dim=1), edges], dim=-1).permute(0, 3, 1, 2)


def build_stem(
    layers: tuple[ConvSpec, ...],
    *,
    in_channels: int = 3,
    edge_channel: bool = False,
    bias: bool = False,
    batch_norm: bool = True,
) -> nn.Sequential:
    """Build a stack of convolutions, each followed by optional pooling and batch norm, and ReLU.

    Args:
        layers: The convolutions, in order.
        in_channels: The number of input channels.
        edge_channel: Whether to start with an `EdgeChannel`, which requires RGB input.
        bias: Whether the convolutions have biases.
        batch_norm: Whether to apply batch norm.
    """
    modules: list[nn.Module] = []
    if edge_channel:
        modules.append(EdgeChannel())
        in_channels += 1
    for layer in layers:
        modules.append(
            nn.Conv2d(
                in_channels,
                layer.channels,
                layer.kernel_size,
                layer.stride,
                layer.padding,
                bias=bias,
            )
        )
        if layer.pool_size > 1:
            modules.append(nn.MaxPool2d(layer.pool_size, ceil_mode=True))
        if batch_norm:
            modules.append(nn.BatchNorm2d(layer.channels))
        modules.append(nn.ReLU(inplace=True))
        in_channels = layer.channels
    return nn.Sequential(*modules)


def create_coordinate_grid(features: Tensor) -> Tensor:
    """Return the x and y in [-1, 1] of each position of `features`: [batch, 2, height, width]."""
    rows, columns = (torch.linspace(-1, 1, n, device=features.device) for n in features.shape[2:])
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).to(features.dtype)
    return grid.repeat(len(features), 1, 1, 1).permute(0, 3, 1, 2)


class AppendCoordinates(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, create_coordinate_grid(features)], dim=1)


def select_top_k_positions(
    features: Tensor, coordinates: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Select the `count` positions whose squared feature norm is largest relative to neighbors.

    Args:
        features: [images, channels, height, width].
        coordinates: [images, 2, height, width].
        count: The number of positions; all are selected if there are fewer.

    Returns:
        The selected features [images, channels, count, 1] and coordinates [images, 2, count, 1].
    """
    energy = features.detach().float().square().sum(dim=1, keepdim=True)
    # Without local normalization, a large bright object would displace a small dark one.
    normalizer = F.max_pool2d(energy, 3, stride=1, padding=1) + energy.mean((2, 3), keepdim=True)
    scores = (energy / (normalizer + 1e-8)).flatten(1)
    top_indices = scores.topk(min(count, scores.shape[1]), sorted=False).indices
    image_indices = torch.arange(len(features), device=features.device)[:, None]

    def gather_positions(dense: Tensor) -> Tensor:
        selected = dense.permute(0, 2, 3, 1).flatten(1, 2)[image_indices, top_indices]
        return selected[:, :, None].permute(0, 3, 1, 2)

    return gather_positions(features), gather_positions(coordinates)


def global_max_pool(features: Tensor) -> Tensor:
    """Return each channel's maximum over all positions: [batch, channels]."""
    return F.adaptive_max_pool2d(features, 1).flatten(1)


def expand_to_questions(features: Tensor, batch: Batch) -> Tensor:
    """Repeat each image's `features` for its questions, in channels-last memory format."""
    channels_last = features.permute(0, 2, 3, 1)
    # The backward pass of `index_select` is faster on flattened rows.
    rows = channels_last.flatten(1).index_select(0, batch.image_index)
    return rows.view(-1, *channels_last.shape[1:]).permute(0, 3, 1, 2)
