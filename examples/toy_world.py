"""A world of one colored symbol per image, with the task `symbols`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

import redcube

RGB_BY_COLOR = {"red": (220, 40, 40), "blue": (40, 80, 230)}
SPLITS = ("train", "val", "test", "unseen")


@dataclass(frozen=True, kw_only=True)
class SymbolTask(redcube.Task):
    WORLD = "symbols"
    SCHEMA = redcube.Schema({"color": tuple(RGB_BY_COLOR), "shape": ("square", "ring")})

    images: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 400))


def sample_example(
    task: SymbolTask, seed: int, split: str, index: int, bias: float
) -> tuple[redcube.Scene, list[tuple[str, str, redcube.Program]]]:
    rng = np.random.default_rng([seed, SPLITS.index(split), index])
    is_held_out = rng.random() < {"train": bias, "val": 0}.get(split, 1)
    combinations = redcube.combinations(**task.allowed)
    choices = [item for item in combinations if task.is_held_out(item) == is_held_out]
    attributes = choices[rng.integers(len(choices))]
    symbol = redcube.SceneObject(attributes, {"center": rng.uniform(0.3, 0.7, 2).tolist()})
    color, shape = attributes["color"], attributes["shape"]
    questions = [
        ("What color is the symbol?", color, "scene unique query_color"),
        ("What shape is the symbol?", shape, "scene unique query_shape"),
        (
            f"What shape is the {color} one?",
            shape,
            f"scene filter_color[{color}] unique query_shape",
        ),
    ]
    parsed = [(text, answer, redcube.Program.parse(program)) for text, answer, program in questions]
    return redcube.Scene((symbol,)), parsed


def render_scene(scene: redcube.Scene, size: tuple[int, int]) -> redcube.RenderOutput:
    (symbol,) = scene.objects
    x, y = symbol.geometry["center"]
    columns, rows = np.meshgrid(*(np.linspace(0, 1, side) for side in size))
    distance = np.maximum(abs(columns - x), abs(rows - y))
    mask = distance < 0.25
    if symbol.attributes["shape"] == "ring":
        mask &= distance > 0.12
    image = mask[..., None] * np.array(RGB_BY_COLOR[symbol.attributes["color"]], np.uint8)
    box = (x - 0.25, y - 0.25, x + 0.25, y + 0.25)
    return redcube.RenderOutput(image, mask.astype(np.uint8), (box,))


HELD_OUT = [{"color": "red", "shape": "ring"}, {"color": "blue", "shape": "square"}]
SPEC = redcube.register_world(
    redcube.WorldSpec(
        name="symbols",
        source=redcube.ExampleSource(
            tasks=[SymbolTask(name="symbols", questions=3, held_out=HELD_OUT)],
            sample_example=sample_example,
            render_scene=render_scene,
            image_size=(16, 16),
        ),
    )
)
