"""Views: image augmentations, declared with the concepts that they remove or swap."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from redcube.data.store import Question
from redcube.logic import Program, Schema
from redcube.logic.captions import SCALES
from redcube.runtime.device import copy_to_device
from redcube.utils.errors import RedcubeError, get_registered, make_unknown_name_error

Swaps = tuple[tuple[str, str], ...]

# An orthonormal basis [2, RGB] of the plane that is orthogonal to gray.
_HUE_PLANE = np.array([[1, -1, 0], [1, 1, -2]]) / np.sqrt([[2], [6]])
# A pixel with less chroma is unchanged, and one with twice as much is fully transformed.
_MIN_CHROMA = 0.03


@dataclass(frozen=True)
class View:
    name: str
    change: Callable[[Tensor, np.random.Generator], Tensor]
    """Maps images [n, RGB, height, width], with values in [0, 1], to images of that shape."""
    destroys: Sequence[str] = ()
    """The attributes and relations that cannot be determined from a transformed image."""
    swaps: Sequence[tuple[str, str]] = ()
    """Pairs of relations or attribute values that the transform exchanges."""
    chance: float = 0.5
    """The probability that the view is applied to a training image."""

    @property
    def declaration(self) -> dict[str, object]:
        """The entries that a run's config stores for this view."""
        return {
            "name": self.name,
            "destroys": self.destroys,
            "swaps": self.swaps,
            "chance": self.chance,
        }

    def apply(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Transform `images` [n, RGB, height, width] with random parameters from `rng`."""
        transformed = self.change(images, rng)
        if transformed.shape != images.shape:
            raise RedcubeError(
                f"The view {self.name} must keep the shape {list(images.shape)}, "
                f"but returned {list(transformed.shape)}."
            )
        # This copies an expanded tensor, which the next view could not write to.
        return transformed.contiguous(memory_format=torch.channels_last)

    def transform_question(self, question: Question) -> Question | None:
        """Return `question` for the transformed image, or None if its answer is undetermined."""
        if not self.destroys and not self.swaps:
            return question
        if question.program is None or not get_concepts(question.program).isdisjoint(self.destroys):
            return None
        return swap_concepts(question, tuple(self.swaps)) if self.swaps else question

    def check(self, schema: Schema | None) -> None:
        """Raise RedcubeError unless `schema` has every concept in `destroys` and `swaps`."""
        if not (self.destroys or self.swaps):
            return
        if schema is None:
            raise RedcubeError(f"The view {self.name} needs data with programs, and this has none.")
        if self is MIRROR and not schema.relations:
            raise RedcubeError("The view mirror needs data with CLEVR's relations left and right.")
        for names, valid_names in (
            (self.destroys, [*schema.attributes, *schema.relations]),
            ([name for pair in self.swaps for name in pair], [*schema.values, *schema.relations]),
        ):
            for name in [names] if isinstance(names, str) else names:
                if name not in valid_names:
                    raise make_unknown_name_error(
                        f"concept in the view {self.name}", name, valid_names
                    )
        if isinstance(self.destroys, str):
            raise RedcubeError(f"`destroys` is a list: write destroys=[{self.destroys!r}].")


@lru_cache(maxsize=1 << 17)
def get_concepts(program: Program) -> frozenset[str]:
    """Return the attributes and relations that the answer of `program` depends on."""
    named = {node.attribute or node.value for node in program.iterate_nodes()}
    implied = {SCALES[name].shared_attribute for name in named & SCALES.keys()}
    return frozenset(named | implied) - {""}


@lru_cache(maxsize=1 << 17)
def swap_concepts(question: Question, swaps: Swaps) -> Question | None:
    """Exchange every pair in `swaps` in the text, program and answer of `question`.

    Return None if the text and the program do not name the same swapped concepts.
    """
    assert question.program
    replacements = dict(swaps) | {second: first for first, second in swaps}
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, replacements))})\b", re.IGNORECASE)
    in_text = sorted(word.lower() for word in pattern.findall(question.text))
    in_program = sorted(
        node.value for node in question.program.iterate_nodes() if node.value in replacements
    )
    if in_text != in_program:  # A synonym or a plural would not be replaced.
        return None

    def swap_node(node: Program) -> Program:
        inputs = tuple(map(swap_node, node.inputs))
        return node._replace(inputs=inputs, value=replacements.get(node.value, node.value))

    return question._replace(
        text=pattern.sub(lambda match: replacements[match[0].lower()], question.text),
        answer=question.answer and replacements.get(question.answer, question.answer),
        program=swap_node(question.program),
    )


def _shift_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Translate every image by a few pixels. The uncovered border keeps its original values."""
    max_offset = max(1, min(images.shape[2:]) // 24)
    shifted = images.clone()
    for index, (y, x) in enumerate(
        rng.integers(-max_offset, max_offset + 1, (len(images), 2)).tolist()
    ):
        shifted[index, :, _get_shifted_slice(y), _get_shifted_slice(x)] = images[
            index, :, _get_shifted_slice(-y), _get_shifted_slice(-x)
        ]
    return shifted


def _get_shifted_slice(offset: int) -> slice:
    return slice(offset, None) if offset >= 0 else slice(offset)


def _recolor_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomize the hue, saturation and brightness of every image, or convert it to gray.

    Low-chroma pixels are unchanged. The tint of the floor would otherwise reveal the hue rotation,
    and a model would learn to invert it.
    """
    count = len(images)
    angle = rng.uniform(0, 2 * math.pi, (count, 1, 1))
    reflection = rng.choice([-1, 1], (count, 1, 1))
    saturation = rng.uniform(-0.5, 1.4, (count, 1, 1)).clip(min=0)
    first_axis, second_axis = _HUE_PLANE[:, None]
    rotated_axes = np.concatenate(
        [
            np.cos(angle) * first_axis + np.sin(angle) * second_axis,
            reflection * (np.cos(angle) * second_axis - np.sin(angle) * first_axis),
        ],
        axis=1,
    )
    brightness = rng.normal(0, 0.25, (count, 2, 1))
    delta_matrix = saturation * rotated_axes + brightness - _HUE_PLANE

    pixels = images.permute(0, 2, 3, 1)
    hues = copy_to_device(_HUE_PLANE, images.device, images.dtype) @ pixels.reshape(count, -1, 3).mT
    strength = (hues[:, :1].hypot(hues[:, 1:]) / _MIN_CHROMA).sub_(1).clamp_(0, 1)
    delta = (hues * strength).mT @ copy_to_device(delta_matrix, images.device, images.dtype)
    return delta.view(pixels.shape).add_(pixels).clamp_(0, 1).permute(0, 3, 1, 2)


def _flatten_shading(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Replace every colored region with its local mean color, at a random brightness."""

    def blur(maps: Tensor) -> Tensor:
        coarse = F.avg_pool2d(F.avg_pool2d(maps, 3, ceil_mode=True), 3, 1, 1)
        return F.interpolate(coarse, images.shape[2:], mode="bilinear")

    red, green, blue = images.split(1, dim=1)
    chroma = red.maximum(green).maximum(blue) - red.minimum(green).minimum(blue)
    colored = (chroma / (2 * _MIN_CHROMA)).sub_(1).clamp_(0, 1)
    colored_fraction = blur(colored)
    gain = copy_to_device(
        rng.uniform(0.7, 1.4, (len(images), 1, 1, 1)), images.device, images.dtype
    )
    mean_color = (blur(images * colored) * (gain / (colored_fraction + 1e-4))).clamp_(0, 1)
    # Highlights and dark reflections have low chroma, but are surrounded by colored pixels.
    return images.lerp(mean_color, colored.maximum((colored_fraction * 10 - 3.5).clamp_(0, 1)))


SHIFT = View("shift", _shift_images, chance=1.0)
MIRROR = View("mirror", lambda images, rng: images.flip(3), swaps=(("left", "right"),))
RECOLOR = View("recolor", _recolor_images, destroys=("color",), chance=0.6)
FLATTEN = View("flatten", _flatten_shading, destroys=("material",))
VIEWS = {view.name: view for view in (SHIFT, MIRROR, RECOLOR, FLATTEN)}


def apply_views(views: Sequence[View], rng: np.random.Generator, images: Tensor) -> Tensor:
    """Apply all `views` in order to `images` [n, RGB, height, width], ignoring `chance`."""
    for view in views:
        images = view.apply(images, rng)
    return images


def resolve_views(views: Sequence[str | View], schema: Schema | None) -> tuple[View, ...]:
    """Look up the names among `views`, and validate every view against `schema`."""
    resolved = tuple(
        get_registered("view", view, VIEWS) if isinstance(view, str) else view for view in views
    )
    for view in resolved:
        view.check(schema)
    return resolved
