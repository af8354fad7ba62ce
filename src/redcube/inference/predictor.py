"""A model with the preprocessing that converts question text and uint8 images to its inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from redcube.config.training import Precision
from redcube.data.images import Pixels, Size, resize
from redcube.data.store import Question
from redcube.models.base import Batch, Output
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.device import autocast_context, copy_to_device
from redcube.runtime.distributed import get_world_size, shard_batch
from redcube.utils.errors import RedcubeError

IndexArray = NDArray[np.int64]

# Small enough that a compact model's activations stay in a CPU's cache.
INFERENCE_BATCH_QUESTIONS = 512
INFERENCE_BATCH_IMAGES = 64


@dataclass(frozen=True)
class TorchPredictor:
    model: nn.Module
    vocabulary: Vocabulary
    image_size: Size
    device: torch.device
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        self.model.to(self.device)
        for module in self.model.modules() if self._supports_autocast else ():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def _supports_autocast(self) -> bool:
        """Whether the model declares that it accepts bfloat16 and channels-last tensors."""
        return getattr(self.model, "SUPPORTS_AUTOCAST", False)

    def _create_autocast_context(self) -> AbstractContextManager[object]:
        if self.precision == "bfloat16":
            return torch.autocast(self.device.type, torch.bfloat16)
        if self.precision == "auto" and self._supports_autocast:
            return autocast_context(self.device)
        return nullcontext()

    def preprocess_images(self, pixels: Pixels) -> Tensor:
        """Convert uint8 `pixels` [n, height, width, 3] to [n, 3, height, width] in [0, 1]."""
        supports_any_size = getattr(self.model, "SUPPORTS_ANY_IMAGE_SIZE", False)
        if pixels.shape[2:0:-1] != self.image_size and not supports_any_size:
            pixels = np.stack([resize(image, self.image_size) for image in pixels])
        return copy_to_device(pixels, self.device).permute(0, 3, 1, 2).float().div_(255)

    def forward(
        self,
        images: Tensor,
        image_index: ArrayLike,
        questions: Sequence[Question],
        explain: bool = False,
    ) -> Output:
        """Run one forward pass in the model's current mode. The model never receives the answers.

        Args:
            images: The output of `preprocess_images`.
            image_index: The index into `images` for each question.
            questions: The questions to answer.
            explain: Whether the model should return a trace.
        """
        index = np.asarray(image_index)
        min_images_per_rank = 2 if self.model.training else 1  # batch norm needs 2 samples
        if explain or not (shard := shard_batch(index, min_images_per_rank)):
            return self._run_model(images, index, questions, explain)
        shard_questions = [questions[row] for row in shard.questions]
        output = self._run_model(images[shard.images], shard.image_index, shard_questions, explain)
        losses = {name: shard.scale_loss(loss) for name, loss in output.losses.items()}
        return Output(shard.gather_logits(output.logits), losses)

    def _run_model(
        self, images: Tensor, image_index: IndexArray, questions: Sequence[Question], explain: bool
    ) -> Output:
        texts = [question.text for question in questions]
        batch = Batch(
            images=images if self._supports_autocast else images.contiguous(),
            image_index=copy_to_device(image_index, self.device),
            image_rows=image_index.tolist(),
            questions=texts,
            tokens=copy_to_device(self.vocabulary.encode(texts), self.device),
            programs=[question.program for question in questions],
            explain=explain,
        )
        with self._create_autocast_context():
            result = self.model(batch)
        output = result if isinstance(result, Output) else Output(result)
        expected_shape = (len(texts), len(self.vocabulary.answers))
        actual_shape = getattr(output.logits, "shape", type(output.logits).__name__)
        if actual_shape != expected_shape:
            raise RedcubeError(
                f"The model must return logits of shape {expected_shape}, not {actual_shape}."
            )
        return Output(output.logits.float(), output.losses, output.trace)

    @torch.no_grad()
    def predict_log_probs(
        self,
        pixels: Pixels,
        rows: IndexArray,
        questions: Sequence[Question],
        transform: Callable[[Tensor], Tensor] = lambda images: images,
        report_progress: Callable[[int], None] = lambda count: None,
    ) -> Tensor:
        """Return log-probabilities [questions, answers] on the CPU, computed in evaluation mode.

        Args:
            pixels: uint8 images [n, height, width, 3].
            rows: The index into `pixels` for each question. Adjacent equal indices are fastest.
            questions: The questions to answer.
            transform: Applied to each batch of preprocessed images.
            report_progress: A progress callback that receives the question count of each batch.
        """
        was_training = self.model.training
        self.model.eval()
        result = torch.empty(len(rows), len(self.vocabulary.answers), device=self.device)
        for batch_slice in _split_into_batches(rows):
            unique_rows, image_index = np.unique(rows[batch_slice], return_inverse=True)
            output = self.forward(
                transform(self.preprocess_images(pixels[unique_rows])),
                image_index,
                questions[batch_slice],
            )
            result[batch_slice] = output.logits.log_softmax(dim=1)
            report_progress(len(image_index))
        self.model.train(was_training)
        return result.cpu()


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    """Return the entropy over the last axis, in nats. A zero probability adds 0 instead of NaN."""
    return torch.special.entr(log_probabilities.exp()).sum(dim=-1)


def _split_into_batches(rows: IndexArray) -> Iterator[slice]:
    image_ordinals = np.cumsum(np.diff(rows, prepend=rows[:1]) != 0)
    max_images = INFERENCE_BATCH_IMAGES * get_world_size()
    max_questions = INFERENCE_BATCH_QUESTIONS * get_world_size()
    start = 0
    while start < len(rows):
        image_limit_index = np.searchsorted(image_ordinals, image_ordinals[start] + max_images)
        stop = min(start + max_questions, int(image_limit_index))
        yield slice(start, stop)
        start = stop
