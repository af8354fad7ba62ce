import math

import numpy as np
import pytest
from matplotlib.path import Path

from redcube.data.generate import ExampleGenerator
from redcube.worlds.shapeworld.outlines import compute_distance, encode_outline
from redcube.worlds.shapeworld.renderer import render_scene
from redcube.worlds.shapeworld.schema import SHAPES, make_object
from redcube.worlds.shapeworld.task import ShapeWorldTask


def compute_boundary_vertices(shape, a, b):
    """Return polygon vertices (N, 2) for half-width `a` and half-height `b`, sampling curves."""
    inverse_golden_ratio = 0.618034
    angles = np.linspace(0, math.pi, 60)
    if shape == "semicircle":
        return np.c_[a * np.cos(angles), a * np.sin(angles) - b]
    if shape in ("circle", "ellipse"):
        return np.c_[a * np.cos(2 * angles), b * np.sin(2 * angles)]
    right_vertices = {
        "triangle": [(a, -b), (0, b)],
        "pentagon": [
            (inverse_golden_ratio * a, -b),
            (a, (2 * inverse_golden_ratio - 1) * b),
            (0, b),
        ],
        "cross": [
            (a / 3, -b),
            (a / 3, -b / 3),
            (a, -b / 3),
            (a, b / 3),
            (a / 3, b / 3),
            (a / 3, b),
        ],
    }.get(shape, [(a, -b), (a, b)])
    return np.array([*right_vertices, *((-u, v) for u, v in reversed(right_vertices))])


@pytest.mark.parametrize("shape", SHAPES)
def test_distances_near_a_shape_match_polygon_reference(shape):
    height = 0.2 * SHAPES[shape].height_ratio / (3 if SHAPES[shape].is_stretched else 1)
    item = make_object("red", shape, x=0.4, y=0.6, width=0.2, height=height, rotation=0.1, shade=0)
    cos = math.cos(math.tau / 10)
    sin = math.sin(math.tau / 10)
    vertices = compute_boundary_vertices(shape, 0.1, height / 2) @ [[cos, sin], [-sin, cos]] + [
        0.4,
        0.6,
    ]
    boundary_points = np.linspace(vertices, np.roll(vertices, 1, axis=0), 300).reshape(-1, 2)
    points = np.random.default_rng(0).uniform(-0.15, 0.15, (1500, 2)) + np.array([0.4, 0.6])
    is_inside = Path(vertices).contains_points(points)
    expected = np.where(
        is_inside, 0, [np.hypot(*(boundary_points - point).T).min() for point in points]
    )
    actual = np.array(
        [compute_distance(np.array(encode_outline(item)), *point) for point in points]
    )
    np.testing.assert_allclose(np.minimum(actual, 1 / 64), np.minimum(expected, 1 / 64), atol=4e-4)
    assert is_inside.mean() * 0.09 == pytest.approx(item.geometry["area"], rel=0.15)


def test_rendering_matches_original_images_within_tolerance(real_shapeworld):
    for split in real_shapeworld:
        errors = [
            abs(render_scene(example.scene, (100, 100)).image - example.image.astype(int))
            for example in split
        ]
        assert np.mean(errors) < 0.15, split.name


@pytest.mark.parametrize("overlap", [0, 0.25])
def test_occlusion_occurs_only_when_overlap_is_allowed(overlap):
    generator = ExampleGenerator.from_options(
        ShapeWorldTask(counts=[12], overlap=overlap), None, 0, 0
    )
    occluded_fractions = []
    for example in (generator.generate_example("train", index) for index in range(20)):
        for mask_id, item in enumerate(example.scene.objects, 1):
            unoccluded_mask = render_scene(type(example.scene)((item,)), (64, 64)).mask > 0
            occluded_fractions.append((example.mask[unoccluded_mask] != mask_id).mean())
            rows, columns = np.nonzero(example.mask == mask_id)
            expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert item.box == pytest.approx(np.divide(expected_box, 64), abs=1e-4)
    assert (max(occluded_fractions) > 0.1) if overlap else (max(occluded_fractions) == 0)
