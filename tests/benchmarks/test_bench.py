"""The benchmark runs and computes its ratios correctly. No test asserts a speed."""

import pytest

import redcube
from redcube.benchmarks import baselines, commands
from redcube.benchmarks.bench import MATMUL_FLOAT32_ROW, MATMUL_TRAINING_DTYPE_ROW
from redcube.benchmarks.components import COMPONENT_BENCHMARKS


def test_each_row_type_is_timed(monkeypatch):
    monkeypatch.setattr(commands, "IMAGE_COUNT", 10)
    monkeypatch.setattr("redcube.benchmarks.bench.REPEAT_COUNT", 1)
    for name in ("WARMUP_STEPS", "TIMED_STEPS"):
        monkeypatch.setattr(f"redcube.benchmarks.steps.{name}", 2)
    name = "generate shapeworld-simple-spatial"
    result = redcube.bench(only=[f"{name}*", "import parquet", "step of film", "start --help"])
    assert list(result.rates) == [
        MATMUL_FLOAT32_ROW,
        MATMUL_TRAINING_DTYPE_ROW,
        name,
        f"{name} ×10",
        "import parquet",
    ]
    throughput = result.rates[name]
    relative_speed = result.rates[MATMUL_FLOAT32_ROW].rate / 379
    assert throughput.times_original == pytest.approx(throughput.rate / (2 * 101 * relative_speed))
    assert throughput.peak_mb > 20
    assert result.rates["import parquet"].times_original is None
    assert 0 < result.steps["step of film"].on_data < 1
    assert list(result.start_up) == ["start --help"]


def test_every_baseline_belongs_to_a_row():
    row_names = {
        f"{benchmark.command} {variant}"
        for benchmark in commands.COMMAND_BENCHMARKS
        for variant in benchmark.variants
    }
    assert {*baselines.TWO_CORE_RATES, *baselines.ONE_CORE_RATES} <= row_names | set(
        COMPONENT_BENCHMARKS
    )
