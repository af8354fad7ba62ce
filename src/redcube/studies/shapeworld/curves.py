"""The study's learning curves, with one panel per comparison."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from redcube.reporting import charts
from redcube.reporting.blocks import Panel, Panels, Section, Text
from redcube.studies.shapeworld.design import (
    BASELINE_MODELS,
    BASIC_TASKS,
    BROAD_MIXTURES,
    GRAPH_EXPERIMENT,
    LONG_EXPERIMENT,
    MULTI_SEED_EXPERIMENTS,
    NEGATION_TASK,
    OVERLAP_MIXTURE,
    OVERLAP_PERCENTAGES,
    OVERLAP_PRETRAINED,
    RELATION_SUBSETS,
    RELATIONAL_TASKS,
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
from redcube.studies.verdicts import NotRunError

CurveSpecs = Mapping[str, tuple[Experiment, str]]
"""Maps a curve's label to an experiment and one of its tasks."""

STRATEGY_LABELS = ("alone", "mixed", "pre-trained")


def build_learning_curves(results: ShapeWorldResults) -> Section:
    panels = []
    for title, curve_specs in _iterate_comparisons():
        with suppress(NotRunError):
            curves = {
                label: results.compute_mean_curve(*curve_spec)
                for label, curve_spec in curve_specs.items()
            }
            first_experiment, _ = next(iter(curve_specs.values()))
            panels.append(
                Panel(title, charts.plot_step_curves(results.get_steps(first_experiment), curves))
            )
    caption = (
        "Validation accuracy. A pre-trained run's steps count from the end of its pre-training."
    )
    return Section("Learning curves", [Text(caption), Panels(panels)])


def _iterate_comparisons() -> Iterator[tuple[str, CurveSpecs]]:
    def select_last_tasks(experiments: Mapping[str, Experiment]) -> CurveSpecs:
        return {
            label: (experiment, experiment.tasks[-1]) for label, experiment in experiments.items()
        }

    def select_relational_tasks(experiment: Experiment) -> CurveSpecs:
        added_tasks = (task for task in RELATIONAL_TASKS if task in experiment.tasks)
        return {task.removesuffix("-relational"): (experiment, task) for task in added_tasks}

    for task in ("single-shape", *BASIC_TASKS, SPATIAL_TASK, *RELATIONAL_TASKS):
        models = (
            "film",
            *(BASELINE_MODELS if task in (*BASIC_TASKS, SPATIAL_TASK) else ()),
            "blind",
        )
        yield task, select_last_tasks({model: create_single_task(task, model) for model in models})
    overlap_experiments = (
        create_single_task("numbers-overlap25"),
        OVERLAP_MIXTURE,
        OVERLAP_PRETRAINED,
    )
    weighted_mixtures = {
        f"{percent}%": create_spatial_mixture(percent) for percent in SPATIAL_PERCENTAGES
    }
    for title, experiments in {
        "numbers, three times as long": {"film": LONG_EXPERIMENT},
        "Subsets of the relations": {
            name: create_single_task(f"relational-{name}") for name in RELATION_SUBSETS
        },
        "numbers, by overlap": {
            f"{percent}%": create_single_task(f"numbers-overlap{percent}")
            for percent in OVERLAP_PERCENTAGES
        },
        "numbers at 25%, with existential": dict(
            zip(STRATEGY_LABELS, overlap_experiments, strict=True)
        ),
        "A frozen ResNet": {
            "ResNet": STEM_EXPERIMENTS["frozen"],
            "control": STEM_EXPERIMENTS["frozen-control"],
        },
        "A fine-tuned ResNet": {
            "ResNet": STEM_EXPERIMENTS["finetuned"],
            "control": STEM_EXPERIMENTS["finetuned-control"],
        },
        "relational, with simple-spatial": dict(
            zip(STRATEGY_LABELS, MULTI_SEED_EXPERIMENTS, strict=True)
        ),
        "The same mix, by its simple share": {"50%": create_mixture(SPATIAL_TASK, "relational")}
        | weighted_mixtures,
        "Negation, with simple-spatial": {
            "mixed": create_mixture(SPATIAL_TASK, NEGATION_TASK),
            "pre-trained": create_pretrained(NEGATION_TASK),
        },
    }.items():
        yield title, select_last_tasks(experiments)
    for experiment in (experiment for group in BROAD_MIXTURES.values() for experiment in group):
        curve_specs = select_relational_tasks(experiment)
        yield f"basic + {' + '.join(curve_specs)}", curve_specs
    yield "The graph model, on all ten", select_relational_tasks(GRAPH_EXPERIMENT)
