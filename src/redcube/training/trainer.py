"""The training loop. It runs an `Objective`, and has no knowledge of questions or images.

All randomness is keyed by the seed and the step, so on a CPU a resumed run equals an
uninterrupted one.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from redcube.runtime import distributed
from redcube.runtime.device import configure_malloc
from redcube.runtime.random_state import fork_random_state, get_module_device, seed_generators
from redcube.training.checkpoints import CheckpointManager, History, TrainState
from redcube.training.tensorboard import TensorBoardWriter
from redcube.utils.errors import RedcubeError
from redcube.utils.logging import get_logger
from redcube.utils.progress import track_progress
from redcube.utils.signals import defer_interrupts

logger = get_logger(__name__)

EVALUATION_COUNT = 10
SAVE_INTERVAL_SECONDS = 60
LOSS_CHECK_INTERVAL_STEPS = 25
"""Reading the loss synchronizes with a GPU, so it is not done at every step."""


@dataclass(frozen=True)
class Update:
    """One backward pass. Without `optimizers`, its gradients accumulate into the next update."""

    loss: Tensor
    optimizers: Sequence[Optimizer]
    learning_rate: float
    max_grad_norm: float | None = None


class Objective(ABC):
    """What to minimize. A checkpoint holds its `module`, `optimizers` and `extra_state`."""

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], steps: int) -> None:
        self.module = module
        self.optimizers = optimizers
        self.steps = steps
        self.extra_state: dict[str, Tensor] = {}

    @abstractmethod
    def generate_updates(self, step: int, rng: np.random.Generator) -> Iterator[Update]:
        """Yield the updates of one step. Each is applied before the next is computed."""

    @abstractmethod
    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        """Return the history entry after `step` steps."""


def run_training(objective: Objective, directory: Path, *, seed: int, label: str) -> History:
    """Take the steps of `objective`, resuming from the checkpoint in `directory` if there is one.

    Args:
        objective: What to minimize.
        directory: Where checkpoints, the history and TensorBoard events are written.
        seed: Keys the randomness of every step.
        label: The name of the job in progress output.
    """
    module, steps = objective.module, objective.steps
    checkpoints = CheckpointManager(directory, module, objective.optimizers, objective.extra_state)
    state = checkpoints.restore()
    evaluation_steps = {
        math.ceil(steps * number / EVALUATION_COUNT) for number in range(1, EVALUATION_COUNT + 1)
    }
    writer = TensorBoardWriter(directory / "events", state.step + 1)
    distributed.broadcast_state(module)
    configure_malloc()
    device = get_module_device(module)
    loss: float | None = None
    is_interrupted = False
    with (
        fork_random_state(device),
        defer_interrupts() as should_stop,
        track_progress(
            label, steps, state.step, lambda: _format_status(device, loss, state.history)
        ) as advance,
    ):
        if not state.history:
            state.history.append({"step": 0} | objective.compute_metrics(0, state.history))
        saved_step = state.step
        saved_time = time.monotonic()
        while state.step < steps and not is_interrupted:
            state.losses.append(train_step(objective, seed, state.step))
            state.step += 1
            advance(1)
            is_interrupted = distributed.all_reduce_any(should_stop())
            is_evaluated = state.step in evaluation_steps
            is_logged = is_evaluated or state.step % LOSS_CHECK_INTERVAL_STEPS == 0
            if not (is_logged or is_interrupted):
                continue
            loss = state.mean_loss
            _require_finite(loss, module, directory, state.step, saved_step)
            if is_logged:
                _record_metrics(loss, objective, state, writer, is_evaluated)
            is_save_due = time.monotonic() - saved_time > SAVE_INTERVAL_SECONDS
            if distributed.all_reduce_any(is_save_due) or is_interrupted or is_evaluated:
                checkpoints.save(state)
                saved_step = state.step
                saved_time = time.monotonic()
        if is_interrupted:
            logger.info(f"Step {state.step:,} is saved in {directory}.")
    if is_interrupted:  # another rank received the signal
        raise KeyboardInterrupt
    module.eval()
    return state.history


def train_step(objective: Objective, seed: int, step: int) -> Tensor:
    """Apply the updates of `step`, and return the sum of their losses."""
    module = objective.module
    rng, torch_seed = create_step_rng(seed, step)
    seed_generators(torch_seed, get_module_device(module))
    module.train()
    losses = []
    is_accumulating = False
    for update in objective.generate_updates(step, rng):
        if not is_accumulating:
            module.zero_grad()
        update.loss.backward()
        losses.append(update.loss.detach())
        is_accumulating = not update.optimizers
        if is_accumulating:
            continue
        distributed.all_reduce_gradients(module)
        if update.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(module.parameters(), update.max_grad_norm)
        for optimizer in update.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = update.learning_rate * group.get("lr_multiplier", 1)
            optimizer.step()
    return torch.stack(losses).sum()


def create_step_rng(seed: int, step: int) -> tuple[np.random.Generator, int]:
    """Return the NumPy generator of `step`, and its seed for torch."""
    rng = np.random.default_rng([seed, step])
    return rng, int(rng.integers(2**63))


def _format_status(device: torch.device, loss: float | None, history: History) -> str:
    status = str(device) if loss is None else f"{device}, loss {loss:.3f}"
    return f"{status}, val {history[-1]['val']:.3f}" if history and "val" in history[-1] else status


def _record_metrics(
    loss: float,
    objective: Objective,
    state: TrainState,
    writer: TensorBoardWriter,
    is_evaluated: bool,
) -> None:
    metrics = {"loss": loss}
    state.losses = []
    if is_evaluated:
        metrics |= objective.compute_metrics(state.step, state.history)
        state.history.append({"step": state.step} | metrics)
    writer.record(state.step, metrics)


def _require_finite(
    loss: float, module: nn.Module, directory: Path, step: int, saved_step: int
) -> None:
    max_abs_parameter = nn.utils.get_total_norm(module.parameters(), math.inf).item()
    if distributed.all_reduce_any(not math.isfinite(loss + max_abs_parameter)):
        checkpoint = f"The last checkpoint is step {saved_step} in {directory}. "
        raise RedcubeError(
            f"Non-finite loss or parameters at step {step} (loss={loss:g}, "
            f"max_abs_parameter={max_abs_parameter:g}). {checkpoint if saved_step else ''}"
            "Repeat train or adapt with --resume and a lower --rate, or try another --seed."
        )
