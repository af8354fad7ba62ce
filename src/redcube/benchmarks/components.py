"""Benchmarks of individual components.

Each factory does the untimed setup and returns a workload: a function that runs the timed code
and returns the number of units that it processed.
"""

import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from redcube.benchmarks.commands import BenchmarkInputs
from redcube.config.training import COMPACT_OPTIMIZATION
from redcube.data.store import Question
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.labeled import LabeledBatch, TrainingData
from redcube.logic import Program
from redcube.models.config import ModelConfig
from redcube.models.layers.common import ConvSpec
from redcube.models.layers.resnet import build_feature_adapter
from redcube.models.layers.stems import CLEVR_PAPER
from redcube.models.registry import build_model, get_training_defaults
from redcube.models.tbd import Tbd
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.device import autocast_context, choose_device
from redcube.training.model_setup import set_up_model
from redcube.training.optimizers import build_optimizers
from redcube.worlds.clevr.questions import ask_about
from redcube.worlds.clevr.scenes import sample_scene
from redcube.worlds.clevr.task import TASKS

Workload = Callable[[], float]

PUBLISHED_BATCH_SIZE = 64
TBD_BATCH_COUNT = 3


def create_matmul_workload(device: torch.device, dtype: torch.dtype) -> Workload:
    """Return a workload that multiplies two square matrices and returns the GFLOP count."""
    # On a GPU, a product of size 2048 takes only microseconds.
    matrix_size = 2048 if device.type == "cpu" else 8192
    matrix = torch.ones(matrix_size, matrix_size, device=device, dtype=dtype)
    return lambda: 2 * matrix_size * (matrix @ matrix).numel() / 1e9


def _create_question_workload(inputs: BenchmarkInputs) -> Workload:
    task = TASKS["clevr-full"]
    rng = np.random.default_rng(0)
    python_rng = random.Random(0)
    scenes = [sample_scene(task, rng) for _ in range(500)]
    return lambda: sum(
        len(ask_about(scene, task.schema, task.families, task.questions, python_rng))
        for scene in scenes
    )


def _create_paper_film_workload(
    inputs: BenchmarkInputs, world: str, word_count: int, input_shape: tuple[int, int, int]
) -> Workload:
    """Return one training step on the batch used to time the authors' code.

    No two questions share an image. `input_shape` is (channels, height, width).
    """
    rng = np.random.default_rng(0)
    device = choose_device(inputs.device)
    texts = [
        " ".join(row)
        for row in rng.integers(90, size=(PUBLISHED_BATCH_SIZE, word_count)).astype(str)
    ]
    vocabulary = Vocabulary().extend(texts, map(str, range(32 if world == "clevr" else 2)))
    model = build_model("film", "paper", ModelConfig(vocabulary, world=world))
    if world == "clevr":  # the layers that follow a ResNet, without the ResNet
        model.stem = build_feature_adapter(
            input_shape[0], (ConvSpec(CLEVR_PAPER.out_channels),), append_coordinates=True
        )
    predictor = TorchPredictor(model, vocabulary, input_shape[1:], device)
    optimization = get_training_defaults("film", "paper", world).optimization
    (optimizer,) = build_optimizers(optimization, model)
    images = torch.rand(
        PUBLISHED_BATCH_SIZE, *input_shape[1:], input_shape[0], device=device
    ).permute(0, 3, 1, 2)
    answers = torch.arange(PUBLISHED_BATCH_SIZE, device=device) % 2

    def run_step() -> float:
        optimizer.zero_grad()
        logits = predictor.forward(
            images, range(PUBLISHED_BATCH_SIZE), list(map(Question, texts))
        ).logits
        F.cross_entropy(logits, answers).backward()
        optimizer.step()
        return PUBLISHED_BATCH_SIZE

    return run_step


def forward_unbatched(predictor: TorchPredictor, batch: LabeledBatch) -> Tensor:
    """Compute TbD-net's logits, (questions, answers), without batching module calls.

    As in the published code, modules run per question; the stem and classifier are batched.
    """
    model = predictor.model
    assert isinstance(model, Tbd)

    def execute_node(node: Program | None, features: Tensor) -> Tensor:
        assert node
        inputs = [execute_node(child, features) for child in node.inputs]
        return model.apply_node(node, features, features.new_zeros(1, dtype=torch.long), inputs)

    with autocast_context(predictor.device):
        features = model.stem(batch.images).permute(0, 2, 3, 1).split(1)
        pairs = zip(batch.questions, batch.image_index, strict=True)
        feature_maps = torch.cat(
            [
                execute_node(question.program, features[image_index])
                for question, image_index in pairs
            ]
        )
        return model.classifier(feature_maps.permute(0, 3, 1, 2)).float()


def _forward_batched(predictor: TorchPredictor, batch: LabeledBatch) -> Tensor:
    return predictor.forward(batch.images, batch.image_index, batch.questions).logits


def _create_tbd_workload(
    inputs: BenchmarkInputs, forward: Callable[[TorchPredictor, LabeledBatch], Tensor]
) -> Workload:
    """Return forward and backward passes over training batches of `clevr-full` questions."""
    training_data = TrainingData(inputs.prepare_dataset("clevr-full"))
    rng = np.random.default_rng(0)
    predictor = set_up_model(training_data, model="tbd", size="compact", seed=0).create_predictor(
        training_data, inputs.device
    )
    batches = [
        training_data.train.sample_batch(
            predictor,
            rng,
            COMPACT_OPTIMIZATION.batch_size,
            COMPACT_OPTIMIZATION.max_questions_per_image,
        )
        for _ in range(TBD_BATCH_COUNT)
    ]

    def run_passes() -> float:
        for batch in batches:
            forward(predictor, batch).sum().backward()
        return sum(len(batch.questions) for batch in batches)

    return run_passes


COMPONENT_BENCHMARKS: dict[str, Callable[[BenchmarkInputs], Workload]] = {
    "questions, 90 families": _create_question_workload,
    "paper FiLM, ShapeWorld": partial(
        _create_paper_film_workload, world="shapeworld", word_count=10, input_shape=(3, 64, 64)
    ),
    "paper FiLM, ResNet features": partial(
        _create_paper_film_workload, world="clevr", word_count=8, input_shape=(1024, 14, 14)
    ),
    "TbD-net, grouped": partial(_create_tbd_workload, forward=_forward_batched),
    "TbD-net, one at a time": partial(_create_tbd_workload, forward=forward_unbatched),
}
