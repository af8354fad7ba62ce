"""Weights that may be pre-trained are changed little under default settings."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

import redcube
from redcube import RedcubeError, Run
from redcube.adaptation.adapt import get_base_optimization
from redcube.config.training import COMPACT_OPTIMIZATION
from redcube.models.registry import get_model_spec


class UserModel(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.backbone = nn.Linear(3 * 8 * 8, 32)
        nn.init.normal_(self.backbone.weight, std=0.02)
        self.embedding = nn.EmbeddingBag(len(vocabulary.words), 32)
        self.head = nn.Linear(32, len(vocabulary.answers))

    def forward(self, batch):
        features = self.backbone(nn.functional.adaptive_avg_pool2d(batch.images, 8).flatten(1))
        return self.head(features[batch.image_index] * self.embedding(batch.tokens))


@pytest.fixture(params=["UserModel", "film"])
def model(request, tiny_ref):
    torch.manual_seed(0)
    return type(request.param, (UserModel,), {})(redcube.vocabulary_of(tiny_ref))


def test_a_users_layer_changes_little(model, tiny_ref, tmp_path):
    initial = model.backbone.weight.detach().clone()
    redcube.train(tiny_ref, out=tmp_path, model=model, steps=20)
    assert 0 < (model.backbone.weight - initial).norm() / initial.norm() < 0.05
    assert get_base_optimization(Run(tmp_path, model), tmp_path / "adapted").learning_rate == 1e-4
    with pytest.raises(RedcubeError, match="your own class"):
        Run(tmp_path).load_predictor()


def test_a_run_that_began_with_muon_resumes_with_it(model, tiny_ref, tmp_path, stop_at):
    reference, run = deepcopy(model), tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:  # The behavior that wrote format 1.
        patch.setattr(
            "redcube.training.model_setup.get_model_spec",
            lambda module: replace(get_model_spec(module), name=type(module).__name__),
        )
        redcube.train(
            tiny_ref, out=tmp_path / "reference", model=reference, from_scratch=True, steps=4
        )
        with stop_at(2):
            redcube.train(tiny_ref, out=run, model=model, from_scratch=True, steps=4)
    with stop_at(0, expected=False):
        redcube.train(tiny_ref, out=run, model=model, steps=4, resume=True)
    assert torch.equal(model.backbone.weight, reference.backbone.weight)
    assert Run(run).config["recipe"]["rate"] == COMPACT_OPTIMIZATION.learning_rate
    assert get_base_optimization(Run(run, model), tmp_path / "adapted").optimizer == "adam"


def test_a_finetuned_encoder_changes_little_and_the_new_layers_much(
    tiny_ref, tmp_path, monkeypatch
):
    import transformers

    monkeypatch.setattr("redcube.models.layers.resnet.INPUT_SIZE", 32)
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 1)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64] * 4, depths=[1] * 4)
    transformers.ResNetModel(config).save_pretrained(tmp_path / "encoder")

    def train_weights(name, **options):
        options |= {"encoder": tmp_path / "encoder", "finetune": True}
        run = redcube.train(tiny_ref, out=tmp_path / name, **options).run
        return Run(run).load_predictor().model.stem.state_dict()

    initial, final = train_weights("a", steps=1, rate=1e-12), train_weights("b", steps=10)
    changes = {
        name: (final[name] - weight).norm() / weight.norm()
        for name, weight in initial.items()
        if weight.ndim == 4
    }
    assert 0 < max(change for name, change in changes.items() if ".body." in name) < 0.02
    assert min(change for name, change in changes.items() if ".body." not in name) > 0.05
