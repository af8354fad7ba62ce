"""Throughput of the original tools on two cores of a 2.6 GHz Xeon. See `docs/speed.md`."""

REFERENCE_GFLOPS = 379  # float32 matrix multiplication on those two cores

TWO_CORE_RATES = {
    "generate clevr-full 480x320": 2 / 137,
    "generate shapeworld-simple-spatial": 2 * 101,
    "generate shapeworld-relational": 2 * 19,
    "generate shapeworld-existential": 2 * 14,
    **{
        f"generate shapeworld-{task}": 2 * 4
        for task in ("numbers", "quantifiers", "logical", "superlatives")
    },
    "paper FiLM, ShapeWorld": 64 / 5.5,
    "paper FiLM, ResNet features": 64 / 2.35,
}
ONE_CORE_RATES = {"questions, 90 families": 20}


def estimate_baseline_rate(row_name: str, gflops: float, core_count: int) -> float | None:
    """Scale the original tool's rate to this machine. Return None if the row has no baseline.

    Args:
        row_name: The benchmark row, without the ` ×10` suffix.
        gflops: This machine's float32 matrix multiplication throughput on all CPU cores.
        core_count: This machine's CPU core count, used for the single-threaded tools.
    """
    rate = (
        ONE_CORE_RATES[row_name] * 2 / core_count
        if row_name in ONE_CORE_RATES
        else TWO_CORE_RATES.get(row_name)
    )
    return rate and rate * gflops / REFERENCE_GFLOPS
