"""Profile a training step: compute utilization, data loading time and augmentation time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from redcube.benchmarks.commands import CLEVR_TASK, SHAPEWORLD_TASK, BenchmarkInputs
from redcube.loaders.curriculum import Curriculum
from redcube.loaders.labeled import LabeledBatch
from redcube.loaders.mixture import open_training_data
from redcube.training.context import create_training_context
from redcube.training.model_setup import set_up_model
from redcube.training.objectives.curriculum import CurriculumObjective, FetchedBatch
from redcube.training.trainer import train_step

WARMUP_STEPS = 60
TIMED_STEPS = 60

# Row name -> (model, task, is_streamed).
STEP_BENCHMARKS = {
    **{f"step of {model}": (model, CLEVR_TASK, False) for model in ("film", "cnn-lstm-sa", "tbd")},
    **{
        f"step of {model}, ShapeWorld": (model, SHAPEWORLD_TASK, False)
        for model in ("film", "graph")
    },
    "step of graph, streamed": ("graph", SHAPEWORLD_TASK, True),
}


@dataclass(frozen=True)
class StepProfile:
    milliseconds: float
    of_float32_rate: float
    """The step's matmul and convolution FLOP/s, as a fraction of the float32 matmul rate."""
    of_best_rate: float
    """The same FLOP/s, as a fraction of the matmul rate in the training dtype."""
    on_data: float
    """The fraction of the step time spent waiting for a batch."""
    on_views: float
    """The fraction of the step time spent on augmentation."""


class _InstrumentedObjective(CurriculumObjective):
    data_seconds = 0.0
    augmentation_seconds = 0.0
    _fetch_end_time = 0.0

    def fetch(self, step: int) -> FetchedBatch:
        start_time = time.perf_counter()
        fetched = super().fetch(step)
        self._fetch_end_time = time.perf_counter()
        self.data_seconds += self._fetch_end_time - start_time
        return fetched

    def compute_batch_loss(self, draw: LabeledBatch) -> Tensor:
        self.augmentation_seconds += time.perf_counter() - self._fetch_end_time
        return super().compute_batch_loss(draw)


def profile_step(
    row_name: str, inputs: BenchmarkInputs, device_gflops: Sequence[float]
) -> StepProfile:
    """Time TIMED_STEPS training steps after a warmup.

    Args:
        row_name: A key of STEP_BENCHMARKS.
        inputs: Provides the dataset and the device.
        device_gflops: The device's matmul throughput in float32 and in the training dtype.
    """
    model, task, is_streamed = STEP_BENCHMARKS[row_name]
    with open_training_data(
        task if is_streamed else inputs.prepare_dataset(task), seed=0
    ) as training_data:
        model_setup = set_up_model(training_data, model=model, size="compact", seed=0)
        steps = 100 * TIMED_STEPS
        training = create_training_context(
            model_setup.create_predictor(training_data, inputs.device),
            training_data,
            model_setup.defaults.optimization,
            steps=steps,
        )
        objective = _InstrumentedObjective(
            training, Curriculum(training_data, steps, 0), inputs.directory, False
        )
        with FlopCounterMode(display=False) as counter:
            train_step(objective, 0, 0)

        def time_steps(step_range: range) -> float:
            objective.data_seconds = 0
            objective.augmentation_seconds = 0
            start_time = time.perf_counter()
            losses = [train_step(objective, 0, step) for step in step_range]
            losses[-1].item()  # synchronizes the device
            return time.perf_counter() - start_time

        time_steps(range(1, WARMUP_STEPS))
        seconds = time_steps(range(WARMUP_STEPS, WARMUP_STEPS + TIMED_STEPS))
    step_gflops = counter.get_total_flops() * TIMED_STEPS / seconds / 1e9
    return StepProfile(
        milliseconds=1000 * seconds / TIMED_STEPS,
        of_float32_rate=step_gflops / device_gflops[0],
        of_best_rate=step_gflops / device_gflops[1],
        on_data=objective.data_seconds / seconds,
        on_views=objective.augmentation_seconds / seconds,
    )
