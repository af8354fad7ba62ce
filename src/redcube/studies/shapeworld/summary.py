"""Write the study's verdicts, tables and learning curves from its stored results."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from redcube.reporting import blocks
from redcube.reporting.blocks import Section, Table, Text
from redcube.studies.shapeworld.claims import (
    ACCURACY_TOLERANCE,
    CLAIMS,
    LEARNED_ACCURACY,
    MIN_CLEAR_DIFFERENCE,
    MIN_GAIN_OVER_BLIND,
    SOLVED_ACCURACY,
)
from redcube.studies.shapeworld.curves import build_learning_curves
from redcube.studies.shapeworld.design import (
    ALL_TASKS,
    BASELINE_MODELS,
    BASIC_TASKS,
    BLIND_BASELINE_TASKS,
    EXPERIMENT_GROUPS,
    NEGATION_TASK,
    Experiment,
    create_single_task,
    create_with_defaults,
)
from redcube.studies.shapeworld.results import ShapeWorldResults
from redcube.studies.trials import Trial
from redcube.studies.verdicts import (
    StudySummary,
    build_claims_table,
    evaluate_claim,
    format_table_cell,
    format_trial_count,
    write_summary,
)
from redcube.utils.types import Json

# Validation and test accuracy, for CNN-LSTM, CNN-LSTM-SA and FiLM.
PUBLISHED_ACCURACIES: dict[str, Sequence[tuple[float, float] | None]] = {
    "single-shape": (None, None, (1.0, 0.872)),
    "existential": ((1.0, 0.811), (1.0, 0.997), (1.0, 0.999)),
    "logical": ((0.797, 0.622), (0.765, 0.584), (0.999, 0.989)),
    "numbers": ((0.750, 0.664), (0.991, 0.982), (0.996, 0.993)),
    "quantifiers": ((0.721, 0.691), (0.848, 0.808), (0.977, 0.970)),
    "simple-spatial": ((0.814, 0.648), (0.819, 0.577), (0.851, 0.613)),
    "relational": (None, None, (0.506, 0.510)),
    "implicit-relational": (None, None, (0.529, 0.532)),
    "superlatives": (None, None, (0.508, 0.502)),
}
MODELS = (*BASELINE_MODELS, "film")
SPLITS = ("val", "test")


def summarize_results(stored_results: Mapping[Trial, Json | None], directory: Path) -> StudySummary:
    results = ShapeWorldResults(stored_results)
    verdicts = {
        name: evaluate_claim(partial(claim.check, results)) for name, claim in CLAIMS.items()
    }
    method_caption = (
        f"{format_trial_count(stored_results)} Figures are validation accuracies unless they "
        f"say otherwise, and in a mix they are those of its last task. A task is solved from "
        f"{SOLVED_ACCURACY}, learned from {LEARNED_ACCURACY}, and at chance while it leads "
        f"the blind model by less than {MIN_GAIN_OVER_BLIND}. A difference under "
        f"{ACCURACY_TOLERANCE} counts as none, and one over {MIN_CLEAR_DIFFERENCE} as clear."
    )
    claim_texts = {name: claim.text for name, claim in CLAIMS.items()}
    sections = [
        Section("Claims", [Text(method_caption), build_claims_table(claim_texts, verdicts)]),
        _build_main_section(results),
        *(
            Section(title, [_build_experiment_table(results, EXPERIMENT_GROUPS[title])])
            for title in list(EXPERIMENT_GROUPS)[1:-1]
        ),
        _build_blind_section(results),
    ]
    curves = build_learning_curves(results)
    return write_summary("The ShapeWorld study", verdicts, sections, [curves], directory)


def _iterate_values(
    results: ShapeWorldResults, experiment: Experiment, split: str, task: str
) -> Iterator[float]:
    """Yield the values lazily, so that `format_table_cell` catches a NotRunError."""
    yield from results.get_seed_values(experiment, split, task)


def _build_main_section(results: ShapeWorldResults) -> Section:
    rows = [
        (
            task,
            [
                format_table_cell(
                    _iterate_values(results, create_single_task(task, model), split, task),
                    published_values[split_index],
                )
                if published_values
                else blocks.Cell()
                for model, published_values in zip(MODELS, PUBLISHED_ACCURACIES[task], strict=True)
                for split_index, split in enumerate(SPLITS)
            ],
        )
        for task in ALL_TASKS
        if task != NEGATION_TASK
    ]
    header = ["", *(f"{model} {split}" for model in MODELS for split in SPLITS)]
    caption = "The paper's figure is in brackets, and ± is the standard deviation over seeds."
    return Section("Each task alone", [Text(caption), Table(header, rows)])


def _build_blind_section(results: ShapeWorldResults) -> Section:
    def format_cells(experiment: Experiment) -> list[blocks.Cell]:
        is_planned = experiment in EXPERIMENT_GROUPS["blind"]
        return [
            format_table_cell(_iterate_values(results, experiment, split, "") if is_planned else ())
            for split in SPLITS
        ]

    rows = [
        (
            task,
            [
                *format_cells(create_single_task(task, "blind")),
                *format_cells(create_with_defaults(task, "blind")),
            ],
        )
        for task in BLIND_BASELINE_TASKS
    ]
    header = [
        "",
        *(
            f"{data_label} {split}"
            for data_label in ("as published,", "default,")
            for split in SPLITS
        ),
    ]
    caption = "What the captions give away: in the data of this study, and in redcube's own."
    return Section("The blind model", [Text(caption), Table(header, rows)])


def _get_displayed_tasks(experiment: Experiment) -> Sequence[str]:
    """Return the experiment's tasks, omitting BASIC_TASKS from a broad mixture."""
    is_broad = experiment.tasks[:4] == BASIC_TASKS
    return experiment.tasks[4:] if is_broad else experiment.tasks


def _build_experiment_table(results: ShapeWorldResults, experiments: Sequence[Experiment]) -> Table:
    rows = [
        (
            experiment.name,
            [
                blocks.Cell(task),
                *(
                    format_table_cell(_iterate_values(results, experiment, split, task))
                    for split in SPLITS
                ),
            ],
        )
        for experiment in experiments
        for task in _get_displayed_tasks(experiment)
    ]
    return Table(["Run", "Task", *SPLITS], rows, "figures labelled")
