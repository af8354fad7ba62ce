"""The ResNet encoder, and pre-training by VAE and SimCLR."""

import colorsys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributions import Normal, kl_divergence

import redcube
from redcube import RedcubeError, Run
from redcube.models.layers.feature_cache import FeatureCache
from redcube.models.layers.resnet import ResNet, load_encoder_config, load_pretrained_weights
from redcube.pretraining import simclr, vae


@pytest.fixture(autouse=True)
def reduce_workload_and_seed(monkeypatch):
    monkeypatch.setattr("redcube.models.layers.resnet.INPUT_SIZE", 48)
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 10)
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 1)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def resnet_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("resnet")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4)
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    return directory


def load_resnet(directory):
    resnet = ResNet(load_encoder_config(directory, finetune=False))
    load_pretrained_weights(resnet, str(directory))
    return resnet


def load_flat_weights(run, name_substring):
    state_dict = load_file(run / "model.safetensors")
    return torch.cat(
        [
            state_dict[name].flatten().float()
            for name in sorted(state_dict)
            if name_substring in name
        ]
    )


def test_features_match_third_stage_of_full_resnet(resnet_directory, monkeypatch):
    monkeypatch.setattr("redcube.runtime.device.has_bfloat16", lambda device: False)
    images = torch.rand(2, 3, 48, 48)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    reference = transformers.ResNetModel.from_pretrained(resnet_directory).eval()
    expected = reference((images - mean) / std, output_hidden_states=True).hidden_states[3]
    torch.testing.assert_close(
        load_resnet(resnet_directory)(images), expected, atol=1e-3, rtol=2e-3
    )


def test_frozen_encoder_caches_features_until_weights_change(resnet_directory):
    resnet = load_resnet(resnet_directory)
    images = torch.rand(3, 3, 20, 30)
    batch_sizes = []
    resnet.body.register_forward_hook(
        lambda module, inputs, output: batch_sizes.append(len(inputs[0]))
    )
    first = resnet(images)
    assert torch.equal(resnet(images[[2, 0, 0]]), first[[2, 0, 0]])
    assert sum(batch_sizes) == 3
    resnet.load_state_dict({name: 2 * tensor for name, tensor in resnet.state_dict().items()})
    assert not torch.equal(resnet(images), first)


def test_full_cache_evicts_least_recently_used_entry(monkeypatch):
    monkeypatch.setattr("redcube.models.layers.feature_cache.MAX_BYTES", 16)
    cache = FeatureCache()
    features = torch.rand(3, 4).half()
    cache.put(b"a", features[0])
    cache.put(b"b", features[1])
    cache.get(b"a")
    cache.put(b"c", features[2])
    assert cache.get(b"b") is None
    assert torch.equal(torch.stack([cache.get(b"a"), cache.get(b"c")]), features[[0, 2]])


@pytest.mark.parametrize("model", ["film", "tbd", "nscl"])
def test_only_finetuning_changes_the_encoder(model, resnet_directory, tiny_ref, tmp_path):
    def train_run(name, **options):
        return redcube.train(tiny_ref, out=tmp_path / name, model=model, steps=2, **options).run

    frozen = train_run("frozen", encoder=resnet_directory)
    pool = f"{tiny_ref}:test"
    adapted = redcube.adapt(frozen, unlabeled=pool, out=tmp_path / "a", steps=2, select="last").run
    tuned = train_run("tuned", init=frozen, finetune=True)
    pretrained_state = load_resnet(resnet_directory).body.state_dict()
    original = torch.cat(
        [pretrained_state[name].flatten().float() for name in sorted(pretrained_state)]
    )
    unchanged = [
        torch.equal(load_flat_weights(run, ".body."), original) for run in (frozen, adapted, tuned)
    ]
    assert unchanged == [True, True, False]
    assert f"encoder: {resnet_directory}" in Run(adapted).manifest["supervision"]


def test_invalid_encoder_options_raise_errors(tiny_ref, tiny_run, resnet_directory, tmp_path):
    for message, options in {
        "needs an `encoder`": {"finetune": True},
        "not for blind": {"model": "blind", "encoder": resnet_directory},
        "needs the same encoder": {"init": tiny_run, "encoder": resnet_directory},
        "encoder .*ref": {"encoder": tiny_ref},
    }.items():
        with pytest.raises(RedcubeError, match=message):
            redcube.train(tiny_ref, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("count", [2, 3, 7])
def test_contrastive_loss_matches_reference(count):
    embeddings = torch.randn(2 * count, 5)

    def compute_exp_similarity(i, j):
        return (
            torch.cosine_similarity(embeddings[i], embeddings[j], dim=0) / simclr.TEMPERATURE
        ).exp()

    losses = [
        sum(compute_exp_similarity(i, j) for j in range(len(embeddings)) if j != i)
        / compute_exp_similarity(i, (i + count) % len(embeddings))
        for i in range(len(embeddings))
    ]
    torch.testing.assert_close(
        simclr.compute_nt_xent_loss(embeddings), torch.stack(losses).log().mean()
    )


def test_hue_rotation_matches_colorsys():
    colors = torch.rand(200, 3)
    hue_shifts = torch.rand(200) - 0.5
    hsv = [colorsys.rgb_to_hsv(*color) for color in colors.tolist()]
    expected = [
        colorsys.hsv_to_rgb((h + hue_shift) % 1, s, v)
        for (h, s, v), hue_shift in zip(hsv, hue_shifts.tolist(), strict=True)
    ]
    actual = simclr.rotate_hue(colors[..., None, None], hue_shifts.view(-1, 1, 1, 1))
    np.testing.assert_allclose(actual.flatten(1), expected, atol=1e-4)


def test_vae_loss_includes_kl_divergence_from_standard_normal():
    mean, log_variance = torch.randn(2, 4, 6)
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(dim=1).mean()
    loss = vae.compute_vae_loss(mean, mean, mean, log_variance)
    torch.testing.assert_close(loss / vae.KL_WEIGHT, expected)


@pytest.mark.parametrize("method", ["vae", "simclr"])
def test_pretraining_learns_and_resumes_exactly(method, tiny_ref, tmp_path, stop_at, monkeypatch):
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 2)
    options = {"unlabeled": f"{tiny_ref}:test", "method": method, "steps": 60}
    reference = redcube.pretrain(tiny_ref, out=tmp_path / "uninterrupted", **options)
    assert reference.last_loss < 0.95 * reference.first_loss
    with stop_at(31):
        redcube.pretrain(tiny_ref, out=tmp_path / "interrupted", **options)
    resumed = redcube.pretrain(tiny_ref, out=tmp_path / "interrupted", resume=True, **options)
    assert torch.equal(load_flat_weights(resumed.run, ""), load_flat_weights(reference.run, ""))
    assert "pre-trained by" in redcube.report(reference.run).report.read_text(encoding="utf-8")


@pytest.mark.parametrize("model", ["film", "tbd", "nscl"])
def test_pretraining_changes_only_the_stem(model, tiny_ref, tmp_path):
    options = {"unlabeled": f"{tiny_ref}:test", "model": model, "steps": 2}
    runs = [
        redcube.pretrain(tiny_ref, out=tmp_path / method, method=method, **options).run
        for method in ("vae", "simclr")
    ]
    first, second = (load_file(run / "model.safetensors") for run in runs)
    changed = [name for name in first if not torch.equal(first[name], second[name])]
    assert changed and all("stem." in name for name in changed)
    trained = redcube.train(tiny_ref, out=tmp_path / "trained", init=runs[0], steps=1).run
    assert "unlabelled images (VAE)" in Run(trained).manifest["supervision"]
