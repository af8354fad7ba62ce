"""Hyperparameters from keywords, TOML and the command line, and what the trainer does with them."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import redcube
from redcube.cli import main
from redcube.training.trainer import Objective, Update, train_step

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1"
DATA = FORMAT1 / "data" / "clevr"


class RecordingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(3, len(redcube.vocabulary_of(DATA).answers))
        self.calls = []

    def forward(self, batch):
        logits = self.classifier(batch.images.mean((2, 3)))[batch.image_index]
        if self.training:
            self.calls.append((len(batch.images), logits.dtype))
        return logits


def test_keywords_override_words_which_override_the_file(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text('batch_size = 8\noptimizer = "adamw"\nweight_decay = 0.5\nmax_grad_norm = 3')
    options = f"--model blind --steps 1 --batch-size 4 --config {file} optimizer=adam"
    main(["train", str(DATA), "--out", str(tmp_path / "run"), *options.split()])
    expected = {"images": 4, "optimizer": "adam", "weight_decay": 0.5, "max_grad_norm": 3}
    assert expected.items() <= redcube.Run(tmp_path / "run").config["recipe"].items()


def test_batch_size_accumulation_and_precision_reach_the_model(tmp_path):
    model = RecordingModel()
    config = {"accumulation_steps": 3, "precision": "bfloat16"}
    redcube.train(DATA, out=tmp_path, model=model, steps=2, batch_size=5, config=config)
    assert model.calls == [(5, torch.bfloat16)] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "Invalid batch_size 0"),
        ({"rate": float("nan")}, "Invalid learning_rate nan"),
        ({"optimizer": "sgd"}, "Invalid optimizer 'sgd'"),
        ({"config": {"batchsize": 4}}, "Unknown config key 'batchsize'.*batch_size"),
        ({"config": "absent.toml"}, "Cannot read absent.toml"),
    ],
)
def test_an_invalid_setting_is_named_before_any_file_is_written(tmp_path, options, message):
    with pytest.raises(redcube.RedcubeError, match=message):
        redcube.train(DATA, out=tmp_path / "run", model="blind", **options)
    assert not (tmp_path / "run").exists()


def test_resuming_with_another_optimizer_names_both_values(tmp_path, stop_at):
    with stop_at(2):
        redcube.train(DATA, out=tmp_path, model="blind", steps=4)
    with pytest.raises(redcube.RedcubeError, match="optimizer: 'muon' is stored, 'adam' is req"):
        redcube.train(DATA, out=tmp_path, model="blind", steps=4, optimizer="adam", resume=True)


@pytest.mark.parametrize(("max_grad_norm", "expected_weight"), [(None, -7), (2, -2)])
def test_gradients_are_accumulated_and_then_clipped(max_grad_norm, expected_weight):
    class LinearObjective(Objective):
        def generate_updates(self, step, rng):
            yield Update(3 * self.module.weight.sum(), (), 1, max_grad_norm)
            yield Update(4 * self.module.weight.sum(), self.optimizers, 1, max_grad_norm)

        def compute_metrics(self, step, history):
            return {}

    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    train_step(LinearObjective(module, [torch.optim.SGD(module.parameters())], 1), 0, 0)
    assert module.weight.item() == pytest.approx(expected_weight)


def get_key_paths(value, prefix=""):
    items = value.items() if isinstance(value, dict) else ()
    return {prefix}.union(*(get_key_paths(item, f"{prefix}.{key}") for key, item in items))


def test_new_manifests_keep_every_key_of_format_1(tmp_path):
    data = redcube.generate("clevr-ref", out=tmp_path / "data", images=16, size="24x16").data
    run = redcube.train(data, out=tmp_path / "run", model="blind", steps=1).run
    for directory, fixture in (data, DATA), (run, FORMAT1 / "runs/blind"):
        new, old = (json.loads((d / "manifest.json").read_text()) for d in (directory, fixture))
        assert get_key_paths(old) <= get_key_paths(new)
    assert redcube.Dataset(data).manifest["config"] == redcube.Dataset(DATA).manifest["config"]
    for new_split, old_split in zip(redcube.Dataset(data), redcube.Dataset(DATA), strict=True):
        assert new_split.question_table.equals(old_split.question_table)


def test_swapped_weights_are_refused(tmp_path):
    runs = [
        redcube.train(DATA, out=tmp_path / str(seed), model="blind", steps=1, seed=seed).run
        for seed in (0, 1)
    ]
    (runs[0] / "model.safetensors").replace(runs[1] / "model.safetensors")
    with pytest.raises(redcube.RedcubeError, match=r"Cannot use .*model\.safetensors"):
        redcube.evaluate(runs[1], data=DATA)
