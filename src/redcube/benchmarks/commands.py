"""Benchmarks of whole commands. One definition serves both the API and the command line."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import redcube
from redcube.data.images import encode_png
from redcube.data.store import Dataset
from redcube.models.registry import MODELS
from redcube.storage.atomic import write_bytes
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json
from redcube.worlds.clevr.task import TASKS as CLEVR_TASKS
from redcube.worlds.shapeworld.task import TASKS as SHAPEWORLD_TASKS

IMAGE_COUNT = 500  # at scale=1
STEP_COUNT = 20  # at scale=1
CLEVR_TASK = "clevr-ref"
SHAPEWORLD_TASK = "shapeworld-relational"
MEMORY_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class BenchmarkInputs:
    """Input files for the commands, created in `directory` on first use.

    `scale` multiplies IMAGE_COUNT and STEP_COUNT.
    """

    directory: Path
    scale: int
    device: str

    @property
    def training_options(self) -> Json:
        return {"steps": STEP_COUNT * self.scale, "device": self.device}

    def prepare_dataset(self, task: str) -> Path:
        output_directory = self.directory / task
        if not output_directory.exists():
            redcube.generate(task, out=output_directory, images=IMAGE_COUNT * self.scale)
        return output_directory

    def prepare_dataset_for_model(self, model: str) -> Path:
        return self.prepare_dataset(
            CLEVR_TASK if "questions" in MODELS[model].preset_families else SHAPEWORLD_TASK
        )

    def prepare_run(self, model: str = "film") -> Path:
        options: Json = {"model": model, "steps": STEP_COUNT, "device": self.device, "resume": True}
        return redcube.train(
            self.prepare_dataset_for_model(model), out=self.directory / model, **options
        ).run

    def prepare_export(self, format_name: Any) -> Path:
        output_directory = self.directory / format_name
        if not output_directory.exists():
            redcube.export(
                self.prepare_dataset(CLEVR_TASK), format=format_name, out=output_directory
            )
        return output_directory

    def prepare_image(self) -> Path:
        image = Dataset(self.prepare_dataset(CLEVR_TASK))["val"].images[0]
        path = self.directory / "image.png"
        write_bytes(path, encode_png(image))
        return path


class CommandCall:
    """A command with its arguments. Its output goes to a temporary directory."""

    def __init__(self, command: str, *arguments: object, **options: object) -> None:
        self.command = command
        self.arguments = arguments
        self.options = options

    def time_api(self) -> tuple[Any, float]:
        """Call the API function. Return its result and the elapsed seconds."""
        function = redcube.get_command_function(self.command)
        with tempfile.TemporaryDirectory() as temporary_directory:
            start_time = time.perf_counter()
            result = function(*self.arguments, **self._get_options(temporary_directory))
            return result, time.perf_counter() - start_time

    def time_command_line(self) -> tuple[float, int]:
        """Run a subprocess. Return the seconds and its process tree's peak RSS in bytes."""
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            tempfile.TemporaryFile("w+") as log,
        ):
            argv = [sys.executable, "-m", "redcube", self.command, *map(str, self.arguments)]
            argv += [
                f"--{name}={value}"
                for name, value in self._get_options(temporary_directory).items()
            ]
            start_time = time.perf_counter()
            process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=log)
            with ThreadPoolExecutor(1) as executor:
                peak_future = executor.submit(_poll_peak_memory, process)
                exit_code = process.wait()
                seconds = time.perf_counter() - start_time
            if exit_code:
                log.seek(0)
                raise RedcubeError(
                    f"Command `{self.command}` exited with code {exit_code}: {log.read()}"
                )
            return seconds, peak_future.result()

    def _get_options(self, temporary_directory: str) -> Json:
        writes_output = self.command in ("generate", "import", "export", "train", "adapt")
        return self.options | ({"out": Path(temporary_directory, "out")} if writes_output else {})


def _poll_peak_memory(process: subprocess.Popen) -> int:
    peak_bytes = 0
    while process.returncode is None:
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            process_tree = [parent, *parent.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        time.sleep(MEMORY_POLL_INTERVAL_SECONDS)
    return peak_bytes


@dataclass(frozen=True)
class CommandBenchmark:
    """A command that is timed once for each of `variants` (tasks, formats, models or methods)."""

    command: str
    variants: Iterable[str]
    unit: str
    build_call: Callable[[BenchmarkInputs, str], CommandCall]
    count_units: Callable[[BenchmarkInputs, Any], float]
    """Returns the number of `unit`s that the command processed, given its result."""


def _build_generate_call(inputs: BenchmarkInputs, variant: str) -> CommandCall:
    task, _, size = variant.partition(" ")
    options = {"images": IMAGE_COUNT * inputs.scale // 5, "size": size} if size else {}
    return CommandCall("generate", task, **{"images": IMAGE_COUNT * inputs.scale} | options)


def _build_train_call(inputs: BenchmarkInputs, model: str) -> CommandCall:
    return CommandCall(
        "train", inputs.prepare_dataset_for_model(model), model=model, **inputs.training_options
    )


def _build_evaluate_call(inputs: BenchmarkInputs, model: str) -> CommandCall:
    data = inputs.prepare_dataset_for_model(model)
    return CommandCall(
        "evaluate", inputs.prepare_run(model), data=data, split="train", device=inputs.device
    )


def _build_adapt_call(inputs: BenchmarkInputs, method: str) -> CommandCall:
    unlabeled = f"{inputs.prepare_dataset(CLEVR_TASK)}:test"
    return CommandCall(
        "adapt", inputs.prepare_run(), unlabeled=unlabeled, method=method, **inputs.training_options
    )


def _count_images(inputs: BenchmarkInputs, result: Any) -> int:
    return sum(split.images for split in result.splits.values())


def _count_captions(inputs: BenchmarkInputs, result: Any) -> int:
    return sum(split.questions for split in result.splits.values())


def _count_exported_images(inputs: BenchmarkInputs, result: Any) -> int:
    data = Dataset(inputs.prepare_dataset(CLEVR_TASK))
    return sum(len(data[name]) for name in data.split_names)


COMMAND_BENCHMARKS = [
    CommandBenchmark(
        "generate",
        [*CLEVR_TASKS, "clevr-full 480x320"],
        "images",
        _build_generate_call,
        _count_images,
    ),
    CommandBenchmark(
        "generate", SHAPEWORLD_TASKS, "captions", _build_generate_call, _count_captions
    ),
    CommandBenchmark(
        "export",
        ["clevr", "parquet", "h5"],
        "images",
        lambda inputs, format_name: CommandCall(
            "export", inputs.prepare_dataset(CLEVR_TASK), format=format_name
        ),
        _count_exported_images,
    ),
    CommandBenchmark(
        "import",
        ["clevr", "parquet"],
        "images",
        lambda inputs, format_name: CommandCall("import", inputs.prepare_export(format_name)),
        _count_images,
    ),
    CommandBenchmark("train", MODELS, "steps", _build_train_call, lambda _, result: result.steps),
    CommandBenchmark(
        "evaluate", MODELS, "questions", _build_evaluate_call, lambda _, result: result.questions
    ),
    CommandBenchmark(
        "adapt", ["disco", "crosscheck"], "steps", _build_adapt_call, lambda _, result: result.steps
    ),
]


def build_ask_call(inputs: BenchmarkInputs) -> CommandCall:
    return CommandCall(
        "ask",
        inputs.prepare_run(),
        inputs.prepare_image(),
        "What color is the cube?",
        device=inputs.device,
    )
