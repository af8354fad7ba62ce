"""FiLM (Perez et al., 2018): the question scales and shifts the channels of a convolutional net.

`PAPER` is the published network, on pixels or on ResNet features. `COMPACT` is designed for a CPU.
It has fewer channels, and it processes only the stem's most active positions, since most of an
image is background. Those positions do not form a grid, so its blocks use 1×1 convolutions, and
`DirectionalContext` replaces the 3×3 ones. On ShapeWorld, where FiLM itself is under study, the
compact config differs from the published one only by smaller dimensions and a lower resolution.

Everything before the first modulation is computed once per image, not once per question.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.config.training import FILM_DEFAULTS
from redcube.models.base import Batch
from redcube.models.config import ModelConfig
from redcube.models.layers import stems
from redcube.models.layers.common import (
    QuestionEncoder,
    create_coordinate_grid,
    expand_to_questions,
    global_max_pool,
    select_top_k_positions,
)
from redcube.models.spec import ModelSpec
from redcube.models.stored_names import register_stored_names

POSITIONS_PER_OBJECT = 7
MIN_POSITIONS = 16
MAX_POSITIONS = 96


@dataclass(frozen=True, kw_only=True)
class FilmConfig:
    stem: stems.StemConfig
    embedding_dim: int
    gru_dim: int
    block_count: int
    sparse: bool
    """Whether the blocks process only the most active positions."""
    projection_dim: int
    classifier_dim: int


COMPACT = FilmConfig(
    stem=stems.CLEVR_COMPACT,
    embedding_dim=64,
    gru_dim=128,
    block_count=3,
    sparse=True,
    projection_dim=96,
    classifier_dim=256,
)
PAPER = FilmConfig(
    stem=stems.CLEVR_PAPER,
    embedding_dim=200,
    gru_dim=4096,
    block_count=4,
    sparse=False,
    projection_dim=512,
    classifier_dim=1024,
)
SHAPEWORLD_COMPACT = replace(COMPACT, stem=stems.SHAPEWORLD_COMPACT, sparse=False)
SHAPEWORLD_PAPER = replace(PAPER, stem=stems.SHAPEWORLD_PAPER)


class Film(nn.Module):
    SUPPORTS_AUTOCAST = True

    def __init__(self, model_config: ModelConfig, config: FilmConfig) -> None:
        super().__init__()
        vocabulary = model_config.vocabulary
        max_objects = model_config.max_objects
        channels = config.stem.out_channels
        position_count = MAX_POSITIONS
        if max_objects:
            position_count = max(MIN_POSITIONS, POSITIONS_PER_OBJECT * max_objects)
        self.position_count = min(position_count, MAX_POSITIONS) if config.sparse else None
        self.stem = config.stem.build(model_config)
        self.question_encoder = QuestionEncoder(
            len(vocabulary.words), config.embedding_dim, config.gru_dim
        )
        self.film_generator = nn.Linear(config.gru_dim, config.block_count * 2 * channels)
        kernel_size = 1 if config.sparse else 3
        self.blocks = nn.ModuleList(
            FilmBlock(channels, kernel_size=kernel_size, use_context=config.sparse and index > 0)
            for index in range(config.block_count)
        )
        self.projection = nn.ModuleList(
            [CoordConv(channels, config.projection_dim), nn.BatchNorm2d(config.projection_dim)]
        )
        self.classifier = nn.Sequential(
            nn.ReLU(),
            nn.Linear(config.projection_dim, config.classifier_dim),
            nn.BatchNorm1d(config.classifier_dim),
            nn.ReLU(),
            nn.Linear(config.classifier_dim, len(vocabulary.answers)),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
        register_stored_names(
            self,
            question_encoder="question",
            film_generator="modulate",
            projection="project",
            classifier="classify",
        )

    def forward(self, batch: Batch) -> Tensor:
        modulations = self.film_generator(self.question_encoder(batch)).chunk(
            len(self.blocks), dim=1
        )
        features = self.stem(batch.images)
        coordinates = create_coordinate_grid(features if self.position_count else features[:1])
        direction_weights = None
        if self.position_count:
            features, coordinates = select_top_k_positions(
                features, coordinates, self.position_count
            )
            image_weights = DirectionalContext.compute_weights(coordinates)
            direction_weights = image_weights.index_select(0, batch.image_index)
        first_block, *remaining_blocks = self.blocks
        features = first_block(features, coordinates, modulations[0], expand_to_batch=batch)
        if self.position_count:
            coordinates = expand_to_questions(coordinates, batch)
        for block, modulation in zip(remaining_blocks, modulations[1:], strict=True):
            features = block(features, coordinates, modulation, direction_weights)
        projection, norm = self.projection
        return self.classifier(global_max_pool(norm(projection(features, coordinates))))


class CoordConv(nn.Conv2d):
    """A 1×1 convolution of features concatenated with two coordinate channels (x and y)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels + 2, out_channels, 1)

    def forward(self, features: Tensor, coordinates: Tensor) -> Tensor:  # type: ignore[override]
        """`coordinates` is [batch, 2, height, width]; a batch size of 1 is broadcast."""
        feature_weight, coordinate_weight = self.weight.flatten(1).split(
            [features.shape[1], 2], dim=1
        )
        projected = F.linear(features.movedim(1, 3), feature_weight)
        coordinate_term = F.linear(coordinates.movedim(1, 3), coordinate_weight, self.bias)
        return (projected + coordinate_term).movedim(3, 1)


class FilmBlock(nn.Module):
    """A residual block with FiLM. `use_context` adds a `DirectionalContext` to its first layer."""

    def __init__(self, channels: int, *, kernel_size: int, use_context: bool) -> None:
        super().__init__()
        self.input_projection = CoordConv(channels, channels)
        self.context = DirectionalContext(channels) if use_context else None
        self.conv = nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2)
        self.norm = nn.BatchNorm2d(channels, affine=False)
        register_stored_names(self, input_projection="mix", context="surroundings")

    def forward(
        self,
        features: Tensor,
        coordinates: Tensor,
        modulation: Tensor,
        direction_weights: Tensor | None = None,
        expand_to_batch: Batch | None = None,
    ) -> Tensor:
        """Apply the block, and return [questions, channels, height, width].

        Args:
            features: [questions, channels, height, width], or one row per image if
                `expand_to_batch` is given.
            coordinates: The x and y of each position, as for `CoordConv`.
            modulation: [questions, 2 * channels]: the scale minus 1, then the shift.
            direction_weights: From `DirectionalContext.compute_weights`, if `use_context` is set.
            expand_to_batch: The batch whose `image_index` expands the per-image features.
        """
        projected = self.input_projection(features, coordinates)
        if self.context:
            projected += self.context(features, direction_weights)
        skip = projected.relu()
        normalized = self.norm(self.conv(skip))
        if expand_to_batch:
            skip = expand_to_questions(skip, expand_to_batch)
            normalized = expand_to_questions(normalized, expand_to_batch)
        # Tile scale and shift along the width: CPU kernels vectorize only long contiguous runs.
        channels_last = normalized.movedim(1, 3)
        scale, shift = (
            chunk[:, None].tile(channels_last.shape[2]) for chunk in modulation.chunk(2, dim=1)
        )
        modulated = (channels_last.flatten(2) * (1 + scale)).add_(shift).relu_()
        return skip + modulated.view_as(channels_last).movedim(3, 1)


class DirectionalContext(nn.Module):
    """Per-position context: messages summed over each of four directions, plus a global maximum."""

    MESSAGE_DIM = 16

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.message_projection = nn.Linear(channels, self.MESSAGE_DIM, bias=False)
        self.output_projection = nn.Linear(4 * self.MESSAGE_DIM, channels, bias=False)
        self.global_projection = nn.Linear(channels, channels, bias=False)
        register_stored_names(
            self, message_projection="send", output_projection="receive", global_projection="peaks"
        )

    @staticmethod
    def compute_weights(coordinates: Tensor) -> Tensor:
        """Weight each (receiver, direction, sender): [images, positions * 4, positions]."""
        xy = coordinates.flatten(2)
        offsets = xy.transpose(1, 2)[..., None] - xy[:, None]
        # The weight rises linearly over 1/8 of the image, so nearly aligned positions count less.
        return (4 * torch.cat([offsets, -offsets], dim=2)).clamp(0, 1).flatten(1, 2) / 8

    def forward(self, features: Tensor, direction_weights: Tensor) -> Tensor:
        flat_features = features.flatten(2).transpose(1, 2)
        messages = (direction_weights @ self.message_projection(flat_features)).view(
            *flat_features.shape[:2], -1
        )
        context = (
            self.output_projection(messages)
            + self.global_projection(global_max_pool(features))[:, None]
        )
        return context.transpose(1, 2)[..., None]


PRESETS = {
    ("questions", "compact"): COMPACT,
    ("questions", "paper"): PAPER,
    ("captions", "compact"): SHAPEWORLD_COMPACT,
    ("captions", "paper"): SHAPEWORLD_PAPER,
}
SPEC = ModelSpec(
    name="film",
    build=lambda config, size: Film(config, PRESETS[config.preset_family, size]),
    defaults=FILM_DEFAULTS,
    supports_encoder=True,
)
