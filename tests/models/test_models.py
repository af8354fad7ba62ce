from dataclasses import replace

import numpy as np
import pytest
import torch

from redcube import RedcubeError, Vocabulary
from redcube.data.store import Question
from redcube.inference.predictor import TorchPredictor, compute_entropy
from redcube.models import cnn_lstm, film
from redcube.models.config import ModelConfig
from redcube.models.film import DirectionalContext, FilmBlock
from redcube.models.registry import MODELS, build_model
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.registry import WORLDS

TEXTS = [
    "What color is the cube?",
    "How many things have the same size as the ball?",
    "Is there a red ball left of the cube?",
]
VOCABULARY = Vocabulary().extend(TEXTS, ["yes", "red", "0"])
PIXELS = np.random.default_rng(0).integers(256, size=(3, 64, 96, 3), dtype=np.uint8)
for image, count in zip(PIXELS, (2, 5, 3), strict=True):
    for left in range(0, 12 * count, 12):  # single-color regions, the nodes of the graph model
        image[left : left + 8, left : left + 9] = image[0, left]
MODEL_WORLD_PAIRS = [
    (name, world)
    for name in MODELS
    for world in ("clevr", "shapeworld")
    if WORLDS[world].preset_family in MODELS[name].preset_families
]
QUESTIONS = [Question(TEXTS[i]) for i in (0, 1, 2, 0, 1)]
IMAGE_INDICES = np.array([0, 0, 1, 2, 2])


def build_predictor(name, size="compact", device="cpu", world="clevr"):
    torch.manual_seed(0)
    model = build_model(name, size, ModelConfig(VOCABULARY, 3, SCHEMA, "parser", world=world))
    return TorchPredictor(model, VOCABULARY, (96, 64), torch.device(device))


@pytest.fixture
def narrow_paper_configs(monkeypatch):
    """Reduce the 4,096-unit RNNs of the `paper` models to 32 units, with the same topology."""
    for key, config in film.PRESETS.items():
        monkeypatch.setitem(film.PRESETS, key, replace(config, gru_dim=min(config.gru_dim, 128)))
    for key, config in cnn_lstm.PRESETS.items():
        narrow = replace(config, lstm_dim=min(config.lstm_dim, 128))
        monkeypatch.setitem(cnn_lstm.PRESETS, key, narrow)


@pytest.mark.usefixtures("narrow_paper_configs")
@pytest.mark.parametrize(("name", "world"), MODEL_WORLD_PAIRS)
@pytest.mark.parametrize("size", ["compact", "paper"])
def test_every_weight_gets_a_gradient(name, world, size):
    predictor = build_predictor(name, size, world=world)
    if name == "nscl":  # raise the objectness bias, so that the untrained detector outputs boxes
        predictor.model.detector.head.bias[0] = 1
    predictor.forward(
        predictor.preprocess_images(PIXELS), IMAGE_INDICES, QUESTIONS
    ).logits.square().sum().backward()
    for weight_name, weight in predictor.model.named_parameters():
        is_unused_module = weight_name.startswith("token_modules.") and weight.grad is None
        if is_unused_module or not weight.requires_grad:
            continue
        assert weight.grad.isfinite().all(), weight_name
        assert weight.grad.any() or weight_name.endswith("bias"), weight_name


@pytest.mark.parametrize(("name", "world"), MODEL_WORLD_PAIRS)
def test_batched_predictions_match_unbatched(name, world, monkeypatch):
    monkeypatch.setattr("redcube.runtime.device.has_bfloat16", lambda device: False)
    predictor = build_predictor(name, world=world)
    unbatched = [
        predictor.predict_log_probs(PIXELS, IMAGE_INDICES[[i]], [q])
        for i, q in enumerate(QUESTIONS)
    ]
    batched = predictor.predict_log_probs(PIXELS, IMAGE_INDICES, QUESTIONS)
    torch.testing.assert_close(batched, torch.cat(unbatched), atol=1e-4, rtol=1e-4)


def test_paper_film_has_published_parameter_count():
    vocabulary = Vocabulary().extend(map(str, range(91)), map(str, range(32)))
    with torch.device("meta"):
        model = build_model("film", "paper", ModelConfig(vocabulary))
    parameter_counts = 52_813_824 + 200 * 93, 4_195_328, 794_112, 4 * 164_352, 595_456 + 1_025 * 32
    assert sum(weight.numel() for weight in model.parameters()) == sum(parameter_counts)


def test_shapeworld_paper_film_has_published_parameter_count():
    with torch.device("meta"):
        model = build_model("film", "paper", ModelConfig(VOCABULARY, world="shapeworld"))
    text_parameter_count = 52_813_824 + 200 * len(VOCABULARY.words) + 4_195_328
    image_parameter_count = 743_040 + 4 * 164_352 + 595_456 + 1_025 * 3
    assert (
        sum(weight.numel() for weight in model.parameters())
        == text_parameter_count + image_parameter_count
    )
    assert model.stem(torch.empty(2, 3, 64, 64, device="meta")).shape == (2, 128, 16, 16)


@pytest.mark.parametrize("coordinate_batch_size", [1, 4])
def test_film_block_matches_published_formula(coordinate_batch_size):
    torch.manual_seed(0)
    block = FilmBlock(6, kernel_size=3, use_context=False)
    features = torch.randn(4, 6, 3, 5)
    modulation = torch.randn(4, 12)
    coordinates = torch.randn(coordinate_batch_size, 2, 3, 5)
    concatenated = torch.cat([features, coordinates.expand(4, -1, -1, -1)], dim=1)
    skip = torch.conv2d(
        concatenated, block.input_projection.weight, block.input_projection.bias
    ).relu()
    scale, shift = modulation[..., None, None].chunk(2, dim=1)
    expected = skip + (block.norm(block.conv(skip)) * (1 + scale) + shift).relu()
    torch.testing.assert_close(block(features, coordinates, modulation), expected)


def test_direction_weights_are_nonzero_only_in_sender_direction():
    # Two positions with the same y, at x = -1 and x = 1.
    coordinates = torch.tensor([[-1.0, 1.0], [0.0, 0.0]]).view(1, 2, 2, 1)
    is_connected = DirectionalContext.compute_weights(coordinates).view(2, 4, 2) > 0
    assert is_connected.nonzero().tolist() == [[0, 2, 1], [1, 0, 0]]


def test_entropy_stays_finite_when_a_probability_underflows():
    log_probabilities = torch.tensor([[0.0, -1e4, -torch.inf], [0.0, 0.0, -torch.inf]]).log_softmax(
        dim=1
    )
    assert compute_entropy(log_probabilities).tolist() == pytest.approx([0, np.log(2)])


def test_extending_vocabulary_preserves_ids():
    extended = VOCABULARY.extend(["An apple?"], ["blue"])
    assert (extended.encode(TEXTS) == VOCABULARY.encode(TEXTS)).all()
    assert extended.answers == (*VOCABULARY.answers, "blue")
    assert (extended.encode(["  an   APPLE"]) == extended.encode(["An apple?"])).all()


def test_wrong_logits_shape_raises_error():
    predictor = build_predictor("blind")
    predictor.model.classifier.append(torch.nn.Linear(3, 7))
    with pytest.raises(RedcubeError, match=r"shape \(5, 3\)"):
        predictor.predict_log_probs(PIXELS, IMAGE_INDICES, QUESTIONS)
