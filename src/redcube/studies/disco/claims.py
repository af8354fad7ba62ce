"""The paper's 14 claims, each implemented as a check on the stored results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import mean

from redcube.evaluation.diagnostics import compute_pearson_correlation
from redcube.studies.disco.design import (
    ABLATIONS,
    COGENT,
    NSCL,
    ONEHOP,
    QUICK_BUDGETS,
    REF_LOW_BIAS,
    REF_MAIN,
    REF_MATCHED,
    REF_UNBIASED,
    TBD,
    Column,
)
from redcube.studies.disco.metrics import PERCENTILES
from redcube.studies.disco.results import DiscoResults
from redcube.studies.disco.tables import get_percentile_treatments
from redcube.studies.verdicts import ClaimOutcome, Verdict, evaluate_claim

MIN_DIFFERENCE = 0.005  # smaller accuracy differences are treated as zero
MIN_CORRELATION = 0.5  # the minimum Pearson r at which a metric tracks accuracy
ACCURACY_TOLERANCE = 0.01
MIN_GAIN_GAP = 0.02  # between the accuracy gains on cubes and on cylinders
MIN_SPHERE_ACCURACY = 0.97
DISCO_VARIANTS = ("disco", "disco-g")


def _format_points(difference: float) -> str:
    """Format an accuracy difference in signed percentage points."""
    return f"{100 * difference:+z.1f}".replace("-", "−")


def _check_gain(
    results: DiscoResults, column: Column, baselines: Sequence[str], key: str
) -> ClaimOutcome:
    """Check that a DisCo variant beats `baselines` and `control` on the metric `key`."""
    best_baseline = max(
        results.compute_mean(column, treatment, key) for treatment in (*baselines, "control")
    )
    disco_s, disco_g = (
        results.compute_mean(column, treatment, key) - best_baseline for treatment in DISCO_VARIANTS
    )
    return max(
        disco_s, disco_g
    ) > MIN_DIFFERENCE, f"S {_format_points(disco_s)}, G {_format_points(disco_g)}"


def _check_beats_base(results: DiscoResults, column: Column) -> ClaimOutcome:
    return _check_gain(results, column, ["base"], "test")


def _check_beats_pretraining(results: DiscoResults, column: Column) -> ClaimOutcome:
    return _check_gain(results, column, ["vae", "simclr"], "test")


def _check_gain_generalizes(results: DiscoResults, column: Column) -> ClaimOutcome:
    holds, evidence = _check_gain(results, column, ["base"], "B")
    max_gain_drop = max(
        (results.compute_mean(column, treatment) - results.compute_mean(column, "base"))
        - (results.compute_mean(column, treatment, "B") - results.compute_mean(column, "base", "B"))
        for treatment in DISCO_VARIANTS
    )
    return (
        holds and max_gain_drop <= ACCURACY_TOLERANCE,
        f"{evidence}, and at worst {_format_points(-max_gain_drop)} against test",
    )


def _check_variant_order(results: DiscoResults, column: Column) -> ClaimOutcome:
    difference = results.compute_mean(column, "disco") - results.compute_mean(column, "disco-g")
    return (
        difference if column.bias else -difference
    ) > 0, f"S less G {_format_points(difference)}"


def _check_filter_effect(results: DiscoResults, column: Column) -> ClaimOutcome:
    base, control = (
        results.get_first_result(column, treatment)["test"] for treatment in ("base", "control")
    )
    unfiltered_gain = results.get_first_result(column, "disco-unfiltered")["test_by_last"] - base
    filtered_gain = results.get_first_result(column, "disco")["test_by_last"] - max(base, control)
    return (
        unfiltered_gain < -MIN_DIFFERENCE and filtered_gain > MIN_DIFFERENCE,
        f"unfiltered {_format_points(unfiltered_gain)}, filtered {_format_points(filtered_gain)}",
    )


def _check_filter_rejects_invalid_pairs(results: DiscoResults, column: Column) -> ClaimOutcome:
    filter_rates = [result["filter"] for result in results.get_seed_results(column, "base")]
    (valid, unfiltered_valid), (correct, unfiltered_correct) = (
        [
            mean(rates[key][PERCENTILES.index(percentile)] for rates in filter_rates)
            for percentile in (30, 100)
        ]
        for key in ("valid", "correct")
    )
    gain_from_validity = (valid - unfiltered_valid) * unfiltered_correct / unfiltered_valid
    return correct - unfiltered_correct > MIN_DIFFERENCE and gain_from_validity > (
        correct - unfiltered_correct
    ) / 2, (
        f"the filter takes valid pairs from {unfiltered_valid:.0%} to {valid:.0%}, "
        f"and right ones from {unfiltered_correct:.0%} to {correct:.0%}"
    )


def _check_coverage_correlation(results: DiscoResults, column: Column) -> ClaimOutcome:
    curves = [result["curve"] for result in results.get_seed_results(column, "disco")]
    coverage, val = (
        mean(compute_pearson_correlation(curve[metric], curve["test"]) or 0 for curve in curves)
        for metric in ("coverage", "val")
    )
    evidence = f"r is {coverage:z.2f} for coverage and {val:z.2f} for validation"
    return coverage >= MIN_CORRELATION > val, evidence.replace("-", "−")


def _check_coverage_selection(results: DiscoResults, column: Column) -> ClaimOutcome:
    disco_s, disco_g = (
        results.compute_mean(column, treatment)
        - results.compute_mean(column, treatment, "test_by_val")
        for treatment in DISCO_VARIANTS
    )
    return min(disco_s, disco_g) > 0, f"S {_format_points(disco_s)}, G {_format_points(disco_g)}"


def _check_stability(results: DiscoResults, column: Column) -> ClaimOutcome:
    accuracies = [
        results.get_first_result(column, treatment)["test"]
        for percentile, treatment in get_percentile_treatments().items()
        if percentile < 50
    ]
    pairs = zip(
        results.get_seed_results(column, "disco"),
        results.get_seed_results(column, "base"),
        strict=True,
    )
    gains = [adapted["test"] - base["test"] for adapted, base in pairs]
    threshold_range, seed_range = (max(values) - min(values) for values in (accuracies, gains))
    evidence = f"the 20th to 45th percentiles span {100 * threshold_range:.1f} points"
    evidence += f", and the seeds' gains {100 * seed_range:.1f}" if len(gains) > 1 else ""
    if min(accuracies) - results.get_first_result(column, "base")["test"] <= MIN_DIFFERENCE:
        return False, f"{evidence}, but not all of them gain"
    return max(threshold_range, seed_range) <= ACCURACY_TOLERANCE, evidence


def _check_coverage_falls_with_accuracy(results: DiscoResults, column: Column) -> ClaimOutcome:
    runs = [
        result
        for treatment in (*DISCO_VARIANTS, *ABLATIONS[1:])
        for result in results.get_seed_results(column, treatment)
    ]
    coverage_dropped = []
    for run in runs:
        points = list(zip(run["curve"]["test"], run["curve"]["coverage"], strict=True))
        for (accuracy, coverage), best in zip(points, accumulate(points, max), strict=True):
            if accuracy < best[0] - ACCURACY_TOLERANCE:
                coverage_dropped.append(coverage < best[1])
    base_accuracies = {
        base["seed"]: base["test"] for base in results.get_seed_results(column, "base")
    }
    regression_count = sum(
        run["test"] < base_accuracies[run["seed"]] - MIN_DIFFERENCE for run in runs
    )
    return not regression_count and 2 * sum(coverage_dropped) > len(coverage_dropped), (
        f"coverage is down at {sum(coverage_dropped)} of the {len(coverage_dropped)} "
        f"checkpoints whose accuracy is a point below an earlier one's, and "
        f"{regression_count} of {len(runs)} runs choose one below the base"
    )


def _check_uneven_gain(results: DiscoResults, column: Column) -> ClaimOutcome:
    def compute_accuracy(treatment: str, shape: str) -> float:
        by_object = results.get_first_result(column, treatment)["by_object"]
        return mean([value for name, value in by_object.items() if name.endswith(shape)] or [0])

    cube_gain, cylinder_gain = (
        compute_accuracy("disco-g", shape) - compute_accuracy("base", shape)
        for shape in ("cube", "cylinder")
    )
    sphere_accuracy = compute_accuracy("disco-g", "sphere")
    is_uneven = (
        max(cube_gain, cylinder_gain) > MIN_DIFFERENCE
        and abs(cube_gain - cylinder_gain) > MIN_GAIN_GAP
    )
    return is_uneven and sphere_accuracy >= MIN_SPHERE_ACCURACY, (
        f"cubes {_format_points(cube_gain)}, cylinders {_format_points(cylinder_gain)}, "
        f"spheres at {sphere_accuracy:.3f}"
    )


@dataclass(frozen=True)
class Claim:
    text: str
    check: Callable[[DiscoResults, Column], ClaimOutcome]
    columns: Sequence[Column]

    def evaluate(self, results: DiscoResults, columns: Sequence[Column] = ()) -> Verdict:
        """Return the verdict. The claim must hold in all `columns` (default: `self.columns`)."""

        def check_all_columns() -> ClaimOutcome:
            outcomes = {column: self.check(results, column) for column in columns or self.columns}
            evidence = ". ".join(f"{column}: {text}" for column, (_, text) in outcomes.items())
            return all(holds for holds, _ in outcomes.values()), evidence

        return evaluate_claim(check_all_columns)


_PUBLISHED_COLUMNS = [column for column in QUICK_BUDGETS if column != REF_MATCHED]
_TABLE_1_COLUMNS = [column for column in _PUBLISHED_COLUMNS if column.model == "film"]
_MODEL_COLUMNS = [REF_MAIN, TBD, NSCL]
CLAIMS = {
    "D1": Claim(
        "DisCo beats plain FiLM on Ref at each bias",
        _check_beats_base,
        [REF_UNBIASED, REF_LOW_BIAS, REF_MAIN],
    ),
    "D2": Claim("It also helps on OneHop and CoGenT", _check_beats_base, [ONEHOP, COGENT]),
    "D3": Claim(
        "It beats VAE and SimCLR pre-training", _check_beats_pretraining, _PUBLISHED_COLUMNS
    ),
    "D4": Claim("The gain carries over to unseen images", _check_gain_generalizes, _MODEL_COLUMNS),
    "D5": Claim(
        "S beats G, except with no B objects in training", _check_variant_order, _TABLE_1_COLUMNS
    ),
    "D6": Claim("It helps TbD-net", _check_beats_base, [TBD]),
    "D7": Claim("It helps NS-CL", _check_beats_base, [NSCL]),
    "D8": Claim("Unfiltered labels harm, and filtered ones help", _check_filter_effect, [REF_MAIN]),
    "D9": Claim(
        "Low entropy marks right answers, mainly by screening out absent referents",
        _check_filter_rejects_invalid_pairs,
        [REF_MAIN],
    ),
    "D10": Claim(
        "Coverage tracks accuracy, and validation does not", _check_coverage_correlation, [REF_MAIN]
    ),
    "D11": Claim(
        "Coverage chooses better than validation", _check_coverage_selection, _MODEL_COLUMNS
    ),
    "D12": Claim("The result tolerates other percentiles and seeds", _check_stability, [REF_MAIN]),
    "D13": Claim(
        "When accuracy falls, so does coverage", _check_coverage_falls_with_accuracy, [REF_MAIN]
    ),
    "D14": Claim(
        "At 0%, G's gain is uneven, and spheres stay near 1", _check_uneven_gain, [REF_UNBIASED]
    ),
}
