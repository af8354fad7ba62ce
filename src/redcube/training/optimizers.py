"""Build the optimizers of an `OptimizationConfig`."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import filterfalse, groupby

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from redcube.config.training import OptimizationConfig
from redcube.models.layers.resnet import find_resnet
from redcube.runtime.device import autocast_context

ENCODER_LR_MULTIPLIER = 0.01
"""Muon defaults are tuned for random initial weights, and would overwrite pre-trained ones."""


MIN_MUON_DIM = 16


def build_optimizers(config: OptimizationConfig, model: nn.Module) -> list[Optimizer]:
    """Return optimizers that together cover the trainable parameters of `model`."""
    learning_rate = config.learning_rate
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if config.optimizer != "muon":
        adam = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
        return [adam(parameters, learning_rate, weight_decay=config.weight_decay, fused=True)]
    embedding_ids = {id(item.weight) for item in model.modules() if isinstance(item, nn.Embedding)}

    def is_hidden_matrix(parameter: Tensor) -> bool:
        is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_MUON_DIM
        return is_matrix and id(parameter) not in embedding_ids

    matrices = _group_parameters(list(filter(is_hidden_matrix, parameters)), model)
    others = _group_parameters(list(filterfalse(is_hidden_matrix, parameters)), model)
    return [
        Muon(matrices, learning_rate, config.weight_decay),
        torch.optim.AdamW(others, learning_rate, (0.9, 0.99), weight_decay=0, fused=True),
    ]


def _group_parameters(parameters: list[nn.Parameter], model: nn.Module) -> list[dict]:
    """Give the `parameters` of the pre-trained encoder in `model` a lower learning rate.

    The order is preserved, because a checkpoint stores optimizer state by parameter index.
    """
    encoder = find_resnet(model)
    encoder_ids = set(map(id, encoder.parameters())) if encoder else set()
    groups = [
        {"params": list(group), "lr_multiplier": ENCODER_LR_MULTIPLIER if is_encoder else 1}
        for is_encoder, group in groupby(parameters, lambda item: id(item) in encoder_ids)
    ]
    return groups or [{"params": [], "lr_multiplier": 1}]


class Muon(Optimizer):
    """Momentum whose update is orthogonalized (Jordan et al., 2024), scaled to Adam's size.

    `torch.optim.Muon` refuses convolutions, and its bfloat16 is slow on most CPUs.
    """

    MOMENTUM = 0.9
    MIN_BFLOAT16_NUMEL = 20_000  # smaller tensors are faster in float32

    def __init__(self, groups: Iterable[dict], learning_rate: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    parameters_by_shape[weight.shape].append(weight)
            for weights in parameters_by_shape.values():
                directions = torch.stack([self._compute_direction(weight) for weight in weights])
                is_large = directions.numel() > self.MIN_BFLOAT16_NUMEL
                with autocast_context(directions.device) if is_large else nullcontext():
                    updates = _orthogonalize(directions)
                scale = 0.2 * max(updates.shape[1:]) ** 0.5
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * scale)

    def _compute_direction(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        gradient, state = weight.grad.flatten(1), self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(gradient)
        momentum = state["momentum"].lerp_(gradient, 1 - self.MOMENTUM)
        return gradient.lerp(momentum, self.MOMENTUM)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring all singular values of [n, rows, columns] near 1 by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
