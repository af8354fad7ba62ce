import csv
import importlib.util
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import redcube
from redcube import Dataset, RedcubeError, Run
from redcube.adaptation.crosscheck.accuracy_estimate import estimate_accuracy
from redcube.adaptation.crosscheck.method import Crosscheck
from redcube.adaptation.default_views import get_adaptation_views
from redcube.adaptation.methods.disco import Disco
from redcube.adaptation.registry import METHODS
from redcube.adaptation.selection import SELECTORS
from redcube.data.unlabeled import UnlabeledImages
from redcube.inference.run import get_snapshot_path
from redcube.loaders.labeled import TrainingData
from redcube.storage.atomic import write_json
from redcube.storage.directories import read_json
from redcube.studies.trials import STUDY_TASKS

STEPS = 6


@pytest.fixture(autouse=True)
def reduce_coverage_sample(monkeypatch):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 60)


def adapt(run, data, out, **options):
    options = {"unlabeled": f"{data}:test", "steps": STEPS} | options
    return redcube.adapt(run, out=out, **options)


def read_outputs(run):
    files = [run / "model.safetensors", run / "history.json", *sorted(run.glob("snapshots/*"))]
    return [file.read_bytes() for file in files]


def rewrite_columns(path, **columns):
    manifest_path = path.parents[1] / "manifest.json"
    manifest = read_json(manifest_path)
    manifest.pop("files", None)  # the digests would reject the edited file
    write_json(manifest_path, manifest)
    table = pa.ipc.open_file(path.read_bytes()).read_all()
    for name, transform in columns.items():
        index = table.schema.get_field_index(name)
        table = table.set_column(index, table.schema.field(index), transform(table[name]))
    with pa.ipc.new_file(str(path), table.schema) as file:
        file.write_table(table)


@pytest.mark.parametrize("method", METHODS)
def test_target_labels_do_not_affect_the_outputs(method, tiny_ref, tiny_run, tmp_path):
    shuffled_data = shutil.copytree(tiny_ref, tmp_path / "data")

    def shuffle(column):
        return column.take(np.random.default_rng(0).permutation(len(column)))

    for split in ("test", "unseen"):
        rewrite_columns(
            shuffled_data / split / "questions.arrow", answer=shuffle, program=shuffle, text=shuffle
        )
        rewrite_columns(shuffled_data / split / "examples.arrow", scene=shuffle)
        np.save(shuffled_data / split / "masks.npy", Dataset(tiny_ref)[split].masks[::-1])
    manifest = shuffled_data / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"shape": "cube"', '"shape": "sphere"'))
    assert Dataset(shuffled_data).held_out != Dataset(tiny_ref).held_out

    original_run, shuffled_run = (
        adapt(tiny_run, data, tmp_path / name, method=method, labeled=data).run
        for name, data in (("original", tiny_ref), ("shuffled", shuffled_data))
    )
    assert read_outputs(original_run) == read_outputs(shuffled_run)
    assert len(set(read_outputs(original_run)[2:])) == STEPS + 1  # every step changed the weights


@pytest.mark.parametrize("method", ["crosscheck", "disco"])
def test_resumed_run_equals_uninterrupted_run(method, tiny_ref, tiny_run, tmp_path, stop_at):
    uninterrupted = adapt(tiny_run, tiny_ref, tmp_path / "uninterrupted", method=method)
    with stop_at(STEPS - 1):
        adapt(tiny_run, tiny_ref, tmp_path / "resumed", method=method)
    resumed = adapt(tiny_run, tiny_ref, tmp_path / "resumed", method=method, resume=True)
    assert read_outputs(resumed.run) == read_outputs(uninterrupted.run)


def test_image_directory_and_split_give_the_same_pool(tiny_ref, tmp_path):
    images = Dataset(tiny_ref)["test"].images
    (tmp_path / "nested").mkdir()
    (tmp_path / "notes.txt").write_text("not an image")
    for row, image in enumerate(images):
        Image.fromarray(image).convert("RGBA").save(tmp_path / "nested" / f"{row:03d}.PNG")
    directory, split = (
        UnlabeledImages.open(path, (48, 32)) for path in (tmp_path, f"{tiny_ref}:test")
    )
    assert directory.compute_fingerprint() == split.compute_fingerprint()


def test_disco_fixes_its_threshold_at_the_percentile(tiny_ref, tiny_run, tmp_path):
    result = adapt(tiny_run, tiny_ref, tmp_path, method="disco", percentile=40)
    coverages = [entry["coverage"] for entry in Run(tmp_path).history]
    assert coverages[0] == pytest.approx(0.4, abs=0.02)
    assert len(set(coverages)) > 2
    assert result.coverage == max(coverages)


def test_disco_trains_when_no_pseudo_label_is_accepted(tiny_ref, tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Disco,
        "compute_acceptance_mask",
        lambda self, log_probs: torch.zeros(len(log_probs), dtype=bool),
    )
    run = Run(adapt(tiny_run, tiny_ref, tmp_path, method="disco").run)
    first, last = (run.load_predictor(step=step).model.film_generator.weight for step in (0, STEPS))
    assert (first - last).abs().max() > 1e-3


def test_disco_weights_both_halves_equally_at_any_acceptance_rate(
    tiny_ref, tiny_run, tmp_path, monkeypatch
):
    forward_concatenated = Disco.forward_concatenated
    gradients = []

    def forward_with_hooks(self, *batches):
        # Equal logits give each question a gradient of known size, times its weight in the loss.
        logits, auxiliary_loss = forward_concatenated(self, *batches)
        zero_logits = [tensor - tensor.detach() for tensor in logits]
        for tensor in zero_logits:
            tensor.register_hook(
                lambda grad: gradients.append((len(grad), grad.abs().sum().item()))
            )
        return zero_logits, auxiliary_loss

    monkeypatch.setattr(Disco, "forward_concatenated", forward_with_hooks)
    adapt(tiny_run, tiny_ref, tmp_path, method="disco", steps=1)
    (count, weight), (other_count, other_weight) = gradients
    assert count != other_count
    assert weight == pytest.approx(other_weight)


def test_agreement_selects_only_a_better_checkpoint_within_the_val_tolerance():
    def select_step(*metrics, image_count=200):
        history = [
            {"step": step, "val": val, "agreement": agreement, "audited": image_count}
            for step, (val, agreement) in enumerate(metrics)
        ]
        return SELECTORS["agreement"](history)["step"]

    assert select_step((0.99, 0.7), (0.99, 0.9), (0.99, 0.8)) == 1
    assert select_step((0.99, 0.7), (0.95, 0.9)) == 0
    assert [select_step((0.99, 0.7), (0.975, 0.9), image_count=count) for count in (2, 200)] == [
        0,
        1,
    ]
    assert select_step((0.99, 0.7), (0.99, 0.7)) == 0


def test_degraded_adaptation_selects_the_starting_model(tiny_ref, tiny_run, tmp_path):
    assert adapt(tiny_run, tiny_ref, tmp_path, rate=3.0).selected_step == 0
    assert read_outputs(tmp_path)[0] == (tiny_run / "model.safetensors").read_bytes()


def test_a_pool_of_one_image_works(tiny_ref, tiny_run, tmp_path):
    image = np.array(Dataset(tiny_ref)["test"].images[:1])
    assert adapt(tiny_run, tiny_ref, tmp_path, unlabeled=image).estimated_accuracy is None


def test_crosscheck_reports_its_unmet_requirement(tiny_ref, tiny_run, tmp_path):
    with pytest.raises(RedcubeError, match=r"declared view.*disco"):
        adapt(tiny_run, tiny_ref, tmp_path / "run", views=["shift"])
    answers_only = shutil.copytree(tiny_ref, tmp_path / "data")
    rewrite_columns(
        answers_only / "train" / "questions.arrow",
        program=lambda old: pa.nulls(len(old), pa.string()),
    )
    with pytest.raises(RedcubeError, match=r"needs a program.*disco"):
        adapt(tiny_run, answers_only, tmp_path / "run", labeled=answers_only)
    assert (
        adapt(tiny_run, answers_only, tmp_path / "run", labeled=answers_only, method="disco").steps
        == STEPS
    )


def test_example_adapts_a_user_defined_model(tmp_path, capsys):
    path = Path(__file__).parents[2] / "examples" / "own_model.py"
    spec = importlib.util.spec_from_file_location("own_model", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    example.main(tmp_path, images=40, steps=4)
    printed = capsys.readouterr().out
    data = tmp_path / "data"
    vocabulary = redcube.vocabulary_of(data)
    model = example.GatedNet(len(vocabulary.words), len(vocabulary.answers))
    base, adapted = (Run(tmp_path / name, model) for name in ("base", "adapted"))
    accuracy = redcube.evaluate(adapted, data=data, split="unseen").accuracy
    assert f"adapted: {accuracy:.3f}" in printed
    base_weights = load_file(base.path / "model.safetensors")
    first, last = (load_file(get_snapshot_path(adapted.path, step)) for step in (0, 12))
    torch.testing.assert_close(first, base_weights, atol=0, rtol=0)
    assert not any(last[name].equal(first[name]) for name, _ in model.named_parameters())
    assert "view: gray" in Run(tmp_path / "adapted").manifest["supervision"]
    with pytest.raises(RedcubeError, match="your own class GatedNet"):
        Run(tmp_path / "adapted").load_predictor()


def test_crosscheck_runs_on_an_imported_table_with_programs(tiny_ref, tmp_path):
    rows = [("image", "question", "answer", "program")]
    for example in Dataset(tiny_ref)["train"]:
        Image.fromarray(example.image).save(tmp_path / example.filename)
        rows += [(example.filename, q.text, q.answer, q.program) for q in example.questions]
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    data = redcube.import_data(tmp_path / "table.csv", out=tmp_path / "data", size="48x32").data
    base = redcube.train(data, out=tmp_path / "base", steps=2).run
    adapted = adapt(base, tiny_ref, tmp_path / "adapted")
    assert Run(adapted.run).manifest["ties"] == [["color", "shape"]]


class MinimalModel(torch.nn.Module):
    """Requires contiguous float32 input, and has its own answer order."""

    def __init__(self, answer_count):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 8, 8)
        self.classifier = torch.nn.Linear(96, answer_count)

    def forward(self, batch):
        features = self.conv(batch.images)
        assert features.dtype == torch.float32 and (batch.tokens != 1).all()
        return self.classifier(features.view(len(features), -1))[batch.image_index]


def test_user_module_keeps_its_answer_order_and_can_be_adapted_twice(tiny_ref, tmp_path):
    answers = redcube.vocabulary_of(tiny_ref).answers[::-1]
    model = MinimalModel(len(answers))
    options = {"method": "disco", "select": "last"}
    before = model.classifier.weight.clone()
    vocabulary = redcube.Vocabulary(answers=answers)
    first = adapt(
        model, tiny_ref, tmp_path / "1", labeled=tiny_ref, vocabulary=vocabulary, **options
    )
    assert not model.classifier.weight.equal(before)
    second = Run(adapt(Run(first.run, model), tiny_ref, tmp_path / "2", **options).run)
    assert second.vocabulary.answers == answers
    assert second.config["recipe"] == Run(first.run).config["recipe"]


def test_tent_changes_only_normalization_layers_at_the_given_rate(tiny_ref, tiny_run, tmp_path):
    run = Run(adapt(tiny_run, tiny_ref, tmp_path, method="tent", steps=1, rate=0.25).run)
    old, new = (run.load_predictor(step=step).model for step in (0, 1))
    assert old.film_generator.weight.equal(new.film_generator.weight)
    assert (old.projection[1].bias - new.projection[1].bias).abs().max().item() == pytest.approx(
        0.25, rel=0.01
    )


def test_default_views_depend_on_the_correlations(tiny_ref, tmp_path):
    correlated = redcube.generate(
        STUDY_TASKS["ref-material"], out=tmp_path, images=80, size="24x16"
    ).data
    names = [
        [
            view.name
            for view in get_adaptation_views(Crosscheck, TrainingData(data), torch.nn.Identity())
        ]
        for data in (tiny_ref, correlated)
    ]
    assert names == [["shift", "mirror", "recolor"], ["shift", "mirror", "recolor", "flatten"]]


def test_a_model_that_fails_under_the_views_gets_no_estimate(
    tiny_run, tiny_ref, tmp_path, monkeypatch, capsys
):
    def estimate_on_large_sample(evidence):
        return estimate_accuracy(replace(evidence, holdout_count=100, image_agreements=[1.0] * 100))

    monkeypatch.setattr(
        "redcube.adaptation.crosscheck.method.estimate_accuracy", estimate_on_large_sample
    )
    result = adapt(tiny_run, tiny_ref, tmp_path, steps=1, config={"min_group_size": 5})
    assert result.estimated_accuracy is None
    assert "questions right under recolor" in result.estimate_withheld
    assert result.estimate_withheld in capsys.readouterr().err
