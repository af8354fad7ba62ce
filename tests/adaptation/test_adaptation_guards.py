"""Checkpoint selection, the veto and the estimate, on constructed histories and mock models."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import redcube
from redcube.adaptation.crosscheck.accuracy_estimate import EstimateEvidence, estimate_accuracy
from redcube.adaptation.overturn import (
    AnswerBaseline,
    compute_overturn_rate,
    select_reliable_questions,
)
from redcube.adaptation.selection import MAX_OVERTURN_RATE, SELECTORS, select_checkpoint
from redcube.data.store import Question
from redcube.data.unlabeled import UnlabeledImages
from redcube.evaluation.seen_images import SeenImageCounts, count_seen_images, load_seen_images
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.augmentations import FLATTEN, MIRROR, RECOLOR
from redcube.logic import Program

SHAPEWORLD_DATA = Path(__file__).parents[1] / "fixtures/format1/data/shapeworld"
COLOR_SHAPE = frozenset({"color", "shape"})
COLOR_MATERIAL = frozenset({"color", "material"})
SIZE_SHAPE = frozenset({"size", "shape"})
VALID_EVIDENCE = EstimateEvidence(
    correlated_pairs={COLOR_SHAPE},
    views=[MIRROR, RECOLOR],
    holdout_count=200,
    image_agreements=[1.0] * 180 + [0.9] * 20,
    is_trained_on_final_labels=True,
    start_gap=0.4,
    augmented_accuracy=(0.97, "query_shape questions right under recolor"),
)


def build_question(program):
    return Question(program, program=Program.parse(program))


COLOR_OF_LARGE = build_question("scene filter_size[large] unique query_color")
SIZE_OF_RED = build_question("scene filter_color[red] unique query_size")
SHAPE_OF_RED = build_question("scene filter_color[red] unique query_shape")
SHAPE_OF_LARGE = build_question("scene filter_size[large] unique query_shape")
RED_EXISTS = build_question("scene filter_color[red] exist")


def test_independent_labels_give_an_estimate():
    assert estimate_accuracy(VALID_EVIDENCE) == (pytest.approx(0.99), None)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"correlated_pairs": {SIZE_SHAPE}}, "shape and size, and no applied view"),
        ({"correlated_pairs": {COLOR_SHAPE, SIZE_SHAPE}}, "shape and size, and no applied view"),
        ({"views": [replace(RECOLOR, chance=0)]}, "color and shape, and no applied view"),
        ({"correlated_pairs": {COLOR_MATERIAL}, "views": [RECOLOR, FLATTEN]}, "each needs a view"),
        ({"correlated_pairs": {COLOR_MATERIAL}}, "each needs a view"),
        ({"correlated_pairs": set()}, "No correlated attributes"),
        ({"holdout_count": 10, "image_agreements": [1.0] * 10}, "images is 10"),
        ({"image_agreements": []}, "Only 0 of 200"),
        ({"image_agreements": [1.0] * 60}, "Only 60 of 200"),
        ({"holdout_count": 40, "image_agreements": [1.0] * 39 + [0.0]}, "sampling margin"),
        ({"image_agreements": [0.94] * 200}, "Agreement is 0.940"),
        ({"start_gap": 0.0}, "confirm the starting model"),
        ({"augmented_accuracy": (0.65, "shapes")}, "65% of shapes"),
        ({"augmented_accuracy": (0.92, "shapes")}, "92% of shapes"),
        ({"is_trained_on_final_labels": False}, "precedes the last relabeling"),
        ({"augmented_accuracy": None}, "too few validation questions"),
    ],
)
def test_an_unsupported_estimate_is_withheld_with_its_reason(changes, reason):
    estimate = estimate_accuracy(replace(VALID_EVIDENCE, **changes))
    assert estimate.accuracy is None
    assert reason in estimate.withheld_reason


def test_reliable_questions_involve_a_destroyed_attribute_but_not_its_correlate():
    questions = [COLOR_OF_LARGE, SIZE_OF_RED, SHAPE_OF_RED, SHAPE_OF_LARGE]
    assert select_reliable_questions(questions, [COLOR_SHAPE], [RECOLOR]) == questions[:2]
    assert select_reliable_questions(questions, [COLOR_MATERIAL], [RECOLOR, FLATTEN]) == []
    assert select_reliable_questions(questions, [COLOR_SHAPE], [MIRROR]) == []


class ChannelModel(torch.nn.Module):
    """Uses the value of one channel of a 1x1 image as the answer index."""

    def __init__(self, channel, logit):
        super().__init__()
        self.channel = channel
        self.logit = logit

    def forward(self, batch):
        answer_ids = (batch.images[batch.image_index, self.channel, 0, 0] * 255).round().long()
        return self.logit * torch.nn.functional.one_hot(answer_ids, 4).float()


def measure_overturn_rate(target_answers, control_answers, question=COLOR_OF_LARGE, logit=10):
    """Each answer is a pair of indices: the starting model's, then the checkpoint's."""
    vocabulary = redcube.Vocabulary(answers=("red", "blue", "yes", "no"))
    start, checkpoint = (
        TorchPredictor(ChannelModel(channel, logit), vocabulary, (1, 1), torch.device("cpu"))
        for channel in (0, 1)
    )
    baselines = []
    for answers in (target_answers, control_answers):
        pixels = np.array([[[[*pair, 0]]] for pair in answers], np.uint8)
        baselines.append(AnswerBaseline(start, UnlabeledImages.open(pixels, (1, 1)), [question], 0))
    return compute_overturn_rate(checkpoint, *baselines)


def test_only_confident_answers_that_change_on_the_target_count_as_overturned():
    unchanged = [(0, 0)] * 100
    changed = [(0, 1)] * 100
    assert measure_overturn_rate(changed, unchanged) == pytest.approx(1 - 0.005**0.5)
    assert measure_overturn_rate(changed[:10], unchanged) > MAX_OVERTURN_RATE
    assert measure_overturn_rate(unchanged, unchanged) == 0
    assert measure_overturn_rate(changed, unchanged, logit=1) == 0
    ill_posed = unchanged[:60] + changed[:40]
    assert measure_overturn_rate(ill_posed, ill_posed) == 0
    assert measure_overturn_rate(unchanged[:3] + changed[:1], unchanged) == 0


def test_overturned_yes_answers_are_not_diluted_by_unchanged_no_answers():
    target, control = ([(3, 3)] * 135 + [(2, answer)] * 15 for answer in (3, 2))
    assert measure_overturn_rate(target, control, RED_EXISTS) > 0.5


def build_history(*overturn_rates):
    """Every metric improves with the step."""
    return [
        {"step": step, "audited": 200, "overturn_rate": rate}
        | dict.fromkeys(("val", "coverage", "agreement"), 0.5 + step / 10)
        for step, rate in enumerate(overturn_rates)
    ]


@pytest.mark.parametrize("select", SELECTORS)
def test_a_reversed_run_keeps_the_starting_model_with_every_selector(select):
    history = build_history(0, 0.08, 0.4, 0.8)
    selection = select_checkpoint(history, SELECTORS[select])
    assert (selection.entry["step"], selection.vetoed_count, selection.is_reversed) == (0, 3, True)
    unguarded = select_checkpoint(history, SELECTORS[select], veto=False)
    assert (unguarded.entry["step"], unguarded.is_reversed) == (3, True)


def test_a_transient_overturn_vetoes_only_its_checkpoint():
    history = build_history(0, 0, 0.3, 0)
    history[2]["agreement"] = 1.0
    selection = select_checkpoint(history, SELECTORS["agreement"])
    assert (selection.entry["step"], selection.vetoed_count, selection.is_reversed) == (3, 1, False)


@pytest.mark.parametrize(
    ("image_count", "agreements", "vals", "expected_step"),
    [
        (10, (0.5, 0.95), (1.0, 0.99), 1),  # A significant gain allows a small drop in val.
        (10, (0.5, 0.6), (1.0, 0.99), 0),
        (10, (0.5, 0.95), (1.0, 0.9), 0),
        (9, (0.87, 0.95), (0.994, 0.991), 1),  # Within both tolerances, the latest wins.
        (10, (0.9, 0.5), (0.9, 0.99), 0),
        (2, (0.0, 1.0), (1.0, 0.99), 0),  # Agreement on two images is ignored.
        (2, (1.0, 0.0), (0.99, 1.0), 1),
        (0, (0.0, 0.0), (1.0, 0.999), 1),
    ],
)
def test_agreement_on_few_images_counts_only_beyond_its_standard_error(
    image_count, agreements, vals, expected_step
):
    history = [
        {"step": step, "val": val, "agreement": agreement, "audited": image_count}
        for step, (agreement, val) in enumerate(zip(agreements, vals, strict=True))
    ]
    assert SELECTORS["agreement"](history)["step"] == expected_step


@pytest.fixture
def adapt_one_step(tiny_run, tiny_ref, tmp_path, monkeypatch):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 20)
    monkeypatch.setattr("redcube.adaptation.overturn.MAX_IMAGES", 4)
    defaults = {"unlabeled": f"{tiny_ref}:test", "out": tmp_path / "adapted", "steps": 1}
    return lambda **options: redcube.adapt(tiny_run, **defaults | options)


@pytest.mark.parametrize(
    ("options", "expected_step", "vetoed_count"),
    [
        ({"method": "crosscheck", "select": "last"}, 0, 1),
        ({"method": "fixmatch"}, 0, 1),
        ({"method": "fixmatch", "veto": False}, 1, 0),
        ({"method": "disco", "select": "last"}, 1, None),
    ],
)
def test_adapt_reports_a_reversal(
    adapt_one_step, tiny_run, monkeypatch, options, expected_step, vetoed_count
):
    monkeypatch.setattr("redcube.adaptation.overturn.compute_overturn_rate", lambda *_: 0.8)
    result = adapt_one_step(**options)
    assert (result.selected_step, result.vetoed_checkpoints) == (expected_step, vetoed_count)
    start, adapted = ((run / "model.safetensors").read_bytes() for run in (tiny_run, result.run))
    assert (start == adapted) == (expected_step == 0)
    stored = redcube.Run(result.run).manifest["result"]
    assert ("overturn_rate 0.80" in (stored["warning"] or "")) == (vetoed_count is not None)
    assert stored["estimated_accuracy"] is None
    assert bool(stored["estimate_withheld"]) == (options["method"] == "crosscheck")


def test_a_small_pool_is_evaluated_on_all_images_and_gets_no_estimate(
    adapt_one_step, tiny_ref, monkeypatch
):
    def label_every_image(self, probabilities, rng):
        return np.full(
            (len(probabilities), 1, 2), (0, self.pseudo_labeler.outcomes.index("red")), np.int32
        )

    monkeypatch.setattr(
        "redcube.adaptation.crosscheck.method.Crosscheck._generate_labels", label_every_image
    )
    result = adapt_one_step(unlabeled=np.array(redcube.Dataset(tiny_ref)["test"].images[:10]))
    assert [entry["audited"] for entry in redcube.Run(result.run).history] == [10, 10]
    assert "held-out unlabeled images is 1," in result.estimate_withheld


@pytest.mark.parametrize("method", ["disco", "control"])
def test_adapt_records_the_images_that_it_used(adapt_one_step, tiny_ref, method):
    seen = load_seen_images(redcube.Run(adapt_one_step(method=method).run))
    train, test = (redcube.Dataset(tiny_ref)[name] for name in ("train", "test"))
    on_train, on_test = (count_seen_images(seen, s, np.arange(len(s))) for s in (train, test))
    assert on_train == SeenImageCounts(len(train), 0)
    assert on_test == SeenImageCounts(0, len(test) if method == "disco" else 0)


@pytest.mark.parametrize(("option", "suffix"), [("labeled", ""), ("unlabeled", ":test")])
def test_adapt_refuses_data_of_another_world(adapt_one_step, tmp_path, option, suffix):
    data = shutil.copytree(SHAPEWORLD_DATA, tmp_path / "shapeworld")
    with pytest.raises(redcube.RedcubeError, match=r"trained on CLEVR data.*is ShapeWorld data"):
        adapt_one_step(**{option: f"{data}{suffix}"})
    assert not (tmp_path / "adapted").exists()
