"""The columns of the paper's tables, and the trials that produce their values."""

from dataclasses import replace
from typing import NamedTuple

from redcube.studies.treatments import ABLATION_PERCENTILES
from redcube.studies.trials import Budget, Trial

DISPLAY_NAMES = {
    "ref": "Ref",
    "onehop": "OneHop",
    "cogent": "CoGenT",
    "film": "FiLM",
    "tbd": "TbD-net",
    "nscl": "NS-CL",
}


class Column(NamedTuple):
    task: str
    bias: float
    model: str = "film"

    def __str__(self) -> str:
        model = "" if self.model == "film" else f", {DISPLAY_NAMES[self.model]}"
        return f"{DISPLAY_NAMES[self.task]} {100 * self.bias:g}%{model}"


REF_UNBIASED = Column("ref", 0.0)
REF_LOW_BIAS = Column("ref", 0.001)
REF_MAIN = Column("ref", 0.005)
ONEHOP = Column("onehop", 0.005)
COGENT = Column("cogent", 0.005)
TBD = Column("ref", 0.005, "tbd")
NSCL = Column("ref", 0.005, "nscl")
# The bias at which a compact base model approximately matches the paper's accuracy on B, 0.93.
REF_MATCHED = Column("ref", 0.18)

QUICK_BUDGETS = {
    **dict.fromkeys([REF_UNBIASED, REF_LOW_BIAS, REF_MAIN, TBD], Budget(adapting=1_000)),
    NSCL: Budget(adapting=600),
    REF_MATCHED: Budget(adapting=2_000),
    ONEHOP: Budget(adapting=1_500),
    COGENT: Budget(images=10_000, training=2_000, adapting=1_000),
}
TREATMENT_LABELS = {
    "base": "base",
    "vae": "+ VAE",
    "simclr": "+ SimCLR",
    "disco": "+ DisCo-S",
    "disco-g": "+ DisCo-G",
    "control": "labelled only",
    "batchnorm": "batch norm only",
}
ABLATIONS = ("disco-unfiltered", *(f"disco-{percentile}" for percentile in ABLATION_PERCENTILES))


def plan_trials(template: Trial) -> list[Trial]:
    """Derive a trial from `template` for every column and treatment.

    REF_MAIN uses all of the profile's seeds. The other columns use only the first.
    """
    seeds = template.profile.seeds
    trials = []
    for column, budget in QUICK_BUDGETS.items():
        first_trial = replace(template, **column._asdict(), seed=seeds[0])
        if template.profile.size == "compact":
            first_trial = replace(first_trial, budget=budget)
        treatments = list(TREATMENT_LABELS)
        # All columns with the same task and seed share one GAN.
        if column in (REF_MAIN, ONEHOP, COGENT):
            treatments.append("gan")
        for seed in seeds if column == REF_MAIN else seeds[:1]:
            trials += [replace(first_trial, seed=seed, arm=treatment) for treatment in treatments]
        if column in (REF_MAIN, REF_MATCHED):
            trials += [replace(first_trial, arm=treatment) for treatment in ABLATIONS]
    return trials


def get_column(trial: Trial) -> Column:
    return Column(trial.task, trial.bias, trial.model)
