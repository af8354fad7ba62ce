"""The study's experiments. Each trains one model on a task mixture, or continues a parent."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from redcube.studies.trials import Trial
from redcube.utils.types import Json
from redcube.worlds.shapeworld.forms import RELATIONS
from redcube.worlds.shapeworld.task import TASKS, ShapeWorldTask

ALL_TASKS = tuple(name.removeprefix("shapeworld-") for name in TASKS)
BASIC_TASKS = ("existential", "logical", "numbers", "quantifiers")
RELATIONAL_TASKS = ("relational", "implicit-relational", "superlatives")
SIMPLE_TASKS = ("single-shape", "simple-spatial")
SPATIAL_TASK = "simple-spatial"
NEGATION_TASK = "relational-negation"
BASELINE_MODELS = ("cnn-lstm", "cnn-lstm-sa")
RELATION_SUBSETS = {
    "spatial": RELATIONS[:4],
    "comparative": RELATIONS[4:8],
    "matching": RELATIONS[10:],
}
OVERLAP_PERCENTAGES = (5, 10, 25)
SPATIAL_PERCENTAGES = (45, 60)

TASK_VARIANTS: dict[str, ShapeWorldTask] = {name: TASKS[f"shapeworld-{name}"] for name in ALL_TASKS}
TASK_VARIANTS |= {
    f"relational-{name}": replace(TASK_VARIANTS["relational"], relations=relations)
    for name, relations in RELATION_SUBSETS.items()
}
TASK_VARIANTS |= {
    f"{name}-overlap{percent}": replace(TASK_VARIANTS[name], overlap=percent / 100)
    for name in ("existential", "numbers")
    for percent in OVERLAP_PERCENTAGES
}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    tasks: tuple[str, ...]
    weights: tuple[int, ...] = ()
    """Mixture weights in percent, one per task. Empty means equal weights."""
    model: str = "film"
    parent: "Experiment | None" = None
    """The experiment whose final weights initialize this one."""
    stem: str = ""
    """`frozen` or `finetuned` ResNet. With `-control`, the default stem with that budget."""
    is_published: bool = True
    """Whether the data and the step count follow the paper instead of redcube's defaults."""
    adaptation_method: str = ""
    """If set, `parent` is adapted to the test images with this method instead of trained."""
    is_streamed: bool = False
    is_long: bool = False
    """Whether `quick` trains on as many captions as the paper's FiLM needed to learn the task."""

    @property
    def name(self) -> str:
        """For example `existential-cnn-lstm` or `relational-after-simple-spatial`."""
        weights = [f"{weight}%" for weight in self.weights] or [""] * len(self.tasks)
        mixture = "+".join(weight + task for weight, task in zip(weights, self.tasks, strict=True))
        mixture = (
            "all" if self.tasks == ALL_TASKS else mixture.replace("+".join(BASIC_TASKS), "basic")
        )
        parts = [
            mixture,
            self.model if self.model != "film" else "",
            self.stem,
            f"after-{self.parent.name}" if self.parent and not self.adaptation_method else "",
            self.adaptation_method,
            "long" if self.is_long else "",
            "" if self.is_published else "default",
        ]
        return "-".join(part for part in parts if part)


def create_single_task(task: str, model: str = "film") -> Experiment:
    return Experiment(tasks=(task,), model=model)


def create_mixture(*tasks: str) -> Experiment:
    return Experiment(tasks=tasks)


def create_pretrained(task: str) -> Experiment:
    """Return the experiment that trains on `task` after pretraining on SPATIAL_TASK."""
    return Experiment(tasks=(task,), parent=create_single_task(SPATIAL_TASK))


def create_spatial_mixture(percent: int) -> Experiment:
    """Return the mixture of `percent`% SPATIAL_TASK with `relational`."""
    return Experiment(tasks=(SPATIAL_TASK, "relational"), weights=(percent, 100 - percent))


def create_with_defaults(task: str, model: str) -> Experiment:
    return Experiment(tasks=(task,), model=model, is_published=False)


def create_adapted(task: str, method: str) -> Experiment:
    return Experiment(tasks=(task,), parent=create_single_task(task), adaptation_method=method)


OVERLAP_MIXTURE = create_mixture("existential-overlap25", "numbers-overlap25")
OVERLAP_PRETRAINED = replace(OVERLAP_MIXTURE, parent=create_single_task("existential-overlap25"))
STEM_EXPERIMENTS = {
    stem: Experiment(tasks=("existential",), stem=stem)
    for stem in ("frozen", "frozen-control", "finetuned", "finetuned-control")
}
BROAD_MIXTURES = {
    added_count: [
        create_mixture(*BASIC_TASKS, *added_tasks)
        for added_tasks in combinations(RELATIONAL_TASKS, added_count)
    ]
    for added_count in (1, 2, 3)
}
MULTI_SEED_EXPERIMENTS = (
    create_single_task("relational"),
    create_mixture(SPATIAL_TASK, "relational"),
    create_pretrained("relational"),
)
LONG_EXPERIMENT = Experiment(tasks=("numbers",), is_long=True)
GRAPH_EXPERIMENT = Experiment(tasks=ALL_TASKS, model="graph", is_published=False, is_streamed=True)
# The paper's captions leak the label, so chance level is the blind model's accuracy on that data.
BLIND_BASELINE_TASKS = (
    *ALL_TASKS,
    *(f"relational-{name}" for name in RELATION_SUBSETS),
    "numbers-overlap25",
)

EXPERIMENT_GROUPS: Mapping[str, list[Experiment]] = {
    "main": [
        *(create_single_task(task) for task in ALL_TASKS if task != NEGATION_TASK),
        *(
            create_single_task(task, model)
            for task in (*BASIC_TASKS, SPATIAL_TASK)
            for model in BASELINE_MODELS
        ),
    ],
    "Three times as long": [LONG_EXPERIMENT],
    "Subsets of the relations": [
        create_single_task(f"relational-{name}") for name in RELATION_SUBSETS
    ],
    "Overlap": [
        create_single_task("existential-overlap25"),
        *(create_single_task(f"numbers-overlap{percent}") for percent in OVERLAP_PERCENTAGES),
        *(OVERLAP_MIXTURE, OVERLAP_PRETRAINED),
    ],
    "ResNet stems": list(STEM_EXPERIMENTS.values()),
    "Mixing and pre-training": [
        *MULTI_SEED_EXPERIMENTS,
        *map(create_spatial_mixture, SPATIAL_PERCENTAGES),
        *(create_mixture(SPATIAL_TASK, NEGATION_TASK), create_pretrained(NEGATION_TASK)),
    ],
    "Broad mixes": [experiment for group in BROAD_MIXTURES.values() for experiment in group],
    "Beyond the paper": [
        *(GRAPH_EXPERIMENT, create_with_defaults("existential", "film")),
        *(
            create_adapted(task, method)
            for task in SIMPLE_TASKS
            for method in ("crosscheck", "control")
        ),
    ],
    "blind": [
        *(create_with_defaults(task, "blind") for task in ALL_TASKS),
        *(create_single_task(task, "blind") for task in BLIND_BASELINE_TASKS),
    ],
}


@dataclass(frozen=True)
class TrialBudget:
    """Training images, steps and captions per image. None selects the command's default."""

    images: int | None = None
    steps: int | None = None
    questions: int = 8


QUICK_BUDGET = TrialBudget(30_000, 5_000)
PAPER_BUDGET = TrialBudget(500_000, 100_000, questions=1)
QUICK_STEM_BUDGET = TrialBudget(2_000, 500)  # a ResNet processes about 20 images/s on a CPU
QUICK_FINETUNED_BUDGET = TrialBudget(2_000, 100)
QUICK_ADAPTATION_STEPS = {"single-shape": 1_500, SPATIAL_TASK: 6_000}
QUICK_LONG_BUDGET = replace(QUICK_BUDGET, steps=15_000)
BLIND_BUDGET = TrialBudget(10_000, 1_000)


@dataclass(frozen=True, kw_only=True)
class ShapeWorldTrial(Trial):
    """An experiment with one seed."""

    experiment: Experiment

    @property
    def name(self) -> str:
        return f"{self.experiment.name}-{self.seed}"

    @property
    def resolved_budget(self) -> TrialBudget:
        experiment = self.experiment
        profile = self.profile
        if not experiment.is_published:
            budget = BLIND_BUDGET if experiment.model == "blind" else TrialBudget()
        elif profile.size == "paper":
            budget = PAPER_BUDGET
        elif experiment.adaptation_method:
            budget = replace(QUICK_BUDGET, steps=QUICK_ADAPTATION_STEPS[self.task])
        elif experiment.stem:
            budget = (
                QUICK_FINETUNED_BUDGET
                if experiment.stem.startswith("finetuned")
                else QUICK_STEM_BUDGET
            )
        else:
            budget = QUICK_LONG_BUDGET if experiment.is_long else QUICK_BUDGET
        return replace(
            budget, images=profile.images or budget.images, steps=profile.steps or budget.steps
        )

    @property
    def settings(self) -> dict[str, Json]:
        return super().settings | {"budget": vars(self.resolved_budget)}


def plan_trials(template: Trial) -> list[Trial]:
    """Derive a trial from `template` for every experiment.

    MULTI_SEED_EXPERIMENTS and their parent use all `profile.seeds`; the others use the first.
    """
    experiments = dict.fromkeys(
        experiment for group in EXPERIMENT_GROUPS.values() for experiment in group
    )
    parents = {experiment.parent for experiment in experiments}
    seeds = template.profile.seeds
    return [
        ShapeWorldTrial(
            experiment=experiment,
            task="+".join(experiment.tasks),
            model=experiment.model,
            seed=seed,
            arm="base" if experiment in parents else "run",
            profile=template.profile,
            directory=template.directory,
            device=template.device,
        )
        for experiment in experiments
        for seed in (
            seeds
            if experiment in (*MULTI_SEED_EXPERIMENTS, create_single_task(SPATIAL_TASK))
            else seeds[:1]
        )
    ]
