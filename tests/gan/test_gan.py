import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from PIL import Image

import redcube
from redcube import Dataset, RedcubeError, Run
from redcube.adaptation import proposals
from redcube.adaptation.methods.disco import Disco
from redcube.gan.layers import EqualizedConv, StyledConv, append_minibatch_stddev
from redcube.gan.networks import COMPACT, PAPER, Discriminator, Generator
from redcube.gan.objective import compute_path_lengths, compute_r1_penalty
from redcube.gan.train import GAN_DEFAULTS, Gan, train_gan
from redcube.storage.schema import encode

TINY_CONFIG = replace(COMPACT, latent_dim=4, channels=(4,))
STEPS = 4
NOISE_IMAGES = np.random.default_rng(0).integers(256, size=(5, 16, 24, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def reduce_evaluation_and_set_seed(monkeypatch):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 20)
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 2)
    torch.manual_seed(0)


def train_tiny_gan(out, images=NOISE_IMAGES, **options):
    return train_gan(images, out=out, **{"image_size": "24x16", "steps": STEPS} | options)


@pytest.fixture
def adapt(tiny_ref, tiny_run):
    defaults = {"unlabeled": f"{tiny_ref}:test", "method": "disco", "proposals": "gan"}
    return lambda out, **options: redcube.adapt(
        tiny_run, out=out, **defaults | {"steps": STEPS} | options
    )


def read_run_files(directory):
    return [(directory / name).read_bytes() for name in ("model.safetensors", "history.json")]


def apply_blur(x, taps):
    filter_1d = torch.tensor(taps, dtype=x.dtype) / sum(taps)
    kernel = filter_1d.outer(filter_1d).expand(x.shape[1], 1, -1, -1)
    return F.conv2d(x, kernel, padding=len(taps) // 2 - 1, groups=x.shape[1])


def compute_numerical_gradient(function, x, step=1e-6):
    """Return the gradient of the scalar `function` at `x`, by central differences."""
    perturbations = torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape) * step
    with torch.no_grad():
        differences = [
            function(x + perturbation) - function(x - perturbation)
            for perturbation in perturbations
        ]
    return torch.stack(differences).view_as(x) / (2 * step)


def test_the_paper_size_has_the_published_number_of_weights():
    with torch.device("meta"):
        generator = Generator(PAPER, (256, 256))
        discriminator = Discriminator(PAPER, (256, 256))
        styles = generator.sample_styles(4)
    for network, expected_millions in ((generator, 30.0), (discriminator, 28.9)):
        parameter_count = sum(weight.numel() for weight in network.parameters())
        assert round(parameter_count / 1e6, 1) == expected_millions
    assert styles.shape == (4, 14, 512)


@pytest.mark.parametrize("config", [TINY_CONFIG, replace(PAPER, latent_dim=4, channels=(4,))])
@pytest.mark.parametrize("size", [(144, 96), (16, 16), (17, 53), (300, 16)])
def test_networks_support_any_aspect_ratio(config, size):
    generator = Generator(config, size)
    images = generator(generator.sample_styles(4))
    assert images.shape == (4, 3, *generator.output_size[::-1])
    assert Discriminator(config, size)(images).shape == (4,)


@pytest.mark.parametrize("taps", [(), (1, 1), (1, 3, 3, 1)])
def test_modulation_equals_per_image_kernels(taps):
    conv = StyledConv(5, 7, 4, taps)
    torch.nn.init.normal_(conv.bias)
    x = torch.randn(3, 5, 4, 6)
    w = torch.randn(3, 4)
    for image, style, actual in zip(x[:, None], conv.style(w) + 1, conv(x, w), strict=True):
        kernel = conv.kernel.weight * style[:, None, None]
        kernel = kernel / kernel.square().sum(dim=(1, 2, 3), keepdim=True).sqrt()
        if taps:
            reference = 4 * apply_blur(
                F.conv_transpose2d(image, kernel.transpose(0, 1), stride=2), taps
            )
        else:
            reference = F.conv2d(image, kernel, padding=1)
        reference = F.leaky_relu(reference[0] + conv.bias, 0.2) * 2**0.5
        torch.testing.assert_close(actual, reference, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("taps", [(1, 1), (1, 3, 3, 1)])
def test_fused_filter_equals_blur_then_strided_convolution(taps):
    conv = EqualizedConv(5, 7, 3, taps, linear=True)
    x = torch.randn(2, 5, 8, 12)
    reference = F.conv2d(
        apply_blur(F.pad(x, (1, 1, 1, 1)), taps), conv.kernel.weight / 45**0.5, stride=2
    )
    torch.testing.assert_close(conv(x), reference)


def test_minibatch_stddev_is_zero_for_identical_images():
    varied = torch.randn(4, 3, 2, 2)
    channel = append_minibatch_stddev(torch.cat([varied, varied[:1].expand(4, -1, -1, -1)]))[
        :, -1, 0, 0
    ]
    expected = [varied.std(dim=0, correction=0).mean().item()] * 4 + [0] * 4
    assert channel.tolist() == pytest.approx(expected, abs=1e-3)


def test_r1_equals_finite_differences():
    conv = EqualizedConv(3, 2, 3, (1, 1)).double()
    images = torch.randn(2, 3, 4, 4).double()

    def discriminate(x):
        return conv(x).sum(dim=(1, 2, 3))

    reference = (
        compute_numerical_gradient(lambda x: discriminate(x).sum(), images).flatten(1).norm(dim=1)
        ** 2
    )
    torch.testing.assert_close(compute_r1_penalty(discriminate, images), reference)


def test_path_length_equals_finite_differences():
    generator = Generator(TINY_CONFIG, (24, 16))
    styles = generator.sample_styles(2)
    direction = torch.randn(2, 3, 16, 24)
    gradients = compute_numerical_gradient(
        lambda w: (generator(w) * direction).sum() / (16 * 24) ** 0.5, styles, 1e-3
    )
    reference = (gradients.norm(dim=2) ** 2).mean(dim=1).sqrt()
    actual = compute_path_lengths(generator(styles), styles, direction)
    torch.testing.assert_close(actual, reference, rtol=0.02, atol=0)


def test_style_mixing_has_one_crossover():
    generator = Generator(TINY_CONFIG, (48, 32))
    for mixing_probability in (0, 1):
        crossover_counts = (
            generator.sample_styles(50, mixing_probability).diff(dim=1).any(dim=2).sum(dim=1)
        )
        assert crossover_counts.tolist() == [mixing_probability] * 50


def test_resumed_gan_equals_uninterrupted_gan(tmp_path, stop_at):
    # Both penalties recur after the interruption at step 13.
    uninterrupted = train_tiny_gan(tmp_path / "uninterrupted", steps=20)
    with stop_at(13):
        train_tiny_gan(tmp_path / "interrupted", steps=20)
    with pytest.raises(RedcubeError, match=r"unfinished.*`resume`"):
        Gan(tmp_path / "interrupted")
    with pytest.raises(RedcubeError, match="Add `resume`"):
        train_tiny_gan(tmp_path / "interrupted", steps=20)
    assert read_run_files(
        train_tiny_gan(tmp_path / "interrupted", steps=20, resume=True).gan
    ) == read_run_files(uninterrupted.gan)


def test_gan_learns_uniform_colors_from_red_to_blue(tmp_path):
    colors = np.linspace([190, 60, 60], [60, 60, 190], 40).astype(np.uint8)
    images = np.broadcast_to(colors[:, None, None], (40, 16, 16, 3))
    result = train_tiny_gan(tmp_path, images, image_size="16x16", steps=300)
    samples = Gan(result.gan).sample(100, seed=1).astype(float)
    errors = np.abs(samples[:, None] - colors[:, None, None]).mean(axis=(2, 3, 4))
    assert np.median(errors.min(axis=1)) < 15  # an untrained generator's error is about 40
    assert errors.argmin(axis=1).std() > 4  # the real images have 11.5, and mode collapse 0


def test_sample_depends_only_on_seed_and_index(tmp_path):
    result = train_tiny_gan(tmp_path)
    gan = Gan(result.gan)
    rng_state = torch.get_rng_state()
    samples = gan.sample(80, seed=3)
    assert (samples.shape, samples.dtype) == ((80, 16, 24, 3), np.uint8)
    assert len(np.unique(samples, axis=0)) == 80
    assert np.array_equal(gan.sample(50, seed=3), samples[:50])
    assert not np.array_equal(gan.sample(50, seed=4), samples[:50])
    assert gan.sample(1, seed=3, size="48x20").shape == (1, 20, 48, 3)
    assert torch.equal(torch.get_rng_state(), rng_state)
    with Image.open(result.samples) as grid:
        assert grid.size == (6 * 24, 6 * 16)
    with pytest.raises(RedcubeError, match="number of samples"):
        gan.sample(0, seed=0)
    with pytest.raises(RedcubeError, match="it is a gan directory"):
        Run(result.gan)
    with pytest.raises(RedcubeError, match="holds a GAN, not images"):
        train_tiny_gan(tmp_path / "other", result.gan)


def test_configs_are_stored_under_the_released_keys():
    stored_config = Gan(Path(__file__).parents[1] / "fixtures" / "format1" / "gan").config
    defaults = GAN_DEFAULTS["compact"]
    encoded = json.dumps([encode(defaults.architecture), encode(defaults.optimization)])
    assert json.loads(encoded) == [stored_config["design"], stored_config["recipe"]]


def test_modified_weights_are_detected_on_opening(tmp_path):
    weights_path = train_tiny_gan(tmp_path, steps=1).gan / "model.safetensors"
    content = bytearray(weights_path.read_bytes())
    content[-1] ^= 1
    weights_path.write_bytes(content)
    with pytest.raises(RedcubeError, match=r"model\.safetensors"):
        Gan(tmp_path)


def test_adapt_resumes_through_both_phases(adapt, tmp_path, stop_at, monkeypatch):
    uninterrupted = adapt(tmp_path / "uninterrupted").run
    interrupted = tmp_path / "interrupted"
    assert Gan(uninterrupted / "gan").config["steps"] == STEPS
    with stop_at(3):
        adapt(interrupted)
    assert (interrupted / "gan" / "checkpoint.safetensors").exists()
    compute_loss = Disco.compute_loss

    def compute_loss_or_interrupt(self, step, rng):
        if step == 3:
            raise InterruptedError
        return compute_loss(self, step, rng)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Disco, "compute_loss", compute_loss_or_interrupt)
        adapt(interrupted, resume=True)
    assert (interrupted / "checkpoint.safetensors").exists()
    adapt(interrupted, resume=True)
    assert read_run_files(interrupted) + read_run_files(interrupted / "gan") == read_run_files(
        uninterrupted
    ) + read_run_files(uninterrupted / "gan")


def test_a_gan_is_shared_and_only_its_images_are_proposed(adapt, tiny_ref, tmp_path, monkeypatch):
    gan = train_tiny_gan(
        tmp_path / "gan", f"{tiny_ref}:test", image_size="48x32", steps=2, seed=5
    ).gan
    original_files = read_run_files(gan)
    proposal_sets = []
    sample_proposals = Disco.sample_proposals

    def record_proposals(self, *args):
        proposal_sets.append(self.pool)
        return sample_proposals(self, *args)

    monkeypatch.setattr(Disco, "sample_proposals", record_proposals)
    run = adapt(tmp_path / "disco", gan=gan).run
    assert np.array_equal(proposal_sets[0].images, Gan(gan).sample(STEPS * 32, seed=0))
    assert Run(run).config["gan"] == Gan(gan).config
    assert read_run_files(gan) == original_files
    assert not (run / "gan").exists()
    crosschecked = adapt(tmp_path / "crosscheck", gan=gan, method="crosscheck")
    assert crosschecked.estimated_accuracy is None
    assert "Agreement on a GAN's images" in crosschecked.estimate_withheld
    with pytest.raises(RedcubeError, match=r"other images\. Choose another `gan`"):
        adapt(tmp_path / "other", gan=gan, unlabeled=Dataset(tiny_ref)["val"].images)


def test_invalid_input_is_rejected_before_gan_training(adapt, tiny_ref, tmp_path, monkeypatch):
    monkeypatch.setattr(proposals, "run_gan_training", None)
    out = tmp_path / "out"
    for message, options in {
        "already holds something else": {"out": tiny_ref, "gan": tmp_path / "gan"},
        "not a redcube gan directory: it is a data directory": {"gan": tiny_ref},
        "must be different": {"gan": out},
        "without `proposals` gan": {"proposals": "direct", "gan": tmp_path / "gan"},
        "Choose from: direct, gan": {"proposals": "vae"},
        "needs a declared view": {"method": "crosscheck", "views": []},
    }.items():
        with pytest.raises(RedcubeError, match=message):
            adapt(**{"out": out} | options)
    assert not list(tmp_path.iterdir())


def test_a_direct_run_whose_config_lacks_the_gan_keys_resumes(adapt, tmp_path):
    first = adapt(tmp_path, proposals="direct", steps=1)
    manifest = Run(tmp_path).manifest
    del manifest["config"]["proposals"], manifest["config"]["gan"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert adapt(tmp_path, proposals="direct", steps=1, resume=True) == first
