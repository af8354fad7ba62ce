"""Train the object detector. Its labels are bounding boxes only, never object attributes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from redcube.config.training import COMPACT_OPTIMIZATION
from redcube.data import generate
from redcube.data.images import Pixels
from redcube.loaders.augmentations import RECOLOR
from redcube.loaders.labeled import TrainingData
from redcube.logic import Scene
from redcube.models.nscl.detector import Detector, compute_iou
from redcube.runtime.device import autocast_context
from redcube.training.checkpoints import History
from redcube.training.objectives.supervised import TrainingContext
from redcube.training.optimizers import build_optimizers
from redcube.training.trainer import Objective, Update
from redcube.utils.logging import get_logger
from redcube.worlds.clevr.task import TASKS

logger = get_logger(__name__)

STEPS_PER_OBJECT = 300
MAX_STEPS = 3_000
IMAGES_PER_STEP = 24
MAX_RENDERED_IMAGES = 4_000
MAX_EVALUATION_IMAGES = 200
POSITIVE_RADIUS = 0.45
"""Cells within this distance of a box's center, in half-widths of the box, are positives."""
IGNORE_RADIUS = 0.8
"""Other cells within this distance are not negatives, unless their IoU is below IOU_THRESHOLD."""
IOU_THRESHOLD = 0.65


class DetectorObjective(Objective):
    def __init__(self, detector: Detector, context: TrainingContext) -> None:
        training_data = context.training_data
        default_steps = (
            STEPS_PER_OBJECT * training_data.max_objects if training_data.max_objects else MAX_STEPS
        )
        steps = min(default_steps, MAX_STEPS, 2 * context.steps)
        super().__init__(detector, build_optimizers(COMPACT_OPTIMIZATION, detector), steps)
        self.detector = detector
        self.predictor = context.predictor
        self.images = training_data.split.images
        self.get_scene: Callable[[int], Scene | None] = training_data.split.scene
        self.rows = _get_rows_with_objects(training_data)
        if not has_boxes(training_data):
            logger.info(
                f"{training_data.split} has no boxes, so the detector learns from rendered scenes."
            )
            count = min(MAX_RENDERED_IMAGES, steps * IMAGES_PER_STEP)
            self.images, scenes = _render_scenes(count, context)
            self.rows = np.arange(count)
            self.get_scene = scenes.__getitem__
        evaluation_count = min(MAX_EVALUATION_IMAGES, len(self.rows) // 10 + 1)
        self.evaluation_rows = self.rows[:evaluation_count]
        self.rows = self.rows[evaluation_count:]

    def generate_updates(self, step: int, rng: np.random.Generator) -> Iterator[Update]:
        images, boxes = self._load_batch(rng.choice(self.rows, IMAGES_PER_STEP))
        if rng.random() < 0.5:
            images = images.flip(3)
            boxes[..., [0, 2]] = 1 - boxes[..., [2, 0]]
        # Recoloring half of the batch makes detection invariant to color.
        images[: IMAGES_PER_STEP // 2] = RECOLOR.apply(images[: IMAGES_PER_STEP // 2], rng)
        with autocast_context(images.device):
            logits, predicted_boxes, cells = self.detector(images)
        loss = compute_detection_loss(logits, predicted_boxes, cells, boxes)
        yield Update(
            loss, self.optimizers, COMPACT_OPTIMIZATION.get_learning_rate(step, self.steps)
        )

    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        images, boxes = self._load_batch(self.evaluation_rows)
        with autocast_context(images.device):
            detections = self.detector.eval().detect(images)
        is_real = boxes[..., 3] > 0
        is_detected = detections.present > 0.5
        is_match = (compute_iou(boxes[:, :, None], detections.boxes[:, None]) > 0.5) & is_detected[
            :, None
        ]
        match_count = is_match.any(dim=2).sum()
        return {
            "recall": (match_count / is_real.sum().clamp(min=1)).item(),
            "precision": (match_count / is_detected.sum().clamp(min=1)).item(),
        }

    def _load_batch(self, rows: Sequence[int] | np.ndarray) -> tuple[Tensor, Tensor]:
        boxes = pad_sequence([_get_boxes(self.get_scene(row)) for row in rows], batch_first=True)
        return self.predictor.preprocess_images(self.images[rows]), boxes.to(self.predictor.device)


def has_boxes(training_data: TrainingData) -> bool:
    """Whether at least 2 training images have objects, and the first has bounding boxes."""
    rows = _get_rows_with_objects(training_data)
    return len(rows) > 1 and len(_get_boxes(training_data.split.scene(rows[0]))) > 0


def _get_rows_with_objects(training_data: TrainingData) -> np.ndarray:
    return training_data.train.rows[training_data.split.object_counts[training_data.train.rows] > 0]


def compute_detection_loss(
    logits: Tensor, predicted_boxes: Tensor, cells: Tensor, boxes: Tensor
) -> Tensor:
    """Return the objectness and box loss. Each cell is assigned to the box with the nearest center.

    Args:
        logits: The objectness logits: [images, cells].
        predicted_boxes: The box that each cell predicts: [images, cells, 4].
        cells: The cell centers: [cells, 2].
        boxes: The true boxes, padded with zeros: [images, objects, 4].
    """
    top_left, bottom_right = boxes[:, :, None].chunk(2, dim=3)
    distance = ((2 * cells - top_left - bottom_right) / (bottom_right - top_left + 1e-6)).norm(
        dim=3
    )
    # Subtract most of the nearest cell's distance, so that even a thin box has a positive cell.
    distance = distance - 0.8 * distance.amin(dim=2, keepdim=True)
    distance, box_index = distance.masked_fill(boxes[..., 3:] == 0, torch.inf).min(dim=1)
    is_positive = distance < POSITIVE_RADIUS
    is_near = distance < IGNORE_RADIUS
    # Normalize by the positive cell count, so that small and large objects have equal weight.
    positive_counts = torch.zeros_like(boxes[..., 0]).scatter_add(1, box_index, is_positive.float())
    cell_weight = 1 / positive_counts.gather(1, box_index).clamp(min=1)
    target_boxes = boxes.take_along_dim(box_index[..., None], dim=1)
    # A cell between two objects predicts a box that matches neither, so low IoU lowers its target.
    iou = compute_iou(predicted_boxes.detach(), target_boxes)
    weight = torch.where(is_positive, 3 * cell_weight, 0.5 * (~is_near | (iou < IOU_THRESHOLD)))
    target = is_positive * (iou / IOU_THRESHOLD).clamp(max=1) ** 2
    objectness_loss = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    target_boxes = target_boxes[is_near]
    extent = (target_boxes[:, 2:] - target_boxes[:, :2]).repeat(1, 2).clamp(min=0.04)
    box_errors = ((predicted_boxes[is_near] - target_boxes).abs() / extent).sum(dim=1)
    box_loss = (box_errors * (cell_weight * torch.where(is_positive, 1, 0.3))[is_near]).sum()
    return (objectness_loss / 3 + box_loss) / positive_counts.count_nonzero().clamp(min=1)


def _get_boxes(scene: Scene | None) -> Tensor:
    boxes = (
        [scene_object.box for scene_object in scene.objects if scene_object.box] if scene else []
    )
    return torch.tensor(boxes, dtype=torch.float32).view(-1, 4)


def _render_scenes(count: int, context: TrainingContext) -> tuple[Pixels, list[Scene | None]]:
    # Condition A only, so that the detector never trains on CoGenT's held-out combinations.
    generator = generate.ExampleGenerator(TASKS["clevr-cogent"], (144, 96), 0.0, context.seed)
    examples = [generator.generate_example("train", index) for index in range(count)]
    images = np.array([example.image for example in examples])
    return images, [example.scene for example in examples]
