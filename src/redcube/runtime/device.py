"""Select the device and its numeric precision."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from redcube.utils.errors import RedcubeError
from redcube.utils.launcher import get_launched_world_size, get_local_rank

# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def resolve_device_name(name: str) -> str:
    """Replace `auto` with the value of REDCUBE_DEVICE, if that is set."""
    return (os.environ.get("REDCUBE_DEVICE") or name) if name == "auto" else name


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `name`, or the available accelerator for `auto`.

    Under `torchrun`, a rank uses the CUDA device of its local rank, or else the CPU.
    """
    name = resolve_device_name(name)
    default_device = torch.accelerator.current_accelerator(check_available=True) or torch.device(
        "cpu"
    )
    if get_launched_world_size() > 1 and name != "cpu":
        rank_device = f"cuda:{get_local_rank()}" if default_device.type == "cuda" else "cpu"
        if name not in ("auto", rank_device, rank_device.partition(":")[0]):
            raise RedcubeError(f"Under torchrun, this rank can use {rank_device}, not {name}.")
        if rank_device != "cpu" and get_local_rank() >= (
            gpu_count := torch.accelerator.device_count()
        ):
            raise RedcubeError(
                f"There are more ranks than GPUs. Start at most {gpu_count} on this machine, "
                "or use --device cpu."
            )
        name = rank_device
    if name == "auto":
        return default_device
    available_names = ["cpu"]
    if default_device.type != "cpu":
        indexed_names = (
            f"{default_device.type}:{index}" for index in range(torch.accelerator.device_count())
        )
        available_names += [default_device.type, *indexed_names]
    if name not in available_names:
        choices = ", ".join(available_names)
        raise RedcubeError(f"There is no device {name!r} here. Choose from: {choices}.")
    return torch.device(name)


def autocast_context(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only if `device` supports it natively."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def copy_to_device(
    values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Copy `values` to `device` as `dtype`. Unlike `torch.tensor`, do not synchronize a GPU."""
    tensor = torch.tensor(np.asarray(values), dtype=dtype)
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor
    # A non-blocking copy to MPS might read freed memory.
    return pinned.to(device, non_blocking=device.type != "mps")


@contextmanager
def limit_threads(max_threads: int) -> Iterator[None]:
    """Limit torch to `max_threads` intra-op threads within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(min(previous_count, max_threads))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def configure_malloc() -> None:
    """Make glibc retain freed activation memory, which avoids page faults at every step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 512 << 20)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 instructions."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
