"""Labeled training data, and the sampling and augmentation of its batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Self

import numpy as np
import pyarrow.compute as pc
import torch
import torch.nn.functional as F  # noqa: N812
from numpy.typing import NDArray
from torch import Tensor

from redcube.data.fingerprints import Fingerprints, hash_images
from redcube.data.images import Pixels
from redcube.data.store import Dataset, Question, Split
from redcube.inference.predictor import IndexArray, TorchPredictor
from redcube.loaders.augmentations import View
from redcube.loaders.prefetch import RawBatch
from redcube.logic import Program, Schema
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.device import copy_to_device
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json, PathLike
from redcube.worlds.registry import WORLDS
from redcube.worlds.spec import WorldSpec

TRAIN_SPLITS = ("train", "trainA")
VAL_SPLITS = ("val", "valA", "validation")
VAL_FRACTION = 0.1
VAL_IMAGES = 500
CACHED_IMAGES = 20_000
SCHEMA_QUESTIONS = 50_000


@dataclass(frozen=True)
class LabeledBatch:
    """A batch of images and questions. Question i is about `images[image_index[i]]`."""

    images: Tensor
    image_index: IndexArray
    questions: Sequence[Question]

    def __add__(self, other: "LabeledBatch") -> "LabeledBatch":
        return LabeledBatch(
            torch.cat([self.images, other.images]),
            np.concatenate([self.image_index, other.image_index + len(self.images)]),
            [*self.questions, *other.questions],
        )

    def group_questions_by_image(self) -> list[list[Question]]:
        questions_by_image: list[list[Question]] = [[] for _ in range(len(self.images))]
        for index, question in zip(self.image_index.tolist(), self.questions, strict=True):
            questions_by_image[index].append(question)
        return questions_by_image

    def compute_answer_loss(self, logits: Tensor, vocabulary: Vocabulary) -> Tensor:
        answer_ids = [vocabulary.answer_ids[question.answer or ""] for question in self.questions]
        return F.cross_entropy(logits, copy_to_device(answer_ids, logits.device))


class BatchSampler(ABC):
    """Samples batches from stored data, a stream or a mixture."""

    @abstractmethod
    def request_batch(self, rng: np.random.Generator, count: int) -> Callable[[], RawBatch]:
        """Sample `count` images, and return a function that returns them with their questions.

        A stream generates the images in the background until that function is called.
        """

    def sample_batch(
        self,
        predictor: TorchPredictor,
        rng: np.random.Generator,
        image_count: int,
        max_questions: int,
        views: Sequence[View] = (),
    ) -> LabeledBatch:
        """Sample `image_count` images, preprocess them with `predictor`, and `augment_batch`."""
        pixels, questions_by_image = self.request_batch(rng, image_count)()
        return augment_batch(
            predictor.preprocess_images(pixels), questions_by_image, views, max_questions, rng
        )


@dataclass(frozen=True)
class LabeledSampler(BatchSampler):
    images: Pixels
    rows: IndexArray
    """The rows of `images` that have questions."""
    get_questions: Callable[[int], Sequence[Question]]

    @classmethod
    def from_split(cls, split: Split) -> Self:
        answered = split.question_table["answer"].is_valid().to_numpy()
        rows = np.unique(split.example_rows[answered])

        @lru_cache(CACHED_IMAGES)
        def questions(row: int) -> list[Question]:
            return [question for question in split.questions(row) if question.answer is not None]

        return cls(split.images, rows[split.has_image[rows]], questions)

    def request_batch(self, rng: np.random.Generator, count: int) -> Callable[[], RawBatch]:
        rows = rng.choice(self.rows, count, replace=count > len(self.rows))
        return lambda: (self.images[rows], [self.get_questions(row) for row in rows.tolist()])

    def compute_accuracy(self, predictor: TorchPredictor) -> float:
        pairs = [
            (row, question) for row in self.rows.tolist() for question in self.get_questions(row)
        ]
        rows, questions = zip(*pairs, strict=True)
        predicted_ids = predictor.predict_log_probs(self.images, np.array(rows), questions).argmax(
            dim=1
        )
        answers = predictor.vocabulary.answers
        return float(
            np.mean(
                [
                    answers[i] == question.answer
                    for i, question in zip(predicted_ids.tolist(), questions, strict=True)
                ]
            )
        )


def augment_batch(
    images: Tensor,
    questions_by_image: Sequence[Sequence[Question]],
    views: Sequence[View],
    max_questions: int,
    rng: np.random.Generator,
) -> LabeledBatch:
    """Apply random views to `images`, and keep the questions whose answers remain correct.

    Args:
        images: Preprocessed images [n, 3, height, width]. They may be modified in place.
        questions_by_image: The questions about each image.
        views: Each is applied to an image with the probability `view.chance`.
        max_questions: The maximum number of questions kept per image.
        rng: The random number generator.
    """
    requested_views = rng.random((len(images), len(views))) < [view.chance for view in views]
    kept_questions, applied = zip(
        *(
            _transform_questions(questions, views, requested_views[i], max_questions, rng)
            for i, questions in enumerate(questions_by_image)
        ),
        strict=True,
    )
    for view, is_applied in zip(views, np.array(applied).T, strict=True):
        if is_applied.all():
            images = view.apply(images, rng)
        elif is_applied.any():
            index = copy_to_device(np.flatnonzero(is_applied), images.device)
            pixels = images.permute(0, 2, 3, 1)  # indexing is much faster in memory order
            augmented = view.apply(pixels.index_select(0, index).permute(0, 3, 1, 2), rng)
            pixels.index_copy_(0, index, augmented.permute(0, 2, 3, 1))
    image_index = np.repeat(
        np.arange(len(images)), [len(questions) for questions in kept_questions]
    )
    return LabeledBatch(images, image_index, list(chain.from_iterable(kept_questions)))


def _transform_questions(
    questions: Sequence[Question],
    views: Sequence[View],
    requested_views: Sequence[bool],
    max_questions: int,
    rng: np.random.Generator,
) -> tuple[Sequence[Question], list[bool]]:
    """Transform `questions` by each requested view, skipping a view that would drop all of them.

    Returns:
        At most `max_questions` transformed questions, and whether each view was applied.
    """
    applied = []
    for view, is_requested in zip(views, requested_views, strict=True):
        transformed = (
            list(filter(None, map(view.transform_question, questions))) if is_requested else []
        )
        applied.append(bool(transformed))
        questions = transformed or questions
    if len(questions) > max_questions:
        questions = [questions[i] for i in rng.permutation(len(questions))[:max_questions]]
    return questions, applied


class TrainingData:
    """The training and validation examples of a data directory. It never opens a test split."""

    def __init__(self, data: PathLike | Dataset) -> None:
        self.data = data if isinstance(data, Dataset) else Dataset(data)
        split_names = self.data.split_names
        self.split = self.data[
            next((name for name in TRAIN_SPLITS if name in split_names), "train")
        ]
        train = LabeledSampler.from_split(self.split)
        if len(train.rows) < 2:
            raise RedcubeError(
                f"Training needs at least 2 images with answered questions, "
                f"but {self.split} has {len(train.rows)}."
            )
        val_name = next((name for name in VAL_SPLITS if name in split_names), None)
        val = LabeledSampler.from_split(self.data[val_name]) if val_name else None
        train_hashes = hash_images(train.images, train.rows, self.data.image_size)
        self.val_split = self.data[val_name] if val_name else self.split
        """The split that `val` indexes."""
        self.excluded_val_image_count = 0
        """The number of images excluded from validation as duplicates of training images."""
        if val is not None:
            is_duplicate = np.isin(
                hash_images(val.images, val.rows, self.data.image_size), train_hashes
            )
            val = replace(val, rows=val.rows[~is_duplicate])
            self.excluded_val_image_count = int(is_duplicate.sum())
        self.has_val_split = val is not None and len(val.rows) > 0
        if val is None or not len(val.rows):
            is_held_out, duplicate_count = _choose_held_out_images(train_hashes)
            val = replace(train, rows=train.rows[is_held_out])
            train = replace(train, rows=train.rows[~is_held_out])
            self.val_split = self.split
            self.excluded_val_image_count += duplicate_count
        self.train = train
        self.val = replace(val, rows=val.rows[:VAL_IMAGES])
        self.sampler: BatchSampler = train
        self.components: Mapping[str, TrainingData] = {str(self.data.path): self}
        self.config: Json = self.data.manifest["config"]
        self.is_stored = True
        """Whether `data` holds all the training examples and persists after the run."""

    def get_sampler(
        self, progress: float, weight_multipliers: Sequence[float] = (1,)
    ) -> BatchSampler:
        """Return the sampler for one training step.

        Args:
            progress: The fraction of the training steps that is complete.
            weight_multipliers: A factor for the weight of each component of a mixture.
        """
        return self.sampler

    def validate(self, predictor: TorchPredictor) -> dict[str, float]:
        return {"val": self.val.compute_accuracy(predictor)}

    @property
    def world(self) -> WorldSpec:
        return WORLDS.get_required(self.data.world)

    @cached_property
    def schema(self) -> Schema | None:
        """The stored or inferred schema, or None if no training question has a program."""
        table = self.split.question_table.select(["program", "answer"])
        if table["program"].null_count == len(table):
            return None
        answered = table[:SCHEMA_QUESTIONS].drop_null().to_pylist() if not self.data.schema else []
        pairs = ((Program.parse(row["program"]), row["answer"]) for row in answered)
        return self.data.schema or Schema.from_labeled_programs(pairs)

    @cached_property
    def max_objects(self) -> int | None:
        scenes = filter(None, map(self.split.scene, self.train.rows[:200].tolist()))
        return max((len(scene.objects) for scene in scenes), default=None)

    def build_vocabulary(self, initial_vocabulary: Vocabulary = Vocabulary()) -> Vocabulary:  # noqa: B008
        table = self.split.question_table
        texts = (text for chunk in table["text"].chunks for text in pc.unique(chunk).to_pylist())
        return initial_vocabulary.extend(texts, pc.unique(table["answer"]).drop_null().to_pylist())


def _choose_held_out_images(hashes: Fingerprints) -> tuple[NDArray[np.bool_], int]:
    """Choose a random tenth of the images with these `hashes` for validation.

    Returns:
        A mask of the chosen images, none of which has a copy outside it, and the number of images
        that were returned to training for having one.
    """
    order = np.random.default_rng(0).permutation(len(hashes))
    count = max(1, min(VAL_IMAGES, round(VAL_FRACTION * len(hashes))))
    is_chosen = np.isin(np.arange(len(hashes)), order[:count])
    is_duplicate = is_chosen & np.isin(hashes, hashes[~is_chosen])
    if (hashes == hashes[0]).all():  # A constant image predicts no answer, so it cannot leak one.
        return is_chosen, 0
    if 2 * is_duplicate.sum() <= count:
        return is_chosen & ~is_duplicate, int(is_duplicate.sum())
    # Most images have copies, so a tenth of the distinct ones is held out with all their copies.
    distinct = list(dict.fromkeys(hashes[order].tolist()))
    return np.isin(hashes, distinct[: max(1, min(count, round(VAL_FRACTION * len(distinct))))]), 0


def vocabulary_of(data: PathLike) -> Vocabulary:
    """Return the words and answers of the training split of `data`, to size a custom model."""
    return TrainingData(data).build_vocabulary()
