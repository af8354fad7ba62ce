import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from torch import nn

from redcube import Dataset, Run, adapt, evaluate, generate, train, vocabulary_of
from redcube.evaluation.diagnostics import (
    ProposalDiagnostics,
    SplitEvaluation,
    compute_pearson_correlation,
    compute_snapshot_accuracies,
    group_rows_by_outcome,
    load_snapshot,
)
from redcube.inference.predictor import TorchPredictor
from redcube.logic import compute_answer
from redcube.models.question_only import QuestionOnlyModel


class OracleModel(nn.Module):
    """Answers well-posed questions from the true scene, incorrectly for `corrupted_labels`."""

    def __init__(self, split, vocabulary, corrupted_labels):
        super().__init__()
        self.scenes = {example.image.tobytes(): example.scene for example in split}
        self.answer_ids = vocabulary.answer_ids
        self.corrupted_labels = corrupted_labels

    def forward(self, batch):
        pixels = (255 * batch.images).round().byte().permute(0, 2, 3, 1).numpy()
        logits = torch.zeros(len(batch.questions), len(self.answer_ids))
        for row, (image, program) in enumerate(zip(batch.image_index, batch.programs, strict=True)):
            label = compute_answer(program, self.scenes[pixels[image].tobytes()])
            if label in self.corrupted_labels:
                logits[row, self.answer_ids[label] - 1] = 6
            elif label:
                logits[row, self.answer_ids[label]] = 20
        return logits


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("data")
    generate("clevr-ref", out=output_directory, images=40, size="48x32")
    return Dataset(output_directory)


def create_oracle_predictor(data, corrupted_labels=()):
    vocabulary = vocabulary_of(data.path)
    model = OracleModel(data["unseen"], vocabulary, corrupted_labels)
    return TorchPredictor(model, vocabulary, data.image_size, torch.device("cpu"))


def get_labels(split):
    return split.question_table["answer"].to_pylist()


def test_evaluation_is_limited_to_max_images(data):
    split = data["unseen"]
    evaluation = SplitEvaluation.from_predictor(
        create_oracle_predictor(data, ["cube"]), split, max_images=7
    )
    expected = [label != "cube" for label in get_labels(split)[: split.question_starts[7]]]
    assert evaluation.correct == dict(enumerate(expected))
    assert evaluation.image_count == 7
    assert evaluation.scores.accuracy == pytest.approx(np.mean(expected))
    assert evaluation.scores.accuracy < 1


def test_outcomes_compare_the_first_run_with_the_last(data):
    split = data["unseen"]
    first, middle, last = (
        SplitEvaluation.from_predictor(create_oracle_predictor(data, corrupted_labels), split)
        for corrupted_labels in (["cube", "metal"], [], ["metal", "small"])
    )

    def group_labels(evaluations):
        outcomes = group_rows_by_outcome(evaluations)
        assert sum(map(len, outcomes.values())) == len(get_labels(split))
        return {name: {get_labels(split)[row] for row in rows} for name, rows in outcomes.items()}

    assert group_labels([first, middle, last]) == {
        "fixed": {"cube"},
        "still wrong": {"metal"},
        "broken": {"small"},
        "still right": set(get_labels(split)) - {"cube", "metal", "small"},
    }
    assert group_labels([first])["wrong"] == {"cube", "metal"}


def test_proposals_are_labeled_from_the_target_scene(data):
    proposals = ProposalDiagnostics.from_run(
        create_oracle_predictor(data, ["cube"]), data["train"], data["unseen"]
    )
    # The oracle's entropy has three levels: correct, deliberately incorrect, and ill posed.
    is_correct = proposals.entropies < 0.01
    is_well_posed = proposals.entropies < 2
    assert 0 < is_correct.sum() < is_well_posed.sum() < len(is_correct)
    assert proposals.valid.tolist() == is_well_posed.tolist()
    assert proposals.correct.tolist() == is_correct.tolist()


def test_rates_are_cumulative_and_undefined_where_nothing_is_accepted():
    proposals = ProposalDiagnostics(
        entropies=np.array([0.3, 0.1, 0.9, 0.2]),
        valid=np.array([True, True, False, False]),
        correct=np.array([False, True, False, False]),
        pairs=[],
    )
    rates = proposals.compute_rates(np.array([0.05, 0.1, 0.3, 1.0]))
    np.testing.assert_allclose(rates.accepted, [0, 1 / 4, 3 / 4, 1])
    np.testing.assert_allclose(rates.valid, [np.nan, 1, 2 / 3, 2 / 4])
    np.testing.assert_allclose(rates.correct, [np.nan, 1, 1 / 3, 1 / 4])


def test_snapshots_cover_all_steps_and_do_not_modify_the_user_module(data, tmp_path):
    torch.manual_seed(0)
    model = QuestionOnlyModel(vocabulary_of(data.path), 8, 16)
    base = tmp_path / "base"
    adapted = tmp_path / "adapted"
    train(data.path, out=base, model=model, steps=1)
    base_accuracy = evaluate(Run(base, model), data=data.path, split="unseen").accuracy
    options = {"method": "control", "steps": 3, "rate": 0.3}
    adapt(Run(base, model), unlabeled=data["test"].images[:], out=adapted, **options)
    run = Run(adapted, model)
    adapted_accuracy = evaluate(run, data=data.path, split="unseen").accuracy
    selected_weight = model.classifier[0].weight.clone()

    accuracies = compute_snapshot_accuracies(run, data["unseen"], "cpu")
    assert base_accuracy != adapted_accuracy
    assert (accuracies[0], accuracies[-1], len(accuracies)) == (base_accuracy, adapted_accuracy, 4)
    assert not load_snapshot(run, 0, "cpu").model.classifier[0].weight.equal(selected_weight)
    assert model.classifier[0].weight.equal(selected_weight)


def test_pearson_matches_scipy():
    xs, ys = np.random.default_rng(0).random((2, 11)).tolist()
    assert compute_pearson_correlation(xs, ys) == pytest.approx(pearsonr(xs, ys).statistic)


@pytest.mark.parametrize(
    ("xs", "ys"), [([0, 1], [0, 1]), ([0.1] * 3, [1, 2, 3]), ([1, 2, 3], [0.1] * 3)]
)
def test_pearson_is_undefined_without_variation_or_a_third_point(xs, ys):
    assert compute_pearson_correlation(xs, ys) is None
