"""Seed torch without changing the random state that the caller sees afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


@contextmanager
def fork_random_state(device: torch.device = CPU, seed: int | None = None) -> Iterator[None]:
    """Restore the generators of the CPU and of `device` on exit. `seed` first seeds both."""
    is_accelerator = _is_accelerator(device)
    with torch.random.fork_rng(
        [device] if is_accelerator else [], device_type=device.type if is_accelerator else "cuda"
    ):
        if seed is not None:
            seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device` only. `torch.manual_seed` would also seed every other GPU."""
    torch.default_generator.manual_seed(seed)
    if _is_accelerator(device):
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


def get_module_device(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device


def _is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")
