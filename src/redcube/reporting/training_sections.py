"""Report sections on training: supervision, learning curves, and label-free metrics."""

from collections.abc import Iterator, Sequence

import numpy as np

from redcube.adaptation.registry import METHODS
from redcube.data.store import Split
from redcube.data.unlabeled import UNLABELED_SUPERVISION
from redcube.evaluation.diagnostics import (
    SNAPSHOT_IMAGES,
    ProposalDiagnostics,
    compute_pearson_correlation,
    compute_snapshot_accuracies,
    has_snapshots,
    load_snapshot,
)
from redcube.gan.train import SAMPLES_FILENAME
from redcube.loaders.labeled import TRAIN_SPLITS
from redcube.reporting import charts
from redcube.reporting.accuracy_sections import create_accuracy_cell
from redcube.reporting.blocks import (
    Block,
    Cell,
    Chart,
    Panel,
    Panels,
    Section,
    Table,
    Text,
    encode_png_uri,
)
from redcube.reporting.comparison import Comparison, EvaluatedRun, find_gradable_split
from redcube.reporting.formatting import (
    format_correlation,
    format_count,
    format_list,
    format_percent,
)
from redcube.utils.errors import RedcubeError

# The history metrics that need no target labels, and their display names.
METRIC_NAMES = {"val": "validation", "coverage": "coverage", "agreement": "agreement"}
CUTOFF_COUNT = 120
MIN_CUTOFF = 1e-12  # A logarithmic axis cannot show an entropy of 0.
NO_TARGET_REASON = "there is no condition B to measure on"


def build_training_sections(comparison: Comparison) -> list[Section]:
    builders = (
        _build_supervision_section,
        _build_estimates_section,
        _build_gan_samples_section,
        _build_curves_section,
        _build_entropy_section,
        _build_checkpoints_section,
    )
    return [section for build_section in builders if (section := build_section(comparison))]


def _build_supervision_section(comparison: Comparison) -> Section:
    def build_row(evaluated_run: EvaluatedRun) -> list[Cell]:
        config = evaluated_run.run.config
        supervision = list(evaluated_run.run.manifest["supervision"])
        method = METHODS.get(evaluated_run.method or "")
        if "unlabeled" in config and (method is None or method.USES_UNLABELED_IMAGES):
            images_text = format_count(config["unlabeled"]["images"], "unlabelled image")
            supervision = [entry for entry in supervision if entry != UNLABELED_SUPERVISION]
            supervision.append(
                f"a GAN trained on {images_text}" if config.get("gan") else images_text
            )
        description = f"adapted by {evaluated_run.method}" if evaluated_run.method else "supervised"
        if "pretraining" in config:
            description = f"pre-trained by {config['pretraining']}"
        return [
            Cell(
                description,
                f"{config['size']} {config['model']}, {format_count(config['steps'], 'step')}",
            ),
            Cell(", ".join(supervision)),
        ]

    caption = (
        "Results are comparable only in the light of what each run was given. Answers and programs "
        "are those of the training split. A view is a declared change to an image, with the "
        "concepts that it destroys or swaps."
    )
    rows = [
        (evaluated_run.name, build_row(evaluated_run))
        for evaluated_run in comparison.evaluated_runs
    ]
    return Section(
        "Supervision", [Text(caption), Table(["Run", "Training", "Given"], rows, "words")]
    )


def _build_estimates_section(comparison: Comparison) -> Section | None:
    def build_row(evaluated_run: EvaluatedRun) -> list[Cell]:
        manifest = evaluated_run.run.manifest
        evaluation = evaluated_run.evaluations.get("B")
        estimate = manifest["result"]["estimated_accuracy"]
        return [
            Cell("none") if estimate is None else Cell(format_percent(estimate)),
            create_accuracy_cell(evaluation.scores if evaluation else None),
            Cell("; ".join(map(format_list, manifest["ties"])) or "none"),
        ]

    rows = [
        (evaluated_run.name, build_row(evaluated_run))
        for evaluated_run in comparison.evaluated_runs
        if "ties" in evaluated_run.run.manifest
    ]
    if not rows:
        return None
    caption = (
        "Cross-check estimates its accuracy without any target label, as its agreement with the "
        "labels that it derived for unlabelled images kept out of training. The estimate is "
        "optimistic, since questions that it could not settle are left out, and a mistake "
        "that the model shares with those labels counts as agreement. Ties are the attributes "
        "that it found to go together in the training data."
    )
    header = ["Run", "Estimated without labels", "Measured on B", "Ties found"]
    withheld_notes = [
        Text(f"{evaluated_run.name} has no estimate. {reason}", "aside")
        for evaluated_run in comparison.evaluated_runs
        if (reason := evaluated_run.run.manifest["result"].get("estimate_withheld"))
    ]
    return Section("Estimate without labels", [Text(caption), Table(header, rows), *withheld_notes])


def _build_gan_samples_section(comparison: Comparison) -> Section | None:
    sample_paths = {
        evaluated_run.name: evaluated_run.run.path / SAMPLES_FILENAME
        for evaluated_run in comparison.evaluated_runs
    }
    panels = [
        Panel(name, Chart(encode_png_uri(path.read_bytes()), "generated images"))
        for name, path in sample_paths.items()
        if path.is_file()
    ]
    caption = "A random sample of the images that a GAN proposed in place of the real ones."
    wide_panels = Panels(panels, wide=True)
    return Section("Generated images", [Text(caption), wide_panels]) if panels else None


def _get_metric_series(evaluated_run: EvaluatedRun) -> dict[str, list[float]]:
    history = evaluated_run.run.history
    return {
        name: [entry[key] for entry in history]
        for key, name in METRIC_NAMES.items()
        if key in history[0]
    }


def _get_steps(evaluated_run: EvaluatedRun) -> list[float]:
    return [entry["step"] for entry in evaluated_run.run.history]


def _build_curves_section(comparison: Comparison) -> Section | None:
    def build_panel(evaluated_run: EvaluatedRun) -> Panel:
        chart = charts.plot_step_curves(
            _get_steps(evaluated_run),
            _get_metric_series(evaluated_run),
            evaluated_run.selected_step,
        )
        selection_rule = evaluated_run.run.config.get("select", "val")
        description = (
            f"by {METRIC_NAMES[selection_rule]}"
            if selection_rule in METRIC_NAMES
            else f"as the {selection_rule}"
        )
        return Panel(
            evaluated_run.name,
            chart,
            f"Step {evaluated_run.selected_step:,} was selected {description}.",
        )

    metric_descriptions = {
        "validation": "Validation is accuracy on labelled images that were not trained on.",
        "coverage": "Coverage is the share of training questions that the model answers "
        "confidently when they are put to unlabelled images.",
        "agreement": "Agreement is how often it gives the labels that cross-check derived.",
    }
    used_descriptions = {
        name: metric_descriptions[name]
        for evaluated_run in comparison.evaluated_runs
        for name in _get_metric_series(evaluated_run)
    }
    caption = " ".join(
        [*used_descriptions.values(), "The dotted line marks the checkpoint that was kept."]
    )
    panels = [
        build_panel(evaluated_run)
        for evaluated_run in comparison.evaluated_runs
        if _get_metric_series(evaluated_run)
    ]
    return Section("Learning curves", [Text(caption), Panels(panels)]) if panels else None


def _build_entropy_section(comparison: Comparison) -> Section:
    title = "Is a confident answer a good label?"
    if "B" not in comparison.splits:
        return Section.create_omitted(title, NO_TARGET_REASON)
    # Runs with the same initial model have identical entropies, and are plotted once.
    groups: dict[bytes, tuple[ProposalDiagnostics, list[EvaluatedRun]]] = {}
    omissions = []
    for evaluated_run in comparison.evaluated_runs:
        proposals = _evaluate_proposals(comparison, evaluated_run)
        if isinstance(proposals, str):
            omissions.append(Text(f"Left out for {evaluated_run.name}: {proposals}.", "aside"))
        else:
            groups.setdefault(proposals.entropies.tobytes(), (proposals, []))[1].append(
                evaluated_run
            )
    if not groups:
        return Section(title, omissions)
    caption = (
        f"Training questions are put to images of {comparison.format_label('B')}, whether or not "
        "they "
        "fit, and a pair is accepted if the answer's entropy is within a cut-off. A pair is valid "
        "if the question makes sense for the image, and correct if the answer is right as well, "
        "both judged from the true scene. Confidence is a good filter if these rates rise towards "
        "the left."
    )
    if any(evaluated_run.method for evaluated_run in comparison.evaluated_runs):
        caption += " The dotted line is the threshold that an adapted run fixed at its start."
    panels = [_build_entropy_panels(*group) for group in groups.values()]
    return Section(title, [Text(caption), *panels, *omissions])


def _evaluate_proposals(
    comparison: Comparison, evaluated_run: EvaluatedRun
) -> ProposalDiagnostics | str:
    """Return the initial model's results on proposed pairs, or the reason there are none."""
    run = evaluated_run.run
    device = comparison.device
    if run.config["model"] == "blind":
        return "a blind model does not look at the image"
    if evaluated_run.method and not has_snapshots(run):
        return "its snapshots are gone"
    training_split = _find_training_split(comparison, evaluated_run)
    predictor = (
        load_snapshot(run, 0, device) if evaluated_run.method else run.load_predictor(device)
    )
    proposals = training_split and ProposalDiagnostics.from_run(
        predictor, training_split, comparison.splits["B"]
    )
    return proposals or "it needs training questions with programs, and target images with scenes"


def _find_training_split(comparison: Comparison, evaluated_run: EvaluatedRun) -> Split | None:
    try:
        data = evaluated_run.run.find_labeled_data()
    except RedcubeError:  # The training data has moved: fall back to the evaluation data.
        data = comparison.data
    return find_gradable_split(data, TRAIN_SPLITS)


def _build_entropy_panels(
    proposals: ProposalDiagnostics, evaluated_runs: Sequence[EvaluatedRun]
) -> Panels:
    thresholds = sorted(
        {
            evaluated_run.run.manifest["threshold"]
            for evaluated_run in evaluated_runs
            if evaluated_run.method
        }
    )
    marker_positions = [max(threshold, MIN_CUTOFF) for threshold in thresholds]
    # Below the first percentile there are too few pairs for a rate.
    low, high = np.quantile(proposals.entropies, [0.01, 1]).clip(min=MIN_CUTOFF)
    cutoffs = np.geomspace(low, high, CUTOFF_COUNT)
    rates = proposals.compute_rates(cutoffs)
    threshold_rates = proposals.compute_rates(np.array(thresholds))
    threshold_notes = [
        f"Within the threshold: {format_percent(valid)} valid, {format_percent(correct)} correct."
        for valid, correct in zip(threshold_rates.valid, threshold_rates.correct, strict=True)
        if not np.isnan(valid)
    ]
    valid = proposals.valid.mean()
    correct = proposals.correct.mean()
    unfiltered_note = (
        f"With no filter: {format_percent(valid)} valid, {format_percent(correct)} correct."
    )
    quality = {"valid": rates.valid, "correct": rates.correct}
    return Panels(
        [
            Panel(
                "How good the accepted pairs are",
                charts.plot_cutoff_curves(cutoffs, quality, marker_positions, "accepted pairs"),
                " ".join([*threshold_notes, unfiltered_note]),
            ),
            Panel(
                "How many are accepted",
                charts.plot_cutoff_curves(
                    cutoffs, {"accepted": rates.accepted}, marker_positions, "all pairs"
                ),
                f"A cumulative histogram of the entropies of {len(proposals.entropies):,} pairs.",
            ),
        ],
        format_list(
            f"the start of {evaluated_run.name}" if evaluated_run.method else evaluated_run.name
            for evaluated_run in evaluated_runs
        ),
    )


def _build_checkpoints_section(comparison: Comparison) -> Section | None:
    title = "Can a checkpoint be chosen without labels?"
    adapted_runs = [
        evaluated_run for evaluated_run in comparison.evaluated_runs if evaluated_run.method
    ]
    if not adapted_runs:
        return None
    if "B" not in comparison.splits:
        return Section.create_omitted(title, NO_TARGET_REASON)
    caption = (
        "Each point is a checkpoint, joined to the next. A signal is fit to choose by if accuracy "
        "rises with it, that is, if Pearson's r is near 1. Each chart is zoomed to its own points. "
        f"Accuracy is measured on at most the first {SNAPSHOT_IMAGES} images of "
        f"{comparison.format_label('B')}."
    )
    notice = (
        "Target labels are used only to draw these plots and to grade the results. Adaptation saw "
        "none, and chose its checkpoint without them."
    )
    blocks: list[Block] = [Text(caption), Text(notice, "notice")]
    for evaluated_run in adapted_runs:
        if has_snapshots(evaluated_run.run):
            blocks.append(
                Panels(list(_generate_metric_panels(comparison, evaluated_run)), evaluated_run.name)
            )
        else:
            blocks.append(
                Text(f"Left out for {evaluated_run.name}: its snapshots are gone.", "aside")
            )
    return Section(title, blocks)


def _generate_metric_panels(comparison: Comparison, evaluated_run: EvaluatedRun) -> Iterator[Panel]:
    accuracies = compute_snapshot_accuracies(
        evaluated_run.run, comparison.splits["B"], comparison.device
    )
    selected_index = _get_steps(evaluated_run).index(evaluated_run.selected_step)
    for name, metric_values in _get_metric_series(evaluated_run).items():
        chart = charts.plot_accuracy_scatter(name, metric_values, accuracies, selected_index)
        correlation = compute_pearson_correlation(metric_values, accuracies)
        yield Panel(f"{name.capitalize()}: {format_correlation(correlation)}", chart)
