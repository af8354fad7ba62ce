"""Estimate scenes from NS-CL's object-level predictions, without probes or a search."""

from collections.abc import Sequence, Set
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from redcube.adaptation.crosscheck.compiled_programs import (
    FIRST_VALUE,
    MAX_OBJECTS,
    SceneCandidates,
)
from redcube.adaptation.crosscheck.config import CrosscheckConfig
from redcube.adaptation.crosscheck.correlations import (
    CorrelatedPair,
    deduplicate_view_sets,
    select_view_sets,
)
from redcube.data.images import Pixels
from redcube.inference.predictor import INFERENCE_BATCH_IMAGES, IndexArray, TorchPredictor
from redcube.loaders.augmentations import View, apply_views
from redcube.logic import Schema
from redcube.models.nscl.model import Nscl
from redcube.runtime.device import autocast_context


class ObjectSceneEstimator:
    """A `SceneEstimator` for a model that detects objects and classifies their attributes.

    Args:
        schema: The model's attributes and relations.
        views: The training augmentations.
        correlated_pairs: The correlated attributes of the training data.
        config: Supplies `max_augmented_passes` and `scene_samples`.
    """

    probe_count = 0

    def __init__(
        self,
        schema: Schema,
        views: Sequence[View],
        correlated_pairs: Set[CorrelatedPair],
        config: CrosscheckConfig,
    ) -> None:
        self.schema = schema
        self.config = config
        # Objects are detected once, on the unaugmented image, so a view must not move them.
        destroying_views = [
            view
            for view in views
            if view.chance and not view.swaps and set(view.destroys) & set(schema.attributes)
            if set(view.destroys).isdisjoint(schema.relations)
        ]
        self.view_sets_by_attribute = [
            select_view_sets(
                {name},
                correlated_pairs,
                [view for view in destroying_views if name not in view.destroys],
            )
            for name in schema.attributes
        ]

    @torch.no_grad()
    def predict_probes(
        self,
        predictor: TorchPredictor,
        images: Pixels,
        indices: IndexArray,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return probabilities [images, MAX_OBJECTS, 1 + values + axes * MAX_OBJECTS].

        The last dimension holds an object's presence, its attribute values, and its order relative
        to each object on each axis. An attribute is predicted under the views that preserve it and
        destroy other attributes, so that those are unavailable as shortcuts.
        """
        model = predictor.model
        assert isinstance(model, Nscl)
        was_training = model.training
        model.eval()
        probabilities = [
            self._predict_batch(model, predictor.preprocess_images(images[batch_indices]), rng)
            for batch_indices in np.array_split(indices, len(indices) // INFERENCE_BATCH_IMAGES + 1)
        ]
        model.train(was_training)
        return torch.cat(probabilities)

    def sample_scenes(
        self, probabilities: Tensor, rng: np.random.Generator
    ) -> list[SceneCandidates]:
        """Sample `config.scene_samples` scenes from each image's `probabilities`."""
        return [self._sample_image_scenes(row, rng) for row in probabilities.numpy()]

    def _predict_batch(self, model: Nscl, images: Tensor, rng: np.random.Generator) -> Tensor:
        autocast = autocast_context(images.device)
        detections = autocast(model.detector.detect)(images)
        predict_scene = autocast(model.predict_scene_probabilities)
        unaugmented = predict_scene(images, detections)
        totals = torch.zeros_like(unaugmented.values)
        pass_counts = images.new_zeros(unaugmented.values.shape[1], 1, 1)
        all_view_sets = deduplicate_view_sets([*chain(*self.view_sets_by_attribute)])
        for view_set in all_view_sets * self.config.max_augmented_passes:
            attribute_mask = [view_set in view_sets for view_sets in self.view_sets_by_attribute]
            augmented = predict_scene(apply_views(view_set, rng, images), detections)
            totals[:, attribute_mask] += augmented.values[:, attribute_mask]
            pass_counts[attribute_mask] += 1
        values = torch.where(pass_counts > 0, totals / pass_counts, unaugmented.values)
        attribute_indices = [
            index for index, names in enumerate(self.schema.attributes.values()) for _ in names
        ]
        value_count = len(attribute_indices)
        slot_count = detections.present.shape[1]
        relations = torch.zeros(len(images), MAX_OBJECTS, len(self.schema.axes), MAX_OBJECTS)
        relations[:, :slot_count, :, :slot_count] = unaugmented.related[:, ::2].transpose(1, 2)
        objects = torch.zeros(len(images), MAX_OBJECTS, 1 + value_count)
        objects[:, :slot_count, 0] = detections.present
        values = values.permute(0, 2, 1, 3)
        objects[:, :slot_count, 1:] = values[:, :, attribute_indices, range(value_count)]
        return torch.cat([objects, relations.flatten(2)], dim=2)

    def _sample_image_scenes(
        self, probabilities: np.ndarray, rng: np.random.Generator
    ) -> SceneCandidates:
        sample_count = self.config.scene_samples
        offsets = np.cumsum([1, *map(len, self.schema.attributes.values())])
        presence, *attributes, relations = np.split(probabilities, offsets, axis=1)
        is_present = rng.random((sample_count, MAX_OBJECTS)) < presence[:, 0]
        # The argmax of probabilities divided by exponential noise is a categorical sample.
        codes = [
            (values / rng.exponential(size=(sample_count, *values.shape))).argmax(axis=2) + first
            for values, first in zip(attributes, offsets - 1 + FIRST_VALUE, strict=False)
        ]
        # An object's rank on an axis is the number of objects that precede it.
        relations = relations.reshape(MAX_OBJECTS, -1, MAX_OBJECTS)
        ranks = (rng.random((sample_count, *relations.shape)) < relations).sum(axis=3)
        order = np.argsort(~is_present, axis=1, kind="stable")[..., None]
        return SceneCandidates(
            is_present.sum(axis=1, dtype=np.int32),
            np.take_along_axis(np.stack(codes, axis=2), order, axis=1).astype(np.int32),
            np.take_along_axis(ranks + rng.random(ranks.shape), order, axis=1).astype(np.float32),
        )
