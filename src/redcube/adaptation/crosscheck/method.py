"""Cross-check: pseudo-label unreliable questions from a model's answers to reliable ones.

1. Train with views, so that questions that do not mention a destroyed concept stop depending on it.
2. Predict the reliable questions with an EMA teacher, on each unlabeled image.
3. Estimate the scenes that explain those answers, and run programs of every type on them.
4. Train on equal amounts of pseudo-labeled and labeled data, and repeat from 2.

Some unlabeled images are held out from training. Their pseudo-labels, from the mean prediction of
all teachers, rank the checkpoints. If they are too few, the last teacher labels the whole pool.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from redcube.adaptation.base import AdaptationContext, AdaptationMethod, Estimate
from redcube.adaptation.crosscheck.accuracy_estimate import EstimateEvidence, estimate_accuracy
from redcube.adaptation.crosscheck.caption_entailment import CaptionEntailments
from redcube.adaptation.crosscheck.caption_estimator import (
    CAPTION_CORRELATED_PAIRS,
    CaptionPseudoLabeler,
    CaptionSceneEstimator,
    SceneHypotheses,
)
from redcube.adaptation.crosscheck.compiled_programs import ILL_POSED
from redcube.adaptation.crosscheck.config import CrosscheckConfig
from redcube.adaptation.crosscheck.correlations import (
    compute_worst_group_accuracy,
    find_correlated_attributes,
    is_reliable_question,
)
from redcube.adaptation.crosscheck.object_estimator import ObjectSceneEstimator
from redcube.adaptation.crosscheck.probe_estimator import ProbeSceneEstimator
from redcube.adaptation.crosscheck.protocols import PseudoLabeler, PseudoLabels, SceneEstimator
from redcube.adaptation.crosscheck.pseudo_labels import ProgramPseudoLabeler
from redcube.adaptation.selection import MIN_HOLDOUT_IMAGES
from redcube.data.store import Question
from redcube.inference.predictor import IndexArray
from redcube.inference.run import get_snapshot_path, load_weights
from redcube.loaders.labeled import LabeledSampler
from redcube.logic import Program, Schema
from redcube.models.nscl.model import Nscl
from redcube.training.checkpoints import History
from redcube.utils.errors import RedcubeError
from redcube.utils.logging import get_logger

logger = get_logger(__name__)

ALTERNATIVES_HINT = "The methods disco, fixmatch and tent need only answers."

# Keys of `extra_state`, which checkpoints store.
HOLDOUT_PROBABILITIES_KEY = "audit"
IMAGE_INDICES_KEY = "rows"
LABELS_KEY = "labels"


class Crosscheck(AdaptationMethod):
    """Self-training on pseudo-labels from estimated scenes. See `docs/crosscheck.md`."""

    name = "crosscheck"
    Config = CrosscheckConfig
    SELECTION_METRIC = "agreement"
    EXTRA_METRICS = ("agreement",)
    LR_MULTIPLIER = 2 / 3
    DESTROYING_VIEWS = True

    config: CrosscheckConfig
    scene_estimator: SceneEstimator
    pseudo_labeler: PseudoLabeler

    def __init__(self, context: AdaptationContext) -> None:
        super().__init__(context)
        config = self.config
        training_data = self.training.training_data
        if training_data.schema is None:
            raise RedcubeError(
                "crosscheck needs a program for each training question, and "
                f"{training_data.split} has none. {ALTERNATIVES_HINT}"
            )
        if not any(view.destroys for view in self.training.views):
            raise RedcubeError(
                "crosscheck needs a declared view that destroys a concept, such as recolor. "
                + ALTERNATIVES_HINT
            )
        rng = np.random.default_rng([self.training.seed, 0, 2])
        train = training_data.train
        sample_indices = rng.permutation(train.rows)[: config.question_sample_images].tolist()
        questions = [
            question for index in sample_indices for question in train.get_questions(index)
        ]
        if training_data.world.preset_family == "captions":
            self._set_up_for_captions(questions)
        else:
            self._set_up_for_questions(questions, training_data.schema, rng)

        pool_indices = rng.permutation(self.pool.rows)
        holdout_count = round(config.holdout_fraction * len(pool_indices))
        holdout_count = max(1, min(config.max_holdout_images, holdout_count))
        self.holdout_indices = pool_indices[:holdout_count]
        self.train_indices = pool_indices[holdout_count:]
        self.relabel_steps = {int(fraction * self.steps) for fraction in config.relabel_fractions}
        self.teacher = replace(self.predictor, model=deepcopy(self.predictor.model))
        self.module = nn.ModuleDict(
            {"student": self.predictor.model, "teacher": self.teacher.model}
        )

    def begin_step(self, step: int, rng: np.random.Generator) -> None:
        """Update the teacher and the pseudo-labels, if either is scheduled for `step`."""
        if step % self.config.ema_update_interval == 0:
            self._update_teacher()
        if step in self.relabel_steps:
            self._relabel(rng)

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        """Return the loss of a batch that is half pseudo-labeled, once pseudo-labels exist."""
        if IMAGE_INDICES_KEY not in self.extra_state:
            return self.compute_supervised_loss(rng)
        pseudo_labeled = self._create_sampler(
            self.extra_state[IMAGE_INDICES_KEY].numpy(), self.extra_state[LABELS_KEY].numpy()
        )
        if not len(pseudo_labeled.rows):
            return self.compute_supervised_loss(rng)
        # After the last relabeling, no teacher depends on the concept-destroying views.
        scale = self.config.final_view_scale if step >= max(self.relabel_steps) else 1
        views = [
            replace(view, chance=view.chance * scale) if view.destroys else view
            for view in self.training.views
        ]
        image_count = self.training.optimization.batch_size // 2
        max_questions = self.training.optimization.max_questions_per_image
        batches = [
            sampler.sample_batch(self.predictor, rng, image_count, max_questions, views)
            for sampler in (self.labeled, pseudo_labeled)
        ]
        return self.compute_combined_loss(*batches)

    def add_final_metrics(self, history: History) -> History:
        """Return `history` with each checkpoint's agreement with the pseudo-labels."""
        self._agreement_labels = self._generate_agreement_labels()
        image_count = len(self._agreement_labels.rows)
        entries = []
        for entry in history:
            path = get_snapshot_path(self.context.output_directory, int(entry["step"]))
            load_weights(self.teacher.model, path)
            agreement = (
                self._agreement_labels.compute_accuracy(self.teacher) if image_count else 0.0
            )
            entries.append(entry | {"agreement": agreement, "audited": image_count})
        return entries

    def estimate_accuracy(self, history: History, step: int) -> Estimate:
        """Return the loaded checkpoint's agreement on held-out images, if that is an estimate."""
        labels = self._agreement_labels
        views = self.training.views
        labeled_holdout_indices = np.intersect1d(labels.rows, self.holdout_indices)
        evidence = EstimateEvidence(
            correlated_pairs=self.correlated_pairs,
            views=views,
            holdout_count=len(self.holdout_indices),
            image_agreements=[
                replace(labels, rows=indices).compute_accuracy(self.predictor)
                for indices in labeled_holdout_indices[:, None]
            ],
            is_trained_on_final_labels=step > max(self.relabel_steps),
            start_gap=history[0]["val"] - history[0]["agreement"],
            augmented_accuracy=compute_worst_group_accuracy(
                self.predictor, self.training.training_data.val, views, self.config.min_group_size
            ),
        )
        return estimate_accuracy(evidence)

    def get_metadata(self) -> dict[str, object]:
        """Add the correlated pairs, the probe count and the last relabeling's label count."""
        return super().get_metadata() | {
            "ties": sorted(map(sorted, self.correlated_pairs)),
            "probes": self.scene_estimator.probe_count,
            "derived_labels": self._count_labels(),
        }

    def _set_up_for_captions(self, captions: Sequence[Question]) -> None:
        self.correlated_pairs = CAPTION_CORRELATED_PAIRS
        hypotheses = SceneHypotheses(self.training.training_data.data, self.config)
        estimator = CaptionSceneEstimator(
            self._select_reliable_questions(captions), hypotheses, self.training.views, self.config
        )
        self.scene_estimator = estimator
        self.pseudo_labeler = CaptionPseudoLabeler(hypotheses)
        entailments = CaptionEntailments(estimator, self.config.entailed_pairs)
        self.labeled = entailments.extend_sampler(self.training.training_data.train)

    def _set_up_for_questions(
        self, questions: Sequence[Question], schema: Schema, rng: np.random.Generator
    ) -> None:
        views = self.training.views
        questions = [q for q in questions if q.program and schema.supports_program(q.program)]
        self.correlated_pairs = find_correlated_attributes(questions, self.config)
        if isinstance(self.predictor.model, Nscl):
            schema = self.predictor.model.schema
            self.scene_estimator = ObjectSceneEstimator(
                schema, views, self.correlated_pairs, self.config
            )
        else:
            reliable_questions = self._select_reliable_questions(questions)
            self.scene_estimator = ProbeSceneEstimator(
                reliable_questions, schema, views, self.correlated_pairs, self.config
            )
        self.pseudo_labeler = ProgramPseudoLabeler(
            questions, schema, views, self._is_reliable, rng, self.config
        )

    def _is_reliable(self, program: Program) -> bool:
        return is_reliable_question(program, self.correlated_pairs, self.training.views)

    def _select_reliable_questions(self, questions: Sequence[Question]) -> list[Question]:
        if reliable := [q for q in questions if q.program and self._is_reliable(q.program)]:
            return reliable
        raise RedcubeError(
            "crosscheck found no reliable training question: each involves both a concept that a "
            f"view destroys and an attribute that is correlated with it. {ALTERNATIVES_HINT}"
        )

    def _update_teacher(self) -> None:
        decay = 1 - self.config.ema_update_interval / self.config.ema_time_constant_steps
        update_average = get_ema_multi_avg_fn(decay)
        student_state = self.predictor.model.state_dict()
        # One call per tensor: a fused kernel would update tied weights concurrently.
        for name, average in self.teacher.model.state_dict().items():
            if average.is_floating_point():
                update_average([average], [student_state[name]], None)

    def _relabel(self, rng: np.random.Generator) -> None:
        train_indices = rng.permutation(self.train_indices)[: self.config.relabel_images]
        train_count = len(train_indices)
        probabilities = self._predict_probes(
            np.concatenate([train_indices, self.holdout_indices]), rng
        )
        holdout_total = self.extra_state.get(HOLDOUT_PROBABILITIES_KEY, 0)
        self.extra_state[HOLDOUT_PROBABILITIES_KEY] = holdout_total + probabilities[train_count:]
        self.extra_state[IMAGE_INDICES_KEY] = torch.from_numpy(train_indices)
        labels = self._generate_labels(probabilities[:train_count], rng)
        self.extra_state[LABELS_KEY] = torch.from_numpy(labels)
        if not self._count_labels():
            logger.warning(
                "The teacher's answers gave no pseudo-label, so training continues on labeled "
                "data only."
            )

    def _generate_agreement_labels(self) -> LabeledSampler:
        """Label the held-out images, or the whole pool if those are too few to rank checkpoints."""
        rng = np.random.default_rng([self.training.seed, 0, 3])
        is_small_pool = len(self.holdout_indices) < MIN_HOLDOUT_IMAGES
        indices = self.pool.rows if is_small_pool else self.holdout_indices
        probabilities = self._predict_probes(indices, rng)
        if not is_small_pool:
            total = self.extra_state[HOLDOUT_PROBABILITIES_KEY] + probabilities
            probabilities = total / (len(self.relabel_steps) + 1)
        return self._create_sampler(indices, self._generate_labels(probabilities, rng))

    def _predict_probes(self, indices: IndexArray, rng: np.random.Generator) -> Tensor:
        return self.scene_estimator.predict_probes(self.teacher, self.pool.images, indices, rng)

    def _generate_labels(self, probabilities: Tensor, rng: np.random.Generator) -> PseudoLabels:
        scenes = self.scene_estimator.sample_scenes(probabilities, rng)
        return self.pseudo_labeler.generate_labels(scenes, rng)

    def _count_labels(self) -> int:
        return int((self.extra_state[LABELS_KEY][..., 0] != ILL_POSED).sum())

    def _create_sampler(self, indices: IndexArray, labels: PseudoLabels) -> LabeledSampler:
        def get_questions(index: int) -> list[Question]:
            return self.pseudo_labeler.decode_labels(labels[(indices == index).argmax()])

        has_labels = labels[:, 0, 0] != ILL_POSED
        return LabeledSampler(self.pool.images, indices[has_labels], get_questions)
