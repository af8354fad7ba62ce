"""Tables 1 to 7 of the paper, with each measured value next to the published value."""

from collections.abc import Iterable, Sequence

from redcube.reporting.blocks import Cell, Section, Table, Text
from redcube.studies.disco import published
from redcube.studies.disco.design import (
    COGENT,
    DISPLAY_NAMES,
    NSCL,
    ONEHOP,
    REF_LOW_BIAS,
    REF_MAIN,
    REF_MATCHED,
    REF_UNBIASED,
    TBD,
    TREATMENT_LABELS,
    Column,
)
from redcube.studies.disco.results import DiscoResults
from redcube.studies.treatments import ABLATION_PERCENTILES
from redcube.studies.verdicts import format_table_cell

COMPARED_TREATMENTS = ("base", "disco", "disco-g")


def build_tables(results: DiscoResults) -> list[Section]:
    film_columns = [
        (column, "test")
        for column in (REF_UNBIASED, REF_LOW_BIAS, REF_MAIN, REF_MATCHED, ONEHOP, COGENT)
    ]
    film_columns.insert(3, (REF_MAIN, "B"))
    caption = (
        "Accuracy on the test split, whose images are also the unlabelled pool, or on the unseen "
        "split. The paper's figure is in brackets, and ± is the standard deviation over seeds."
    )
    return [
        Section("Table 1: FiLM", [Text(caption), _build_treatment_table(results, film_columns)]),
        Section("Table 2: TbD-net", [_build_treatment_table(results, [(TBD, "test"), (TBD, "B")])]),
        Section("Table 3: NS-CL", [_build_treatment_table(results, [(NSCL, "test"), (NSCL, "B")])]),
        _build_ablation_section(results),
        _build_selection_section(results),
        _build_percentile_section(results),
        _build_object_section(results),
        _build_gan_section(results),
    ]


def _iterate_values(
    results: DiscoResults,
    column: Column,
    treatment: str,
    *key_path: str,
    first_seed_only: bool = False,
) -> Iterable[float]:
    """Lazily yield each seed's value at `key_path` (one or two keys), skipping missing values."""
    for result in (
        [results.get_first_result(column, treatment)]
        if first_seed_only
        else results.get_seed_results(column, treatment)
    ):
        metrics = result[key_path[0]] if key_path[1:] else result
        if key_path[-1] in metrics:
            yield metrics[key_path[-1]]


def _format_accuracy(
    results: DiscoResults, column: Column, treatment: str, key: str, first_seed_only: bool = False
) -> Cell:
    published_value = published.ACCURACIES.get((column, treatment, key))
    return format_table_cell(
        _iterate_values(results, column, treatment, key, first_seed_only=first_seed_only),
        published_value,
    )


def _build_treatment_table(results: DiscoResults, columns: Sequence[tuple[Column, str]]) -> Table:
    return Table(
        ["", *(f"{column}, unseen" if key == "B" else str(column) for column, key in columns)],
        [
            (name, [_format_accuracy(results, column, treatment, key) for column, key in columns])
            for treatment, name in TREATMENT_LABELS.items()
        ],
    )


def _build_ablation_section(results: DiscoResults) -> Section:
    ablations = {
        "base": ("base", "test"),
        "no filter, last checkpoint": ("disco-unfiltered", "test_by_last"),
        "filter, last checkpoint": ("disco", "test_by_last"),
        "filter, chosen by validation": ("disco", "test_by_val"),
        "filter, chosen by coverage": ("disco", "test"),
    }
    rows = [
        (
            name,
            [
                _format_accuracy(results, column, *ablation, first_seed_only=True)
                for column in (REF_MAIN, REF_MATCHED)
            ],
        )
        for name, ablation in ablations.items()
    ]
    table = Table(["First seed", str(REF_MAIN), str(REF_MATCHED)], rows)
    return Section("Table 4: the filter and the choice of checkpoint", [table])


def _build_selection_section(results: DiscoResults) -> Section:
    keys = "test_by_val", "test"
    rows = [
        (
            f"{column} {TREATMENT_LABELS[treatment]}",
            [_format_accuracy(results, column, treatment, key) for key in keys],
        )
        for column in (REF_MAIN, REF_MATCHED, TBD, NSCL)
        for treatment in COMPARED_TREATMENTS[1:]
    ]
    table = Table(["", "By validation", "By coverage"], rows)
    return Section("Table 5: what the checkpoint is chosen by", [table])


def get_percentile_treatments() -> dict[int, str]:
    treatments = {percentile: f"disco-{percentile}" for percentile in ABLATION_PERCENTILES} | {
        30: "disco"
    }
    return dict(sorted(treatments.items()))


def _build_percentile_section(results: DiscoResults) -> Section:
    def format_row(percentile: int, treatment: str) -> list[Cell]:
        main_values, matched_values = (
            _iterate_values(results, column, treatment, "test", first_seed_only=True)
            for column in (REF_MAIN, REF_MATCHED)
        )
        return [
            format_table_cell(main_values, published.ACCURACY_BY_PERCENTILE.get(percentile)),
            format_table_cell(matched_values),
        ]

    rows = [
        (f"{percentile}th percentile", format_row(percentile, treatment))
        for percentile, treatment in get_percentile_treatments().items()
    ]
    return Section(
        "Table 6: the threshold", [Table(["First seed", str(REF_MAIN), str(REF_MATCHED)], rows)]
    )


def _build_object_section(results: DiscoResults) -> Section:
    rows = [
        (
            name,
            [
                format_table_cell(
                    _iterate_values(results, REF_UNBIASED, treatment, "by_object", name),
                    published_value,
                )
                for treatment, published_value in zip(
                    COMPARED_TREATMENTS, published_values, strict=True
                )
            ],
        )
        for name, published_values in published.ACCURACY_BY_OBJECT.items()
    ]
    table = Table(
        [
            f"{REF_UNBIASED}, unseen",
            *(TREATMENT_LABELS[treatment] for treatment in COMPARED_TREATMENTS),
        ],
        rows,
    )
    return Section("Table 7: by the object asked about", [table])


def _build_gan_section(results: DiscoResults) -> Section:
    metrics = {"objects_per_image": "Objects per image", "whole": "Whole", "held_out": "B pairs"}
    rows = [
        (
            f"{DISPLAY_NAMES[column.task]}, {image_source}",
            [
                format_table_cell(_iterate_values(results, column, "gan", image_source, metric))
                for metric in metrics
            ],
        )
        for column in (REF_MAIN, ONEHOP, COGENT)
        for image_source in ("generated", "real")
    ]
    caption = (
        "These figures are model-labelled, by an NS-CL model that was trained on Ref with all "
        "combinations. An object is whole if that model is 90% sure of it and of each of its "
        "attributes. B pairs are the whole objects that show a held-out combination."
    )
    return Section("What the GANs draw", [Text(caption), Table(["", *metrics.values()], rows)])
