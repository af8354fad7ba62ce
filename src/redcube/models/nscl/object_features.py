"""Feature vectors for each detected object, and for each ordered pair of objects."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.models.layers.common import ConvSpec, build_stem
from redcube.models.nscl.detector import Detections
from redcube.models.stored_names import register_stored_names


class CropFeatures(nn.Module):
    """Object features from a fixed-size image crop around each box. Designed for a CPU."""

    feature_dim = 128
    CROP_SIZE = 24
    CONTEXT_SCALE = 1.4  # the ratio of a crop's side to its box's side
    PAIR_DIM = 32

    def __init__(self) -> None:
        super().__init__()
        self.stem = build_stem(
            (ConvSpec(24, pool_size=2), ConvSpec(48, pool_size=2), ConvSpec(64, pool_size=2)),
            edge_channel=True,
        )
        self.appearance_projection = nn.Linear(64 * 9, self.feature_dim, bias=False)
        self.box_encoder = nn.Sequential(
            nn.Linear(6, 64), nn.SiLU(), nn.Linear(64, self.feature_dim)
        )
        self.fusion = nn.Sequential(nn.SiLU(), nn.Linear(self.feature_dim, self.feature_dim))
        self.pair_projection = nn.Linear(self.feature_dim + 6, self.PAIR_DIM)
        self.pair_encoder = nn.Sequential(nn.Tanh(), nn.Linear(self.PAIR_DIM, self.feature_dim))
        register_stored_names(
            self,
            appearance_projection="look",
            box_encoder="place",
            fusion="join",
            pair_projection="stand",
            pair_encoder="pair",
        )

    def forward(self, images: Tensor, detections: Detections) -> tuple[Tensor, Tensor]:
        """Return the features [images, objects, dim] and [images, objects, objects, dim]."""
        is_valid = detections.present > 0
        is_valid[:, 0] = True  # batch norm requires a non-empty batch
        top_left, bottom_right = detections.boxes.chunk(2, dim=2)
        centers = (top_left + bottom_right) / 2
        half_sizes = (bottom_right - top_left) / 2 * self.CONTEXT_SCALE
        crop_boxes = torch.cat([centers - half_sizes, centers + half_sizes], dim=2)
        crops = crop_and_resize(images, crop_boxes, self.CROP_SIZE)[is_valid]
        features = self.stem(crops.contiguous(memory_format=torch.channels_last))
        appearance = images.new_zeros(*is_valid.shape, self.feature_dim)
        appearance[is_valid] = self.appearance_projection(features.flatten(1)).float()
        with torch.autocast(images.device.type, enabled=False):  # coordinates need float32
            geometry = torch.cat(
                [6 * detections.boxes - 3, 2 * (half_sizes + 1e-3).log() + 4.5], dim=2
            )
            objects = self.fusion(appearance + self.box_encoder(geometry))
            pair_embeddings = self.pair_projection(
                torch.cat([F.normalize(objects, dim=2), geometry], dim=2)
            )
            return objects, self.pair_encoder(
                pair_embeddings[:, None] - pair_embeddings[:, :, None]
            )


class PooledFeatures(nn.Module):
    """The published object features: RoI pooling of the image's feature map, with context."""

    ROI_SIZE = 7

    def __init__(self, image_stem: nn.Module, feature_dim: int) -> None:
        super().__init__()
        self.stem = image_stem
        self.feature_dim = feature_dim
        self.context = nn.Conv2d(feature_dim, feature_dim, 1)
        self.pair_context = nn.Conv2d(feature_dim, feature_dim // 2 * 3, 1)
        self.object_fusion = nn.Linear(2 * feature_dim, feature_dim)
        self.pair_fusion = nn.Linear(2 * feature_dim + feature_dim // 2 * 3, feature_dim)
        self.object_head, self.pair_head = (
            nn.Sequential(
                nn.ReLU(), nn.Flatten(-2), nn.Linear(feature_dim * self.ROI_SIZE**2, feature_dim)
            )
            for _ in range(2)
        )
        register_stored_names(
            self,
            object_fusion="object_map",
            pair_fusion="pair_map",
            object_head="object_vector",
            pair_head="pair_vector",
        )

    def forward(self, images: Tensor, detections: Detections) -> tuple[Tensor, Tensor]:
        """Return the features [images, objects, dim] and [images, objects, objects, dim]."""
        features = self.stem(images)
        boxes = detections.boxes
        image_boxes = boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes)
        context, box_context = self._pool_rois(self.context(features), image_boxes).chunk(2, dim=-1)
        object_inputs = [
            self._pool_rois(features, boxes),
            context,
            box_context * self._compute_box_masks(boxes, image_boxes),
        ]
        objects = self.object_fusion(torch.cat(object_inputs, dim=-1))

        first, second = torch.broadcast_tensors(boxes[:, :, None], boxes[:, None])
        union_boxes = torch.cat(
            [first.minimum(second)[..., :2], first.maximum(second)[..., 2:]], dim=-1
        )
        union_features = self._pool_rois(self.pair_context(features), union_boxes)
        context, first_context, second_context = union_features.chunk(3, dim=-1)
        pair_inputs = [
            *torch.broadcast_tensors(objects[:, :, None], objects[:, None]),
            context,
            first_context * self._compute_box_masks(first, union_boxes),
            second_context * self._compute_box_masks(second, union_boxes),
        ]
        pairs = self.pair_fusion(torch.cat(pair_inputs, dim=-1))
        return self.object_head(objects).float(), self.pair_head(pairs).float()

    def _pool_rois(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Pool `features` in `boxes` [images, ..., 4]: [images, ..., cells, channels]."""
        pooled = crop_and_resize(features, boxes.flatten(1, -2), self.ROI_SIZE).flatten(3).mT
        return pooled.unflatten(1, boxes.shape[1:-1])

    def _compute_box_masks(self, boxes: Tensor, rois: Tensor) -> Tensor:
        """Return the fraction of each grid cell of `rois` inside `boxes`: [..., cells, 1]."""
        origin = rois[..., :2]
        extent = rois[..., 2:] - rois[..., :2] + 1e-6
        low, high = (
            (corner - origin)[..., None] / extent[..., None] for corner in boxes.chunk(2, -1)
        )
        starts = torch.arange(self.ROI_SIZE, device=boxes.device)
        inside = (high * self.ROI_SIZE - starts).clamp(0, 1) - (low * self.ROI_SIZE - starts).clamp(
            0, 1
        )
        return (inside[..., 1, :, None] * inside[..., 0, None, :]).flatten(-2)[..., None]


def crop_and_resize(features: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Resample `features` bilinearly inside each box.

    Args:
        features: [images, channels, height, width].
        boxes: [images, boxes, 4]: left, top, right and bottom, as fractions of the image size.
        output_size: The height and width of each crop.

    Returns:
        [images, boxes, channels, output_size, output_size].
    """
    sample_fractions = (torch.arange(output_size, device=features.device) + 0.5) / output_size
    top_left, bottom_right = (2 * boxes[..., None] - 1).chunk(2, dim=2)
    x, y = top_left.lerp(bottom_right, sample_fractions).unbind(dim=2)
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), dim=-1)
    crops = F.grid_sample(features.float(), grid.flatten(1, 2), "bilinear", "border", False)
    return crops.unflatten(2, (-1, output_size)).transpose(1, 2)
