"""Recurrent layers that run in float32 under CUDA autocast.

Autocast runs cuDNN's recurrent kernels in float16 even when it is asked for bfloat16. Training
uses no loss scaling, so small gradients would underflow.
"""

from typing import Any

import torch
from torch import Tensor, nn


class _Float32OnCuda(nn.RNNBase):
    def forward(self, inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        if not inputs.is_cuda:
            return super().forward(inputs, state)
        with torch.autocast("cuda", enabled=False):
            return super().forward(inputs.float(), state)


class Gru(_Float32OnCuda, nn.GRU):  # type: ignore[misc]
    """`nn.GRU`, with the same parameters."""


class Lstm(_Float32OnCuda, nn.LSTM):  # type: ignore[misc]
    """`nn.LSTM`, with the same parameters."""
