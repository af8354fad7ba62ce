"""StyleGAN2's layers, with equalized learning rate: weights start as N(0, 1), scaled at run time.

Gains and resampling filters are folded into the kernels, which are far smaller than the feature
maps. Only dense convolutions remain, which are the only type that is fast on a CPU.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.models.stored_names import register_stored_names

LEAKY_RELU_SLOPE = 0.2
ACTIVATION_GAIN = math.sqrt(2)  # compensates for the leaky ReLU, with which it commutes
STDDEV_GROUP_SIZE = 4


class EqualizedLinear(nn.Module):
    def __init__(
        self, in_features: int, out_features: int, *, lr_multiplier: float = 1, gain: float = 1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features) / lr_multiplier)
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.bias_scale = gain * lr_multiplier
        self.scale = gain * lr_multiplier / math.sqrt(in_features)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.scale, self.bias * self.bias_scale)


class EqualizedKernel(nn.Module):
    """Convolution weights. If `taps` is given, that low-pass filter is folded in, for stride 2."""

    filter_matrix: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, taps: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.scale = 1 / math.sqrt(in_channels * kernel_size**2)
        self.stride = 2 if taps else 1
        taps = taps or (1,)
        self.filtered_size = kernel_size + len(taps) - 1
        self.padding = (self.filtered_size - self.stride) // 2
        filter_matrix = torch.tensor(
            [[0] * i + [*taps] + [0] * (kernel_size - 1 - i) for i in range(kernel_size)]
        )
        filter_matrix = filter_matrix / sum(taps)
        self.register_buffer(
            "filter_matrix", torch.kron(filter_matrix, filter_matrix), persistent=False
        )

    def forward(self, gain: float) -> Tensor:
        kernel = self.weight * (self.scale * gain)
        if self.stride > 1:
            kernel = (kernel.flatten(2) @ self.filter_matrix).unflatten(
                2, (self.filtered_size, self.filtered_size)
            )
        return kernel


class EqualizedConv(nn.Module):
    """The discriminator's convolution, with bias and leaky ReLU unless `linear` is set.

    If the filter coefficients `taps` are given, it downsamples by 2.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        taps: Sequence[int] = (),
        *,
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.kernel = EqualizedKernel(in_channels, out_channels, kernel_size, taps)
        self.bias = None if linear else nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, gain: float = 1) -> Tensor:
        stride = self.kernel.stride
        padding = self.kernel.padding
        if self.bias is None:
            return F.conv2d(x, self.kernel(gain), None, stride, padding)
        x = F.conv2d(
            x,
            self.kernel(gain * ACTIVATION_GAIN),
            self.bias * (gain * ACTIVATION_GAIN),
            stride,
            padding,
        )
        return F.leaky_relu(x, LEAKY_RELU_SLOPE)


class ModulatedConv(nn.Module):
    """A convolution with per-image weight modulation, implemented by scaling the input channels.

    If the filter coefficients `taps` are given, it upsamples by 2.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        latent_dim: int,
        taps: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.kernel = EqualizedKernel(in_channels, out_channels, kernel_size, taps)
        self.style = EqualizedLinear(latent_dim, in_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels, 1, 1))

    def convolve(self, x: Tensor, style: Tensor) -> Tensor:
        x = x * style[:, :, None, None]
        padding = self.kernel.padding
        if self.kernel.stride == 1:
            return F.conv2d(x, self.kernel(1), padding=padding)
        # The gain of 4 compensates for upsampling, which makes 3 of 4 input pixels zero.
        return F.conv_transpose2d(x, self.kernel(4).transpose(0, 1), stride=2, padding=padding)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        x = self.convolve(x, self.style(w) + 1)
        return x + self.bias.to(x.dtype)


class StyledConv(ModulatedConv):
    """A modulated convolution, then demodulation, noise, bias and activation."""

    def __init__(
        self, in_channels: int, out_channels: int, latent_dim: int, taps: Sequence[int] = ()
    ) -> None:
        super().__init__(in_channels, out_channels, 3, latent_dim, taps)
        self.noise_strength = nn.Parameter(torch.zeros(1))
        register_stored_names(self, noise_strength="loudness")

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.style(w) + 1
        x = self.convolve(x, style)
        squared_norms = self.kernel.weight.square().sum(dim=(2, 3)) * self.kernel.scale**2
        scale = (F.linear(style.square(), squared_norms) + 1e-8).rsqrt() * ACTIVATION_GAIN
        noise = torch.randn(len(x), 1, *x.shape[2:], device=x.device) * (
            self.noise_strength * ACTIVATION_GAIN
        )
        x = (
            x * scale[:, :, None, None]
            + noise.to(x.dtype)
            + (self.bias * ACTIVATION_GAIN).to(x.dtype)
        )
        return F.leaky_relu(x, LEAKY_RELU_SLOPE)


def append_minibatch_stddev(x: Tensor) -> Tensor:
    """Append the minibatch standard deviation channel, which exposes mode collapse.

    It is computed over each group of `STDDEV_GROUP_SIZE` consecutive images.
    """
    groups = x.unflatten(0, (-1, STDDEV_GROUP_SIZE)).float()
    variance = (groups - groups.mean(dim=1, keepdim=True)).square().mean(dim=1)
    stddev = (
        (variance + 1e-8)
        .sqrt()
        .mean(dim=(1, 2, 3))
        .repeat_interleave(STDDEV_GROUP_SIZE)
        .to(x.dtype)
    )
    x = torch.cat([x, stddev[:, None, None, None].expand(-1, 1, *x.shape[2:])], dim=1)
    return x.contiguous(memory_format=torch.channels_last)
