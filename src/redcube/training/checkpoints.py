"""The state needed to resume an interrupted run, in one file that is replaced atomically."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from redcube.inference.run import HISTORY_FILENAME, load_tensors, save_tensors, set_weights
from redcube.runtime.distributed import run_on_rank_zero
from redcube.storage.atomic import write_json
from redcube.storage.records import DamagedFileError

CHECKPOINT_FILENAME = "checkpoint.safetensors"

History = list[dict[str, float]]


@dataclass
class TrainState:
    step: int = 0
    history: History = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    """The losses of the steps since the last history entry."""

    @property
    def mean_loss(self) -> float:
        return torch.stack(self.losses).mean().item()


@dataclass(frozen=True)
class CheckpointManager:
    directory: Path
    module: nn.Module
    optimizers: Sequence[Optimizer]
    extra_state: dict[str, Tensor]

    @run_on_rank_zero
    def save(self, train_state: TrainState) -> None:
        # The history is written first, since a run that resumes at its last step saves nothing.
        write_json(self.directory / HISTORY_FILENAME, train_state.history)
        state_json = bytearray(json.dumps([train_state.step, train_state.history]).encode())
        tensors = {"position": torch.frombuffer(state_json, dtype=torch.uint8)}
        tensors |= {"losses": torch.stack(train_state.losses)} if train_state.losses else {}
        tensors |= {f"module/{name}": value for name, value in self.module.state_dict().items()}
        tensors |= {f"memory/{name}": value for name, value in self.extra_state.items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                prefix = f"optimizer/{optimizer_index}/{index}"
                tensors |= {f"{prefix}/{name}": value for name, value in state.items()}
        save_tensors(self.directory / CHECKPOINT_FILENAME, tensors)

    def restore(self) -> TrainState:
        """Load the checkpoint and return its `TrainState`, or the initial state without one."""
        if not (self.directory / CHECKPOINT_FILENAME).exists():
            return TrainState()
        tensors = load_tensors(self.directory / CHECKPOINT_FILENAME)
        try:
            step, history = json.loads(tensors["position"].numpy().tobytes())
        except (KeyError, ValueError):
            cause = "its 'position' tensor is missing or unreadable"
            raise DamagedFileError(self.directory / CHECKPOINT_FILENAME, cause) from None
        set_weights(
            self.module, _select_by_prefix("module", tensors), self.directory / CHECKPOINT_FILENAME
        )
        self.extra_state.update(_select_by_prefix("memory", tensors))
        for optimizer_index, optimizer in enumerate(self.optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                index: {
                    # Fused optimizers need state with the same memory layout as the weight.
                    name: torch.empty_like(weight).copy_(value)
                    if value.shape == weight.shape
                    else value
                    for name, value in saved_state.items()
                }
                for index, weight in enumerate(weights)
                if (
                    saved_state := _select_by_prefix(
                        f"optimizer/{optimizer_index}/{index}", tensors
                    )
                )
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        device = next(self.module.parameters()).device
        return TrainState(step, history, [loss.to(device) for loss in tensors.get("losses", [])])


def _select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    key_prefix = prefix + "/"
    return {
        key.removeprefix(key_prefix): value
        for key, value in tensors.items()
        if key.startswith(key_prefix)
    }
