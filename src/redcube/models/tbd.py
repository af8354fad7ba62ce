"""TbD-net (Mascharka et al., 2018): one small network per program token, passing attention maps.

`PAPER` has the published modules and classifier. `COMPACT` is narrow, uses compact FiLM's stem,
and pools the final feature maps globally instead of flattening them.

Programs run on a stack, so branches can nest; the published code stores only one branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from redcube.config.training import (
    COMPACT_OPTIMIZATION,
    FILM_PAPER_OPTIMIZATION,
    TrainingDefaults,
    create_paper_defaults,
)
from redcube.logic import Program, Schema
from redcube.logic.operations import QUESTION_OPERATIONS, Type
from redcube.logic.traces import Trace, TraceStep
from redcube.models.base import Batch, Output
from redcube.models.config import ModelConfig
from redcube.models.layers.common import ConvSpec, build_stem, global_max_pool
from redcube.models.layers.resnet import build_compact_resnet_stem, build_resnet_stem
from redcube.models.programs.batched_executor import (
    OPERATION_PRIORITIES,
    BatchedExecutor,
    get_output_type,
)
from redcube.models.programs.provider import ProgramProvider
from redcube.models.spec import ModelSpec
from redcube.models.stored_names import register_stored_names

# The published weight of 2.5e-7 applies to a sum over 128 questions and 28×28 positions.
# This is the equivalent weight for a mean.
ATTENTION_PENALTY = 2.5e-7 * 128 * 28 * 28
RELATE_DILATIONS = (1, 2, 4, 8, 1)
ATTENTION_TYPES = (Type.SET, Type.OBJECT)


@dataclass(frozen=True, kw_only=True)
class TbdConfig:
    stem: tuple[ConvSpec, ...]
    use_edge_channel: bool
    classifier_widths: tuple[int, int]
    """The output channels of the classifier's convolution, and its hidden layer's width."""
    grid_size: int | None
    """The side length of the grid that the classifier flattens, or None for global pooling."""
    penalty_weight: float


COMPACT = TbdConfig(
    stem=(
        ConvSpec(16, stride=2),
        ConvSpec(32, pool_size=2),
        ConvSpec(64, pool_size=3),
        ConvSpec(32),
    ),
    use_edge_channel=True,
    classifier_widths=(64, 128),
    grid_size=None,
    # A short run needs a larger weight to suppress attention on the background.
    penalty_weight=10 * ATTENTION_PENALTY,
)
PAPER = TbdConfig(
    stem=(ConvSpec(128, kernel_size=4, stride=2),) * 4,
    use_edge_channel=False,
    classifier_widths=(512, 1024),
    grid_size=7,
    penalty_weight=ATTENTION_PENALTY,
)


class Tbd(nn.Module):
    SUPPORTS_AUTOCAST = True

    def __init__(self, model_config: ModelConfig, config: TbdConfig) -> None:
        super().__init__()
        width = config.stem[-1].channels
        (pooled_width, hidden_width) = config.classifier_widths
        self.programs = ProgramProvider(model_config, published=config == PAPER)
        if not model_config.encoder:
            self.stem = build_stem(config.stem, edge_channel=config.use_edge_channel)
        elif config == PAPER:
            self.stem = build_resnet_stem(
                model_config.encoder, (ConvSpec(width),) * 2, batch_norm=False
            )
        else:
            self.stem = build_compact_resnet_stem(model_config.encoder, width)
        self.penalty_weight = config.penalty_weight
        nodes = _list_parameterized_nodes(self.programs.schema)
        # A `ModuleList` with an index, since tokens may contain characters invalid in module names.
        self.module_indices = {node.token: index for index, node in enumerate(nodes)}
        self.token_modules = nn.ModuleList(_build_module(node, width) for node in nodes)
        self.classifier = nn.Sequential(
            nn.Conv2d(width, pooled_width, 1),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(config.grid_size) if config.grid_size else MaxAndSumPool(),
            nn.Flatten(),
            nn.Linear(
                pooled_width * (config.grid_size**2 if config.grid_size else 2), hidden_width
            ),
            nn.ReLU(),
            nn.Linear(hidden_width, len(model_config.vocabulary.answers)),
        )
        register_stored_names(self, classifier="classify", token_modules="steps")

    def forward(self, batch: Batch) -> Output:
        programs, valid_mask = self.programs(batch)
        features = self.stem(batch.images).permute(0, 2, 3, 1)
        attention_sums = [features.new_zeros((), dtype=torch.float32)]

        def execute_nodes(
            nodes: Sequence[Program], image_indices: Tensor, inputs: Sequence[Tensor]
        ) -> Tensor:
            result = self.apply_node(nodes[0], features, image_indices, inputs)
            if nodes[0].op in ("filter", "relate", "same"):
                attention_sums.append(result.float().mean((1, 2, 3)).sum())
            return result

        execution = BatchedExecutor(
            programs, batch.image_rows, features.device, self._get_group_key, execute_nodes
        )
        logits = self.classifier(
            execution.gather_answers(lambda result_type, maps: maps).permute(0, 3, 1, 2)
        )
        penalty = self.penalty_weight * torch.stack(attention_sums).sum() / len(programs)
        trace = _build_traces(execution) if batch.explain else None
        return Output(logits * valid_mask, {"attention": penalty}, trace)

    def apply_node(
        self, node: Program, features: Tensor, image_indices: Tensor, inputs: Sequence[Tensor]
    ) -> Tensor:
        """Apply `node` to the images at `image_indices`. Maps are [n, height, width, channels]."""
        match node.op:
            case "scene":
                return features.new_ones(len(image_indices), *features.shape[1:3], 1)
            case "unique":
                return inputs[0]
            case "intersect":
                return torch.minimum(*inputs)
            case "union":
                return torch.maximum(*inputs)
        maps = inputs if len(inputs) == 2 else (features.index_select(0, image_indices), *inputs)
        module = self.token_modules[self.module_indices[node.token]]
        return module(*(tensor.permute(0, 3, 1, 2) for tensor in maps)).permute(0, 2, 3, 1)

    def _get_group_key(self, node: Program) -> tuple[int, int]:
        return OPERATION_PRIORITIES[node.op], self.module_indices.get(node.token, 0)


class AttentionModule(nn.Sequential):
    """Layers on the attended features: the Attention, Relate and Query modules."""

    def forward(self, features: Tensor, attention: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(features * attention)


class ComparisonModule(nn.Sequential):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([first, second], dim=1))


class SameModule(nn.Sequential):
    """Attends to positions whose features resemble those at the maximum of the input attention."""

    def forward(self, features: Tensor, attention: Tensor) -> Tensor:  # type: ignore[override]
        peak_index = attention.flatten(1).argmax(dim=1)
        peak_features = features.flatten(2)[
            torch.arange(len(peak_index), device=peak_index.device), :, peak_index
        ]
        return super().forward(
            torch.cat([features * peak_features[..., None, None], attention], dim=1)
        )


class MaxAndSumPool(nn.Module):
    """Concatenates global max pooling (presence) and global average pooling (quantity)."""

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([global_max_pool(maps), maps.mean((2, 3))], dim=1)


def _list_parameterized_nodes(schema: Schema) -> list[Program]:
    return [
        *(
            Program("filter", (), attribute, value)
            for attribute, values in schema.attributes.items()
            for value in values
        ),
        *(Program("relate", value=relation) for relation in schema.relations),
        *(Program(op, (), name) for op in ("same", "query", "equal") for name in schema.attributes),
        *map(Program, ("count", "exist", "equal_integer", "less_than", "greater_than")),
    ]


def _build_module(node: Program, width: int) -> nn.Module:
    def build_conv(
        in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1
    ) -> nn.Conv2d:
        layer = nn.Conv2d(
            in_channels, out_channels, kernel_size, 1, dilation * (kernel_size // 2), dilation
        )
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        return layer

    if node.op == "same":
        return SameModule(build_conv(width + 1, 1), nn.Sigmoid())
    dilations = RELATE_DILATIONS if node.op == "relate" else (1, 1)
    body = [
        layer
        for dilation in dilations
        for layer in (build_conv(width, width, 3, dilation), nn.ReLU())
    ]
    if get_output_type(node) in ATTENTION_TYPES:
        return AttentionModule(*body, build_conv(width, 1), nn.Sigmoid())
    if len(QUESTION_OPERATIONS[node.op].inputs) == 2:
        return ComparisonModule(nn.Conv2d(2 * width, width, 1), nn.ReLU(), *body)
    return AttentionModule(*body)


def _build_traces(execution: BatchedExecutor) -> list[Trace]:
    return [
        Trace(
            [
                TraceStep(
                    call.node.token, attention=execution.gather_results([call])[0, ..., 0].tolist()
                )
                if get_output_type(call.node) in ATTENTION_TYPES
                else TraceStep(call.node.token)
                for call in root.list_post_order()
            ]
        )
        for root in execution.roots
    ]


SPEC = ModelSpec(
    name="tbd",
    build=lambda config, size: Tbd(config, COMPACT if size == "compact" else PAPER),
    defaults={
        ("questions", "compact"): TrainingDefaults(
            replace(COMPACT_OPTIMIZATION, learning_rate=6e-3), (1_000, 4_000, 30_000)
        ),
        ("questions", "paper"): create_paper_defaults(
            replace(FILM_PAPER_OPTIMIZATION, learning_rate=1e-4, weight_decay=0, batch_size=32)
        ),
    },
    requires_programs=True,
    supports_encoder=True,
)
