"""The paper's 18 claims, each implemented as a check on the stored results.

Where the paper gives a step number, the check uses the same fraction of the run.
"""

from collections.abc import Callable, Iterable
from statistics import mean
from typing import NamedTuple

from redcube.studies.shapeworld.design import (
    BASELINE_MODELS,
    BASIC_TASKS,
    BROAD_MIXTURES,
    NEGATION_TASK,
    OVERLAP_MIXTURE,
    OVERLAP_PRETRAINED,
    RELATION_SUBSETS,
    RELATIONAL_TASKS,
    SIMPLE_TASKS,
    SPATIAL_PERCENTAGES,
    SPATIAL_TASK,
    STEM_EXPERIMENTS,
    Experiment,
    create_mixture,
    create_pretrained,
    create_single_task,
    create_spatial_mixture,
)
from redcube.studies.shapeworld.results import ShapeWorldResults
from redcube.studies.verdicts import ClaimOutcome

SOLVED_ACCURACY = 0.97
LEARNED_ACCURACY = 0.9
ACCURACY_TOLERANCE = 0.02  # smaller accuracy differences are treated as zero
MIN_CLEAR_DIFFERENCE = 0.05
MIN_GAIN_OVER_BLIND = 0.1  # a smaller accuracy gain over the blind model is chance level
HARDER_BASIC_TASKS = BASIC_TASKS[1:]


def _format_values(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:z.3f}".replace(" -", " −") for name, value in values.items())


def _check_at_chance(results: ShapeWorldResults, experiments: Iterable[Experiment]) -> ClaimOutcome:
    gains = {
        experiment.name: results.compute_gain_over_blind(experiment) for experiment in experiments
    }
    return max(
        gains.values()
    ) < MIN_GAIN_OVER_BLIND, f"lead over the blind model: {_format_values(gains)}"


def _is_above_chance(results: ShapeWorldResults, experiment: Experiment) -> bool:
    return results.compute_gain_over_blind(experiment) >= MIN_GAIN_OVER_BLIND


def _get_validation_accuracies(
    results: ShapeWorldResults, experiments: Iterable[Experiment]
) -> dict[str, float]:
    return {experiment.name: results.compute_mean(experiment) for experiment in experiments}


def _compute_test_drop(results: ShapeWorldResults, experiment: Experiment) -> float:
    return results.compute_mean(experiment) - results.compute_mean(experiment, "test")


def _check_existential_converges_early(results: ShapeWorldResults) -> ClaimOutcome:
    accuracies = {
        task: results.interpolate_accuracy(create_single_task(task), 0.1)
        for task in ("existential", "single-shape")
    }
    threshold = max(SOLVED_ACCURACY, accuracies["single-shape"] - ACCURACY_TOLERANCE)
    return accuracies[
        "existential"
    ] >= threshold, f"after a tenth of the run: {_format_values(accuracies)}"


def _check_basic_tasks_converge(results: ShapeWorldResults) -> ClaimOutcome:
    accuracies = {
        task: results.interpolate_accuracy(create_single_task(task), 0.6)
        for task in HARDER_BASIC_TASKS
    }
    return (
        min(accuracies.values()) >= SOLVED_ACCURACY - ACCURACY_TOLERANCE,
        f"after six tenths of the run: {_format_values(accuracies)}",
    )


def _check_only_simple_tasks_drop(results: ShapeWorldResults) -> ClaimOutcome:
    drops = {
        task: _compute_test_drop(results, create_single_task(task))
        for task in (*BASIC_TASKS, *RELATIONAL_TASKS, *SIMPLE_TASKS)
    }
    holds = all(
        drop > MIN_CLEAR_DIFFERENCE if task in SIMPLE_TASKS else drop < ACCURACY_TOLERANCE
        for task, drop in drops.items()
    )
    return holds, f"validation less test: {_format_values(drops)}"


def _check_relations_at_chance(results: ShapeWorldResults) -> ClaimOutcome:
    tasks = (*RELATIONAL_TASKS, *(f"relational-{name}" for name in RELATION_SUBSETS))
    return _check_at_chance(results, map(create_single_task, tasks))


def _check_spatial_converges_slowly(results: ShapeWorldResults) -> ClaimOutcome:
    midpoint_accuracy, final_accuracy = (
        results.interpolate_accuracy(create_single_task(SPATIAL_TASK), fraction)
        for fraction in (0.5, 1)
    )
    return (
        midpoint_accuracy + ACCURACY_TOLERANCE < final_accuracy < SOLVED_ACCURACY
        and _is_above_chance(results, create_single_task(SPATIAL_TASK)),
        f"{midpoint_accuracy:.3f} halfway, {final_accuracy:.3f} at the end",
    )


def _check_overlap_prevents_counting(results: ShapeWorldResults) -> ClaimOutcome:
    existential = results.compute_mean(create_single_task("existential-overlap25"))
    is_at_chance, evidence = _check_at_chance(results, [create_single_task("numbers-overlap25")])
    return (
        existential >= SOLVED_ACCURACY and is_at_chance,
        f"existential-overlap25 {existential:.3f}; {evidence}",
    )


def _check_resnets_underperform(results: ShapeWorldResults) -> ClaimOutcome:
    values = {
        stem: results.compute_mean(experiment) for stem, experiment in STEM_EXPERIMENTS.items()
    }
    deficits = (values[f"{stem}-control"] - values[stem] for stem in ("frozen", "finetuned"))
    return min(deficits) > MIN_CLEAR_DIFFERENCE, _format_values(values)


def _check_film_beats_baselines(results: ShapeWorldResults) -> ClaimOutcome:
    def compute_gain(task: str, split: str) -> float:
        baseline_accuracies = (
            results.compute_mean(create_single_task(task, model), split)
            for model in BASELINE_MODELS
        )
        return results.compute_mean(create_single_task(task), split) - max(baseline_accuracies)

    gains = {task: compute_gain(task, "val") for task in (*BASIC_TASKS, SPATIAL_TASK)}
    mean_test_gain = mean(compute_gain(task, "test") for task in gains)
    holds = (
        min(gains.values()) > -ACCURACY_TOLERANCE
        and min(mean(gains.values()), mean_test_gain) > ACCURACY_TOLERANCE
    )
    evidence = _format_values(gains | {"mean on test": mean_test_gain})
    return holds, f"lead over the better baseline: {evidence}"


def _check_attention_is_inconsistent(results: ShapeWorldResults) -> ClaimOutcome:
    pairs = [
        [create_single_task(task, model) for model in BASELINE_MODELS]
        for task in (*BASIC_TASKS, SPATIAL_TASK)
    ]
    improved_count = sum(
        results.compute_mean(attention) > results.compute_mean(plain) + ACCURACY_TOLERANCE
        for plain, attention in pairs
    )
    plain_generalized_count, attention_generalized_count = (
        sum(
            _compute_test_drop(results, experiment) < ACCURACY_TOLERANCE
            and _is_above_chance(results, experiment)
            for experiment in column
        )
        for column in zip(*pairs, strict=True)
    )
    return improved_count < len(
        pairs
    ) and attention_generalized_count > 0 and plain_generalized_count == 0, (
        f"of {len(pairs)} tasks, attention improves {improved_count}; on test it keeps its "
        f"accuracy in {attention_generalized_count}, and CNN-LSTM in {plain_generalized_count}"
    )


def _create_transfer_check(*experiments: Experiment) -> Callable[[ShapeWorldResults], ClaimOutcome]:
    """Return a check that every experiment learns its last task and beats single-task training."""

    def check(results: ShapeWorldResults) -> ClaimOutcome:
        controls = [
            create_single_task(experiment.tasks[-1].removesuffix("-negation"))
            for experiment in experiments
        ]
        pairs = [
            (results.compute_mean(experiment), results.compute_mean(control))
            for experiment, control in zip(experiments, controls, strict=True)
        ]
        holds = all(
            accuracy >= max(LEARNED_ACCURACY, control_accuracy + MIN_CLEAR_DIFFERENCE)
            for accuracy, control_accuracy in pairs
        )
        return holds, _format_values(_get_validation_accuracies(results, [*experiments, *controls]))

    return check


def _check_negation_at_chance(results: ShapeWorldResults) -> ClaimOutcome:
    return _check_at_chance(results, [create_mixture(SPATIAL_TASK, NEGATION_TASK)])


def _check_mixture_weight_sensitivity(results: ShapeWorldResults) -> ClaimOutcome:
    balanced = create_mixture(SPATIAL_TASK, "relational")
    unbalanced = [*map(create_spatial_mixture, SPATIAL_PERCENTAGES)]
    is_at_chance, evidence = _check_at_chance(results, unbalanced)
    is_better = (
        results.compute_mean(balanced)
        > max(map(results.compute_mean, unbalanced)) + MIN_CLEAR_DIFFERENCE
    )
    holds = is_at_chance and is_better and _is_above_chance(results, balanced)
    return holds, f"{evidence}; of the even mix {results.compute_gain_over_blind(balanced):z.3f}"


def _check_broad_mixtures_sometimes_fail(results: ShapeWorldResults) -> ClaimOutcome:
    mixtures = [*BROAD_MIXTURES[2], *BROAD_MIXTURES[3]]
    values = {
        task: [
            results.compute_mean(experiment, task=task)
            for experiment in mixtures
            if task in experiment.tasks
        ]
        for task in RELATIONAL_TASKS
    }
    means = {task: mean(accuracies) for task, accuracies in values.items()}
    learned = [value >= LEARNED_ACCURACY for accuracies in values.values() for value in accuracies]
    holds = any(learned) and not all(learned) and means["relational"] == min(means.values())
    return (
        holds,
        f"{sum(learned)} of {len(learned)} parts are learned; means: {_format_values(means)}",
    )


def _check_pretraining_is_more_reliable(results: ShapeWorldResults) -> ClaimOutcome:
    """Check that pretraining learns most tasks with every seed, and more tasks than mixing does."""
    pairs = [
        (create_pretrained(task), create_mixture(SPATIAL_TASK, task))
        for task in ("relational", NEGATION_TASK)
    ]
    pairs.append((OVERLAP_PRETRAINED, OVERLAP_MIXTURE))
    pretraining_count, mixture_count = (
        sum(min(results.get_seed_values(experiment)) >= LEARNED_ACCURACY for experiment in column)
        for column in zip(*pairs, strict=True)
    )
    return pretraining_count > max(mixture_count, len(pairs) / 2), (
        f"of {len(pairs)} tasks, pre-training teaches {pretraining_count}, "
        f"and mixing {mixture_count}"
    )


class Claim(NamedTuple):
    text: str
    check: Callable[[ShapeWorldResults], ClaimOutcome]


CLAIMS = {
    "S1": Claim(
        "Existential is solved in a tenth of the run, as single-shape is",
        _check_existential_converges_early,
    ),
    "S2": Claim(
        "Logical, numbers and quantifiers are near perfect by six tenths",
        _check_basic_tasks_converge,
    ),
    "S3": Claim(
        "Test matches validation, except on the two simple tasks", _check_only_simple_tasks_drop
    ),
    "S4": Claim(
        "Alone, relational tasks and their subsets stay at chance", _check_relations_at_chance
    ),
    "S5": Claim("Simple-spatial is learned slowly", _check_spatial_converges_slowly),
    "S6": Claim(
        "With overlap, existential is learned and numbers is not", _check_overlap_prevents_counting
    ),
    "S7": Claim(
        "A pre-trained ResNet stem does worse than one from scratch", _check_resnets_underperform
    ),
    "S8": Claim("FiLM beats both baselines", _check_film_beats_baselines),
    "S9": Claim(
        "Attention does not always help, but sometimes holds up on test",
        _check_attention_is_inconsistent,
    ),
    "S10": Claim(
        "Mixing in simple-spatial teaches relational",
        _create_transfer_check(create_mixture(SPATIAL_TASK, "relational")),
    ),
    "S11": Claim(
        "Mixed with the basic four, each relational task is learned",
        _create_transfer_check(*BROAD_MIXTURES[1]),
    ),
    "S12": Claim(
        "With overlap, mixing in existential teaches numbers",
        _create_transfer_check(OVERLAP_MIXTURE),
    ),
    "S13": Claim(
        "At 45% or 60% simple-spatial the mix stays at chance, unlike at 50%",
        _check_mixture_weight_sensitivity,
    ),
    "S14": Claim("Simple-spatial mixed with negation stalls", _check_negation_at_chance),
    "S15": Claim(
        "Broader mixes sometimes fail, relational most", _check_broad_mixtures_sometimes_fail
    ),
    "S16": Claim(
        "After simple-spatial, relational and negation are learned",
        _create_transfer_check(create_pretrained("relational"), create_pretrained(NEGATION_TASK)),
    ),
    "S17": Claim(
        "With overlap, pre-training on existential teaches numbers",
        _create_transfer_check(OVERLAP_PRETRAINED),
    ),
    "S18": Claim(
        "Pre-training is more dependable than mixing", _check_pretraining_is_more_reliable
    ),
}
