"""NS-CL (Mao et al., 2019): detect objects, embed them, and execute the program on probabilities.

Concepts are learned from answers alone. There are three differences from the published model:

- It has its own detector.
- The executor multiplies probabilities instead of taking minima of logits, which gives counts a
  distribution.
- A question without a unique referent gets a uniform answer distribution, and so a high entropy.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from redcube.config.training import (
    COMPACT_OPTIMIZATION,
    FILM_PAPER_OPTIMIZATION,
    TrainingDefaults,
    create_paper_defaults,
)
from redcube.logic.traces import DetectedObject, Trace
from redcube.models.base import Batch, Output
from redcube.models.config import ModelConfig
from redcube.models.layers.common import ConvSpec, build_stem
from redcube.models.layers.resnet import build_resnet_stem
from redcube.models.nscl.concepts import SigmoidConceptHead, SoftmaxConceptHead
from redcube.models.nscl.detector import Detections, Detector
from redcube.models.nscl.object_features import CropFeatures, PooledFeatures
from redcube.models.nscl.soft_executor import SceneProbabilities, SoftExecution
from redcube.models.programs.provider import ProgramProvider
from redcube.models.spec import ModelSpec

PAPER_STEM = tuple(ConvSpec(width, kernel_size=4, stride=2) for width in (64, 128, 256, 256))
# Lower bounds that keep a question's loss bounded when the detector misses an object.
MIN_ANSWER_PROBABILITY = 1e-5
MIN_WELL_POSED_PROBABILITY = 1e-3


class Nscl(nn.Module):
    SUPPORTS_AUTOCAST = True

    def __init__(self, model_config: ModelConfig, published: bool) -> None:
        super().__init__()
        self.programs = ProgramProvider(model_config, published)
        self.schema = self.programs.schema
        self.answers = model_config.vocabulary.answers
        self.detector = Detector()
        self.features = _build_feature_extractor(model_config, published)
        concept_head_class = SigmoidConceptHead if published else SoftmaxConceptHead
        self.concepts = concept_head_class(self.schema, self.features.feature_dim)

    @property
    def stem(self) -> nn.Module:
        return self.features.stem

    def forward(self, batch: Batch) -> Output:
        programs, valid_mask = self.programs(batch)
        if batch.boxes is None:
            detections = self.detector.detect(batch.images)
        else:
            detections = Detections(
                batch.boxes, (batch.boxes[..., 2] > batch.boxes[..., 0]).float()
            )
        scene_probabilities = self.predict_scene_probabilities(batch.images, detections)
        with torch.autocast(batch.images.device.type, enabled=False):
            executor = SoftExecution(programs, batch.image_rows, scene_probabilities, self.schema)
        answer_probabilities, log_well_posed = executor.compute_answer_probabilities(self.answers)
        well_posed_probability = (
            MIN_WELL_POSED_PROBABILITY + (1 - MIN_WELL_POSED_PROBABILITY) * log_well_posed.exp()
        )
        trace = self._build_traces(executor, detections) if batch.explain else None
        # A labeled question is well posed, so the probability of that is an auxiliary target.
        losses = {"referents": -well_posed_probability.log().mean()}
        if not self.training:
            answer_probabilities = well_posed_probability * answer_probabilities + (
                1 - well_posed_probability
            ) / len(self.answers)
        return Output(
            (answer_probabilities + MIN_ANSWER_PROBABILITY).log() * valid_mask, losses, trace
        )

    def predict_scene_probabilities(
        self, images: Tensor, detections: Detections
    ) -> SceneProbabilities:
        object_features, pair_features = self.features(images, detections)
        with torch.autocast(images.device.type, enabled=False):
            return self.concepts(object_features, pair_features, detections.present)

    def _build_traces(self, executor: SoftExecution, detections: Detections) -> list[Trace]:
        traces = []
        for root in executor.execution.roots:
            object_count = int(detections.present[root.image_index].count_nonzero())
            value_indices = (
                executor.scene_probabilities.values[root.image_index]
                .argmax(dim=2)
                .T[:object_count]
                .tolist()
            )
            objects = [
                DetectedObject(box, " ".join(self.schema.values[index] for index in indices))
                for box, indices in zip(
                    detections.boxes[root.image_index].tolist(), value_indices, strict=False
                )
            ]
            traces.append(
                Trace(
                    [
                        executor.build_trace_step(call, object_count)
                        for call in root.list_post_order()
                    ],
                    objects,
                )
            )
        return traces


def _build_feature_extractor(
    model_config: ModelConfig, published: bool
) -> CropFeatures | PooledFeatures:
    width = 256 if published else 32
    if model_config.encoder:
        projection = ConvSpec(width, kernel_size=1, padding=0)
        return PooledFeatures(build_resnet_stem(model_config.encoder, (projection,)), width)
    return PooledFeatures(build_stem(PAPER_STEM), width) if published else CropFeatures()


PAPER_OPTIMIZATION = replace(
    FILM_PAPER_OPTIMIZATION,
    optimizer="adamw",
    learning_rate=1e-3,
    weight_decay=1e-4,
    use_lr_schedule=True,
    batch_size=8,
)
SPEC = ModelSpec(
    name="nscl",
    build=lambda config, size: Nscl(config, published=size == "paper"),
    defaults={
        ("questions", "compact"): TrainingDefaults(
            replace(COMPACT_OPTIMIZATION, learning_rate=6e-3),
            (500, 1_000, 1_500),
            curriculum_fraction=0.25,
            adaptation_step_cap=1_500,
        ),
        ("questions", "paper"): create_paper_defaults(PAPER_OPTIMIZATION, curriculum_fraction=0.9),
    },
    requires_programs=True,
    requires_attributes=True,
    supports_encoder=True,
)
