"""The `bench` command."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from joblib import cpu_count

from redcube.benchmarks.baselines import estimate_baseline_rate
from redcube.benchmarks.commands import (
    CLEVR_TASK,
    COMMAND_BENCHMARKS,
    SHAPEWORLD_TASK,
    BenchmarkInputs,
    CommandBenchmark,
    CommandCall,
    build_ask_call,
)
from redcube.benchmarks.components import COMPONENT_BENCHMARKS, Workload, create_matmul_workload
from redcube.benchmarks.steps import STEP_BENCHMARKS, StepProfile, profile_step
from redcube.data.generate import generate
from redcube.runtime.device import choose_device, configure_malloc, has_bfloat16
from redcube.utils.errors import filter_names
from redcube.utils.logging import get_logger

logger = get_logger(__name__)

MATMUL_FLOAT32_ROW = "matrix product, float32"
MATMUL_TRAINING_DTYPE_ROW = "matrix product, as in training"
LARGE_SUFFIX = " ×10"
REPEAT_COUNT = 3
STARTUP_BENCHMARKS = {
    "start --help": lambda inputs: CommandCall("train", "--help"),
    "start ask": build_ask_call,
}


@dataclass(frozen=True)
class Throughput:
    rate: float
    """Units per second through the Python API."""
    unit: str
    command_line: float | None = None
    """Units per second in a new process, including its startup time."""
    peak_mb: int | None = None
    times_original: float | None = None


@dataclass(frozen=True)
class StartupCost:
    seconds: float
    peak_mb: int


@dataclass(frozen=True)
class BenchResult:
    rates: dict[str, Throughput]
    steps: dict[str, StepProfile]
    start_up: dict[str, StartupCost]
    cores: int
    device: str


def bench(*, only: Sequence[str] | None = None, device: str = "auto") -> BenchResult:
    """Benchmark whole commands at two input sizes, components, training steps and startup.

    Args:
        only: Glob patterns for the names of the rows to measure. None measures all.
        device: The PyTorch device name, or `auto`.
    """
    torch_device = choose_device(device)
    commands = {
        f"{benchmark.command} {variant}{suffix}": (benchmark, variant, suffix)
        for benchmark in COMMAND_BENCHMARKS
        for variant in benchmark.variants
        for suffix in ("", LARGE_SUFFIX)
    }
    selected_rows = filter_names(
        "row", [*commands, *COMPONENT_BENCHMARKS, *STEP_BENCHMARKS, *STARTUP_BENCHMARKS], only
    )

    def iterate_selected(names: Sequence[str]) -> Iterator[str]:
        for name in filter(names.__contains__, selected_rows):
            logger.info(f"Timing: {name}")
            yield name

    configure_malloc()
    with tempfile.TemporaryDirectory() as temporary_directory:
        default_inputs, large_inputs = (
            BenchmarkInputs(Path(temporary_directory, str(scale)), scale, device)
            for scale in (1, 10)
        )
        for task in (CLEVR_TASK, SHAPEWORLD_TASK):  # JIT-compile the renderers before timing
            generate(task, out=Path(temporary_directory, task), images=1)
        training_dtype = torch.bfloat16 if has_bfloat16(torch_device) else torch.float32
        matmul_configs = [
            (torch.device("cpu"), torch.float32),
            (torch_device, torch.float32),
            (torch_device, training_dtype),
        ]
        gflops_by_config = {
            config: _measure_median_rate(create_matmul_workload(*config), config[0])
            for config in dict.fromkeys(matmul_configs)
        }
        cpu_gflops, *device_gflops = (gflops_by_config[config] for config in matmul_configs)
        rates = {
            MATMUL_FLOAT32_ROW: Throughput(cpu_gflops, "GFLOP/s"),
            MATMUL_TRAINING_DTYPE_ROW: Throughput(device_gflops[1], "GFLOP/s"),
        }
        for name in iterate_selected(list(commands)):
            benchmark, variant, suffix = commands[name]
            rates[name] = _measure_command(
                benchmark, variant, large_inputs if suffix else default_inputs
            )
        for name in iterate_selected(list(COMPONENT_BENCHMARKS)):
            rates[name] = Throughput(
                _measure_median_rate(COMPONENT_BENCHMARKS[name](default_inputs), torch_device),
                "questions/s",
            )
        steps = {
            name: profile_step(name, default_inputs, device_gflops)
            for name in iterate_selected(list(STEP_BENCHMARKS))
        }
        start_up = {
            name: _measure_startup(STARTUP_BENCHMARKS[name](default_inputs))
            for name in iterate_selected(list(STARTUP_BENCHMARKS))
        }
    for name, throughput in rates.items():
        if torch_device.type != "cpu" and name.startswith("paper "):
            continue  # the authors' models were timed on a CPU
        if baseline_rate := estimate_baseline_rate(
            name.removesuffix(LARGE_SUFFIX), cpu_gflops, cpu_count()
        ):
            rates[name] = replace(throughput, times_original=throughput.rate / baseline_rate)
    return BenchResult(rates, steps, start_up, cpu_count(), str(torch_device))


def _measure_command(
    benchmark: CommandBenchmark, variant: str, inputs: BenchmarkInputs
) -> Throughput:
    call = benchmark.build_call(inputs, variant)
    result, seconds = call.time_api()
    command_seconds, peak_bytes = call.time_command_line()
    unit_count = benchmark.count_units(inputs, result)
    return Throughput(
        unit_count / seconds,
        f"{benchmark.unit}/s",
        unit_count / command_seconds,
        peak_bytes // 10**6,
    )


def _measure_median_rate(workload: Workload, device: torch.device) -> float:
    """Return the median units per second of REPEAT_COUNT calls, after one warmup call."""
    rates = []
    for _ in range(1 + REPEAT_COUNT):
        start_time = time.perf_counter()
        unit_count = workload()
        torch.get_device_module(device).synchronize()
        rates.append(unit_count / (time.perf_counter() - start_time))
    return statistics.median(rates[1:])


def _measure_startup(call: CommandCall) -> StartupCost:
    seconds, peak_bytes = statistics.median_low(
        call.time_command_line() for _ in range(REPEAT_COUNT)
    )
    return StartupCost(seconds, peak_bytes // 10**6)
