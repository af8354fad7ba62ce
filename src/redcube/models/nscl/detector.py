"""A small class-agnostic, anchor-free object detector.

Each grid cell predicts an objectness logit (whether it is near an object's center) and that
object's box. Overlapping boxes are merged by non-maximum suppression (NMS) with box voting.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.models.layers.common import ConvSpec, FreezableModule, build_stem
from redcube.models.stored_names import register_stored_names

INPUT_HEIGHT = 96  # every image is resized to this height
STRIDE = 4
PRE_NMS_TOP_K = 128
MAX_OBJECTS = 20
NMS_IOU_THRESHOLD = 0.45
MIN_OBJECTNESS_LOGIT = -0.5


class Detections(NamedTuple):
    boxes: Tensor
    """[images, slots, 4]: left, top, right and bottom, as fractions of the image size."""
    present: Tensor
    """[images, slots]: the probability that the slot holds an object. It is 0 for padding."""


class Detector(FreezableModule):
    def __init__(self) -> None:
        super().__init__()
        self.fine_stem = build_stem(
            (ConvSpec(16, stride=2), ConvSpec(32, stride=2), ConvSpec(32)), edge_channel=True
        )
        self.coarse_stem = nn.Sequential(
            build_stem((ConvSpec(64, stride=2), ConvSpec(64)), in_channels=32), nn.Conv2d(64, 32, 1)
        )
        self.fusion = build_stem((ConvSpec(32),), in_channels=32)
        self.head = nn.Linear(32, 5)
        with torch.no_grad():
            self.head.weight /= 10
            self.head.bias.copy_(torch.tensor([-3.0, 0, 0, 1.2, 1.2]))
        self.requires_grad_(False)
        register_stored_names(self, fine_stem="fine", coarse_stem="coarse", fusion="merge")

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the dense predictions for `images` [images, 3, height, width].

        Returns:
            Objectness logits [images, cells], boxes [images, cells, 4] and cell centers
            [cells, 2]. Coordinates are fractions of the image size.
        """
        width = max(1, round(images.shape[3] * INPUT_HEIGHT / images.shape[2] / STRIDE)) * STRIDE
        if images.shape[2:] != (INPUT_HEIGHT, width):
            images = F.interpolate(images, (INPUT_HEIGHT, width), mode="bilinear", antialias=True)
        fine_features = self.fine_stem(images)
        features = self.fusion(
            fine_features + F.interpolate(self.coarse_stem(fine_features), fine_features.shape[2:])
        )
        with torch.autocast(images.device.type, enabled=False):
            predictions = self.head(features.flatten(2).mT.float())
        logits, offsets, log_sizes = predictions.split((1, 2, 2), dim=2)
        rows, columns = (torch.arange(n, device=images.device) + 0.5 for n in features.shape[2:])
        cell_centers = torch.cartesian_prod(rows, columns).flip(1)
        grid_size = cell_centers.new_tensor([len(columns), len(rows)])
        centers = (cell_centers + offsets) / grid_size
        half_sizes = log_sizes.clamp(max=5).exp() / grid_size / 2
        return (
            logits[..., 0],
            torch.cat([centers - half_sizes, centers + half_sizes], dim=2),
            cell_centers / grid_size,
        )

    @torch.no_grad()
    def detect(self, images: Tensor) -> Detections:
        """Return the objects in `images` from left to right, padded to the largest count."""
        logits, boxes, _ = self(images)
        logits, top_indices = logits.topk(min(PRE_NMS_TOP_K, logits.shape[1]))
        boxes = boxes.take_along_dim(top_indices[..., None], dim=1)
        overlaps = compute_iou(boxes[:, :, None], boxes[:, None]) > NMS_IOU_THRESHOLD
        keep = (logits > MIN_OBJECTNESS_LOGIT) & ~overlaps.tril(-1).any(dim=2)
        keep &= keep.cumsum(dim=1) <= MAX_OBJECTS
        vote_weights = overlaps * logits.sigmoid()[:, None] ** 2 + 1e-12
        with torch.autocast(images.device.type, enabled=False):
            boxes = vote_weights @ boxes / vote_weights.sum(dim=2, keepdim=True)
        slot_count = max(1, int(keep.sum(dim=1).max()))
        sort_keys = torch.where(keep, boxes[..., 0] + boxes[..., 2], torch.inf)
        order = sort_keys.argsort()[:, :slot_count]
        present = (4 * logits).sigmoid() * keep
        return Detections(boxes.take_along_dim(order[..., None], dim=1), present.gather(1, order))


def compute_iou(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the intersection over union (IoU) of two broadcastable box tensors [..., 4]."""
    a = boxes_a.unbind(dim=-1)
    b = boxes_b.unbind(dim=-1)
    width, height = (
        (a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).clamp(min=0) for i in range(2)
    )
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height + 1e-9)
