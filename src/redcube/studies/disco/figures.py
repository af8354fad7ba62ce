"""Figures 3 to 11. Dataset images are rendered again from their seeds, so results store none."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from redcube.data.generate import ExampleGenerator
from redcube.data.images import parse_size
from redcube.data.store import Example
from redcube.evaluation.diagnostics import compute_pearson_correlation
from redcube.reporting import charts
from redcube.reporting.blocks import (
    Block,
    Card,
    CardEntry,
    Chart,
    Gallery,
    Panel,
    Panels,
    Section,
    Text,
    encode_image_uri,
    encode_png_uri,
)
from redcube.reporting.formatting import format_correlation
from redcube.studies.disco.design import (
    COGENT,
    DISPLAY_NAMES,
    ONEHOP,
    REF_MAIN,
    REF_MATCHED,
    REF_UNBIASED,
    TREATMENT_LABELS,
    Column,
)
from redcube.studies.disco.metrics import GALLERY_IMAGE_COUNT, PERCENTILES
from redcube.studies.disco.results import DiscoResults
from redcube.studies.disco.tables import COMPARED_TREATMENTS, get_percentile_treatments
from redcube.studies.trials import STUDY_TASKS, Trial
from redcube.studies.verdicts import NotRunError

MAX_CARDS = 4
MIN_ENTROPY = 1e-12

FigureBuilder = Callable[[DiscoResults, Column], Iterator[Block]]


def build_figures(results: DiscoResults) -> list[Section]:
    def build_blocks(build_figure: FigureBuilder, columns: Sequence[Column]) -> Iterator[Block]:
        for column in columns:
            try:
                yield from build_figure(results, column)
            except NotRunError as error:
                yield Text(f"Left out: the cell {error} has not been run.", "aside")

    return [
        Section(title, list(build_blocks(*figure_spec))) for title, figure_spec in FIGURES.items()
    ]


def _build_filter_figure(results: DiscoResults, column: Column) -> Iterator[Block]:
    rates = results.get_first_result(column, "base")["filter"]
    thresholds = np.maximum(rates["entropy"], MIN_ENTROPY)
    percentile_index = PERCENTILES.index(30)
    quality = {key: rates[key] for key in ("valid", "correct")}
    quality["correct if valid"] = np.divide(rates["correct"], np.maximum(rates["valid"], 1e-9))
    measured_text = ", ".join(
        f"{series[percentile_index]:.3f} {name}" for name, series in quality.items()
    )
    count_chart = charts.plot_cutoff_curves(
        thresholds, {"accepted": rates["accepted"]}, [thresholds[percentile_index]], "pairs"
    )
    panels = [
        Panel(
            "How good the accepted pairs are",
            charts.plot_cutoff_curves(
                thresholds, quality, [thresholds[percentile_index]], "accepted pairs"
            ),
            f"At the 30th percentile: {measured_text}. The paper has 0.851, 0.821 and 0.965.",
        ),
        Panel("How many are accepted", count_chart),
    ]
    yield Panels(panels, str(column))


def _build_correlation_figure(results: DiscoResults, column: Column) -> Iterator[Block]:
    result = results.get_first_result(column, "disco")
    curve = result["curve"]
    selected_index = curve["step"].index(result["selected_step"])
    panels = [
        Panel(
            f"{name.capitalize()}: "
            + format_correlation(compute_pearson_correlation(curve[key], curve["test"])),
            charts.plot_accuracy_scatter(name, curve[key], curve["test"], selected_index),
            f"The paper has r = {published_value}.",
        )
        for key, name, published_value in (
            ("val", "validation", "−0.06"),
            ("coverage", "coverage", "0.61"),
        )
    ]
    yield Panels(panels, str(column))


def _create_curve_builder(treatments: dict[str, str]) -> FigureBuilder:
    def build_figure(results: DiscoResults, column: Column) -> Iterator[Block]:
        panels = []
        for name, treatment in treatments.items():
            result = results.get_first_result(column, treatment)
            curve = result["curve"]
            series = {"accuracy on B": curve["test"], "coverage": curve["coverage"]}
            chart = charts.plot_step_curves(curve["step"], series, result["selected_step"])
            panels.append(
                Panel(
                    name,
                    chart,
                    f"{format_correlation(compute_pearson_correlation(*series.values()))}.",
                )
            )
        yield Panels(panels, str(column))

    return build_figure


def _generate_test_example(trial: Trial, index: int) -> Example:
    size = parse_size(trial.profile.image_size)
    return ExampleGenerator(STUDY_TASKS[trial.task], size, trial.bias, trial.seed).generate_example(
        "test", index
    )


def _create_answer_builder(outcomes: dict[str, tuple[bool, bool, bool]]) -> FigureBuilder:
    """Return a builder of galleries that show the first questions with each outcome.

    `outcomes` maps a gallery's title to whether (base, DisCo-S, DisCo-G) answer correctly.
    """

    def build_figure(results: DiscoResults, column: Column) -> Iterator[Block]:
        predictions = zip(
            *(
                results.get_first_result(column, treatment)["answers"].split()
                for treatment in COMPARED_TREATMENTS
            ),
            strict=True,
        )
        examples = (
            _generate_test_example(results.get_first_trial(column, "base"), index)
            for index in range(GALLERY_IMAGE_COUNT)
        )
        example_questions = (
            (example, question) for example in examples for question in example.questions
        )
        cards: dict[tuple[bool, ...], list[Card]] = {
            correctness: [] for correctness in outcomes.values()
        }
        for answers, (example, question) in zip(predictions, example_questions, strict=False):
            lines = [
                CardEntry(TREATMENT_LABELS[treatment], answer, correct=answer == question.answer)
                for treatment, answer in zip(COMPARED_TREATMENTS, answers, strict=True)
            ]
            group = cards.get(tuple(bool(line.correct) for line in lines))
            if group is not None:
                label_line = CardEntry("truth", question.answer or "")
                group.append(
                    Card(encode_image_uri(example.image), question.text, [label_line, *lines])
                )
        for name, correctness in outcomes.items():
            count_text = f"{len(cards[correctness])} in the first {GALLERY_IMAGE_COUNT} images"
            yield Gallery(f"{name}: {count_text}", cards[correctness][:MAX_CARDS])

    return build_figure


def _build_proposal_figure(results: DiscoResults, column: Column) -> Iterator[Block]:
    results.get_first_result(column, "gan")
    grid_path = results.get_first_trial(column, "gan").result_file.with_suffix(".png")
    chart = Chart(encode_png_uri(grid_path.read_bytes()), "generated and real images")
    caption = "Above, generated images. Below each, the nearest that the GAN was trained on."
    yield Panels([Panel(DISPLAY_NAMES[column.task], chart, caption)], wide=True)


def _build_entropy_figure(results: DiscoResults, column: Column) -> Iterator[Block]:
    cards = [
        Card(
            encode_image_uri(
                _generate_test_example(results.get_first_trial(column, "base"), pair["row"]).image
            ),
            pair["question"],
            [
                CardEntry("truth", pair["truth"] or "no referent"),
                CardEntry(
                    "base", pair["said"], f"{pair['entropy']:.4f}", pair["said"] == pair["truth"]
                ),
            ],
        )
        for pair in results.get_first_result(column, "base")["examples"]
    ]
    yield Gallery(f"{column}, from low entropy to high", cards)


_MAIN_COLUMNS = (REF_MAIN, REF_MATCHED)
_THRESHOLD_TREATMENTS = {
    f"{percentile}th percentile": treatment
    for percentile, treatment in get_percentile_treatments().items()
    if percentile < 50
}
FIGURES: dict[str, tuple[FigureBuilder, Sequence[Column]]] = {
    "Figure 3: the entropy filter": (_build_filter_figure, _MAIN_COLUMNS),
    "Figure 4: signals against accuracy": (_build_correlation_figure, _MAIN_COLUMNS),
    "Figures 5 and 6: proposals": (_build_proposal_figure, (REF_MAIN, ONEHOP, COGENT)),
    "Figure 7: accuracy over training": (
        _create_curve_builder({TREATMENT_LABELS["control"]: "control"} | _THRESHOLD_TREATMENTS),
        _MAIN_COLUMNS,
    ),
    "Figure 8: too high a threshold": (
        _create_curve_builder({"90th percentile": "disco-90"}),
        _MAIN_COLUMNS,
    ),
    "Figure 9: DisCo-G over training": (
        _create_curve_builder({"DisCo-G": "disco-g"}),
        _MAIN_COLUMNS,
    ),
    "Figure 10: pairs by entropy": (_build_entropy_figure, _MAIN_COLUMNS),
    "Figures 5 and 11: answers side by side": (
        _create_answer_builder(
            {
                "Both variants beat the base": (False, True, True),
                "Only G does": (False, False, True),
                "Only S does": (False, True, False),
                "Neither does": (False, False, False),
            }
        ),
        (REF_UNBIASED,),
    ),
}
