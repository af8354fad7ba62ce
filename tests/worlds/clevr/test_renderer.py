from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from redcube.data.clevr_format import read_scenes
from redcube.data.images import read_image, resize
from redcube.logic import Scene, SceneObject
from redcube.worlds.clevr.camera import (
    DEFAULT_CAMERA_POSITION,
    compute_pixel_coords,
    estimate_camera_position,
    sample_setting,
)
from redcube.worlds.clevr.renderer import all_visible, draw
from redcube.worlds.clevr.schema import RADII

FULL_SIZE = (480, 320)
SMALL_SIZE = (144, 96)


def make_object(x, y, shape="sphere", size="large", color="red", material="rubber", rotation=0.0):
    attributes = {"size": size, "color": color, "material": material, "shape": shape}
    return SceneObject(attributes, {"3d_coords": [x, y, RADII[size]], "rotation": rotation})


def sample_random_scene(seed, object_count):
    """Sample a scene whose objects may overlap, so that occlusion is common."""
    rng = np.random.default_rng(seed)
    objects = tuple(
        make_object(
            *rng.uniform(-3, 3, 2),
            shape=rng.choice(["cube", "sphere", "cylinder"]),
            size=rng.choice(list(RADII)),
            material=rng.choice(["rubber", "metal"]),
            rotation=rng.uniform(0, 360),
        )
        for _ in range(object_count)
    )
    return Scene(objects, setting=sample_setting(rng))


def replace_setting_with_pixel_coords(scene):
    camera = scene.setting["camera"]
    objects = []
    for scene_object in scene.objects:
        projection = {
            "pixel_coords": compute_pixel_coords(camera, scene_object.geometry["3d_coords"])
        }
        objects.append(replace(scene_object, geometry=scene_object.geometry | projection))
    return Scene(tuple(objects))


def iterate_real_examples(dataset_directory, split):
    for example in read_scenes(dataset_directory / "scenes" / f"CLEVR_{split}_scenes.json"):
        path = dataset_directory / "images" / split / example.filename
        if path.exists():
            yield example.scene, read_image(path)


def test_estimated_camera_reproduces_real_pixel_coords(real_clevr):
    errors = []
    for example in read_scenes(real_clevr / "scenes" / "CLEVR_val_scenes.json"):
        camera = estimate_camera_position(example.scene)
        for scene_object in example.scene.objects:
            actual = compute_pixel_coords(camera, scene_object.geometry["3d_coords"])
            errors.append(np.subtract(actual, scene_object.geometry["pixel_coords"]))
    errors = np.abs(errors)
    assert (errors.max(0) <= (1, 1, 1e-3)).all()
    assert errors[:, :2].mean() < 0.05


@pytest.mark.parametrize("object_count", [1, 2, 6])
def test_camera_is_estimated_from_few_objects(object_count):
    for seed in range(20):
        scene = sample_random_scene(seed, object_count)
        projected_scene = replace_setting_with_pixel_coords(scene)
        camera = estimate_camera_position(projected_scene)
        assert camera == pytest.approx(scene.setting["camera"], abs=0.02 if object_count > 2 else 1)
        for scene_object in projected_scene.objects:
            actual = compute_pixel_coords(camera, scene_object.geometry["3d_coords"])
            assert actual == pytest.approx(scene_object.geometry["pixel_coords"], abs=1)


def test_missing_or_stale_pixel_coords_give_default_camera():
    scene = sample_random_scene(0, 4)
    first, *rest = replace_setting_with_pixel_coords(scene).objects
    moved = replace(first, geometry=first.geometry | {"3d_coords": [0.0, 0.0, 0.7]})
    for objects in ((), scene.objects, (moved, *rest)):
        assert estimate_camera_position(Scene(objects)) == pytest.approx(DEFAULT_CAMERA_POSITION)


@pytest.mark.parametrize("split", ["train", "val"])
def test_rendered_scenes_look_like_real_images(real_clevr, split):
    image_errors = []
    object_errors = []
    for scene, real_image in iterate_real_examples(real_clevr, split):
        output = draw(scene, FULL_SIZE)
        error = np.abs(output.image.astype(np.int16) - real_image)
        image_errors.append(error.mean())
        object_errors.append(error[output.mask > 0])
    object_error = np.concatenate(object_errors).mean()
    print(
        f"{split}: {np.mean(image_errors):.2f} on {len(image_errors)} images, "
        f"{object_error:.2f} on objects"
    )
    assert np.mean(image_errors) < 4.2
    assert object_error < 6


def test_small_renders_match_downsampled_real_images_in_mean_and_std(real_clevr):
    groups = defaultdict(list)
    for scene, real_image in iterate_real_examples(real_clevr, "train"):
        output = draw(scene, SMALL_SIZE)
        downsampled = resize(real_image, SMALL_SIZE)
        for label, scene_object in enumerate(scene.objects, 1):
            object_mask = output.mask == label
            if object_mask.any():
                pixels = np.stack([output.image[object_mask], downsampled[object_mask]])
                group_key = scene_object.attributes["material"], scene_object.attributes["shape"]
                groups[group_key].append((pixels.mean(1), pixels.std(1)))
    assert len(groups) == 6
    for group_key, statistics in groups.items():
        (actual_mean, expected_mean), (actual_std, expected_std) = np.mean(statistics, 0)
        assert actual_mean == pytest.approx(expected_mean, abs=3), group_key
        assert actual_std == pytest.approx(expected_std, rel=0.2), group_key


def test_sphere_mask_matches_analytic_ray_intersection():
    camera = np.array(DEFAULT_CAMERA_POSITION)
    center = np.array([1.0, 2.0, 0.7])
    forward = -camera / np.linalg.norm(camera)
    right = np.cross(forward, (0, 0, 1))
    right /= np.linalg.norm(right)
    rows, columns = np.mgrid[:320, :480][..., None] + 0.5
    rays = 525 * forward + (columns - 240) * right + (160 - rows) * np.cross(right, forward)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    expected = np.linalg.norm(np.cross(rays, center - camera), axis=-1) < 0.7
    assert np.array_equal(draw(Scene((make_object(1, 2),)), FULL_SIZE).mask, expected)


@pytest.mark.parametrize("size", [SMALL_SIZE, (64, 64), (17, 201), (301, 16)])
def test_boxes_are_tight_bounds_of_mask(size):
    for seed in range(10):
        output = draw(sample_random_scene(seed, 10), size)
        assert output.image.shape == (size[1], size[0], 3)
        for label, box in enumerate(output.boxes, 1):
            rows, columns = np.nonzero(output.mask == label)
            if len(rows):
                corners = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                assert box == pytest.approx(np.divide(corners, size * 2))
            else:
                assert box is None


def test_other_aspect_ratios_extend_field_of_view():
    scene = sample_random_scene(3, 8)
    reference_mask = draw(scene, SMALL_SIZE).mask
    assert np.array_equal(draw(scene, (144, 144)).mask[24:120], reference_mask)
    assert np.array_equal(draw(scene, (200, 96)).mask[:, 28:172], reference_mask)


def test_all_visible_matches_mask_pixel_counts():
    results = []
    for seed in range(40):
        scene = sample_random_scene(seed, 10)
        counts = np.bincount(draw(scene, FULL_SIZE).mask.ravel(), minlength=11)[1:]
        results.append(all_visible(scene))
        assert results[-1] == (counts.min() >= 200)
    assert set(results) == {True, False}


def test_silhouettes_are_antialiased():
    scene = Scene((make_object(0, 0, "cube", color="blue", rotation=0.5),))
    reference = resize(draw(scene, (576, 384)).image, SMALL_SIZE)
    assert np.abs(draw(scene, SMALL_SIZE).image.astype(int) - reference).max() < 20


def test_metal_reflects_neighbor_and_shadows_depend_on_lights():
    def render_pair(color, **setting):
        objects = (
            make_object(0, 0, color="gray", material="metal"),
            make_object(1.8, 0, color=color),
        )
        return draw(Scene(objects, setting=setting), SMALL_SIZE)

    red = render_pair("red")
    green = render_pair("green")
    assert (red.image.astype(int) - green.image)[red.mask == 1, 0].max() > 20
    relit = render_pair("red", lights=sample_setting(np.random.default_rng(0))["lights"])
    assert np.array_equal(relit.mask, red.mask)
    assert np.abs(relit.image.astype(int) - red.image)[red.mask == 0].max() > 10


def test_added_color_renders_like_builtin_color():
    added = Scene((make_object(0, 0, color="ruby"),), setting={"colors": {"ruby": [173, 35, 35]}})
    assert np.array_equal(
        draw(added, SMALL_SIZE).image, draw(Scene((make_object(0, 0),)), SMALL_SIZE).image
    )


def test_public_generator_cubes_are_scaled_down():
    cube = make_object(0, 0, "cube")
    scaled_cube = replace(cube, geometry={"3d_coords": [0, 0, 0.7 / 2**0.5]})
    large, small = (
        draw(Scene((scene_object,)), SMALL_SIZE).mask.sum() for scene_object in (cube, scaled_cube)
    )
    assert small / large == pytest.approx(0.5, abs=0.04)


def test_objects_outside_view_are_not_rendered():
    scene = Scene((make_object(12, -11), make_object(30, 30)))
    assert draw(scene, SMALL_SIZE).boxes == (None, None)
    assert not all_visible(scene)
    assert draw(Scene(()), SMALL_SIZE).image.min() > 80
