"""Data-parallel training of one run in the processes that `torchrun` starts.

Every rank runs the same program with the same random numbers. Only the forward and backward passes
are sharded, and every rank then gathers all logits. Thresholds, pseudo-labels and accuracies are
therefore computed on whole batches, and methods are independent of ranks. Only rank 0 writes files.
"""

import atexit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from redcube.runtime.device import copy_to_device
from redcube.utils.errors import RedcubeError
from redcube.utils.launcher import get_launched_world_size, get_local_rank

P = ParamSpec("P")
T = TypeVar("T")

_active_group: ContextVar["dist.ProcessGroup | None"] = ContextVar("process_group", default=None)


@contextmanager
def distributed_context() -> Iterator[None]:
    """Activate the process group within the block, where all ranks must make the same calls."""
    with _use_group(_get_process_group() if get_launched_world_size() > 1 else None):
        yield


def run_on_rank_zero(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that only rank 0 calls it, and broadcasts its result or its error."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if (group := _active_group.get()) is None:
            return function(*args, **kwargs)
        outcome: list[Any] = [None]
        if group.rank() == 0:
            try:
                with _use_group(None):
                    outcome[0] = function(*args, **kwargs)
            except (RedcubeError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0, group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    return wrapper


def get_world_size() -> int:
    """Return the size of the active process group, or 1 if there is none."""
    return 1 if (group := _active_group.get()) is None else group.size()


def all_reduce_any(flag: bool) -> bool:
    """Return whether `flag` is true on any rank."""
    return bool(_all_reduce_sum(torch.tensor(int(flag))))


class BatchShard(NamedTuple):
    """This rank's shard of a batch."""

    images: slice
    image_index: NDArray[np.int64]
    questions: NDArray[np.int64]
    """The batch indices of this shard's questions."""
    batch_question_count: int
    world_size: int

    def gather_logits(self, logits: Tensor) -> Tensor:
        """Gather `logits` [shard questions, answers] into [batch questions, answers]."""
        return _GatherLogits.apply(logits, self)

    def scale_loss(self, mean: Tensor) -> Tensor:
        """Scale this shard's `mean` loss, so that its average over ranks is the batch mean."""
        return mean * (len(self.questions) * self.world_size / self.batch_question_count)


def shard_batch(image_index: NDArray[np.int64], min_images_per_rank: int) -> BatchShard | None:
    """Return this rank's shard of a batch, or None if every rank must run the whole batch.

    Args:
        image_index: The image of every question, as [questions].
        min_images_per_rank: The result is None if any rank would receive fewer images, or if no
            process group is active.
    """
    if (group := _active_group.get()) is None:
        return None
    rank = group.rank()
    world_size = group.size()
    image_counts = np.bincount(np.unique(image_index) % world_size, minlength=world_size)
    if image_counts.min() < min_images_per_rank:
        return None
    # Round-robin assignment gives every rank images from both halves of a concatenated batch.
    question_indices = np.flatnonzero(image_index % world_size == rank)
    return BatchShard(
        slice(rank, None, world_size),
        image_index[question_indices] // world_size,
        question_indices,
        len(image_index),
        world_size,
    )


def broadcast_state(module: nn.Module) -> None:
    """Copy rank 0's state of `module` to all ranks, since a user's module may not be seeded."""
    if (group := _active_group.get()) is not None:
        _run_coalesced(module.state_dict().values(), lambda flat: dist.broadcast(flat, 0, group))


def all_reduce_gradients(module: nn.Module) -> None:
    """Average the gradients and the batch norm running statistics of `module` over ranks."""
    if (group := _active_group.get()) is None:
        return
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    # A module network uses different parameters per rank. Those unused by all keep `grad=None`.
    rank_counts = _all_reduce_sum(
        torch.tensor([weight.grad is not None for weight in weights]).int()
    )
    gradients = []
    for weight, count in zip(weights, rank_counts.tolist(), strict=True):
        if count:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
    norms = (
        layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training
    )
    statistics = [
        buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()
    ]
    _run_coalesced([*gradients, *statistics], lambda flat: _all_reduce_sum(flat).div_(group.size()))


class _GatherLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, shard: BatchShard) -> Tensor:
        ctx.rows = copy_to_device(shard.questions, logits.device)
        ctx.world_size = shard.world_size
        batch_logits = logits.new_zeros(shard.batch_question_count, logits.shape[1])
        return _all_reduce_sum(batch_logits.index_copy_(0, ctx.rows, logits))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Shard gradients must be summed, but `all_reduce_gradients` divides by the world size.
        return gradient.index_select(0, ctx.rows) * ctx.world_size, None


def _all_reduce_sum(tensor: Tensor) -> Tensor:
    if (group := _active_group.get()) is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


@torch.no_grad()
def _run_coalesced(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Apply `collective` in place to `tensors` as one buffer, which is faster than one by one."""
    tensors = list(tensors)
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    collective(flat)
    for tensor, part in zip(
        tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True
    ):
        tensor.copy_(part.view_as(tensor))


@contextmanager
def _use_group(group: "dist.ProcessGroup | None") -> Iterator[None]:
    token = _active_group.set(group)
    try:
        yield
    finally:
        _active_group.reset(token)


def select_backend() -> str:
    """Return NCCL for CUDA tensors if this torch build has it (Windows does not), else Gloo."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if has_nccl else "gloo"


@cache
def _get_process_group() -> "dist.ProcessGroup":
    """Create a separate group, since the user's default group may not support CPU tensors."""
    backend = select_backend()
    if get_local_rank() < torch.cuda.device_count():
        torch.cuda.set_device(get_local_rank())
    if not dist.is_initialized():
        try:
            dist.init_process_group(backend)
        except (ValueError, dist.DistError) as error:
            raise RedcubeError(f"Cannot initialize the process group: {error}") from None
        atexit.register(dist.destroy_process_group)
    return dist.new_group(backend=backend)
