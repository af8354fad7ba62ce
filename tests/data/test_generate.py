"""Dataset generation: task constraints, determinism, resuming, shards and task files."""

import math
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import redcube
from redcube import Dataset, RedcubeError
from redcube.data import generate as generation
from redcube.worlds.clevr.scenes import sample_scene
from redcube.worlds.clevr.schema import DIRECTIONS
from redcube.worlds.clevr.task import COGENT, REF, TASKS
from redcube.worlds.task import SPLITS


def read_examples(*directories):
    return {
        name: [
            (
                example.id,
                example.image.tobytes(),
                example.mask.tobytes(),
                example.scene,
                example.questions,
            )
            for directory in directories
            for example in Dataset(directory)[name]
        ]
        for name in SPLITS
    }


def generate_data(output_directory, task="clevr-onehop", images=24, **options):
    return redcube.generate(task, out=output_directory, images=images, size="24x16", **options).data


def list_objects(split):
    return [item for example in split for item in example.scene.objects]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_answered_by_its_programs(task, tmp_path):
    result = redcube.check(generate_data(tmp_path, task))
    assert result.agree == result.questions > 200


def test_scenes_keep_clevrs_distances():
    rng = np.random.default_rng(0)
    for _ in range(40):
        centers = [
            item.geometry["3d_coords"] for item in sample_scene(TASKS["clevr-full"], rng).objects
        ]
        assert 3 <= len(centers) <= 10
        for first, second in combinations(centers, 2):
            assert math.dist(first[:2], second[:2]) - first[2] - second[2] >= 0.25
            for direction in ("right", "behind"):
                assert abs(np.subtract(first, second) @ DIRECTIONS[direction]) >= 0.4


def test_conditions_swap_the_palettes_except_for_spheres(tiny_ref):
    data = Dataset(tiny_ref)
    for name, is_condition_b in (
        ("train", False),
        ("val", False),
        ("test", True),
        ("unseen", True),
    ):
        non_spheres = [
            item for item in list_objects(data[name]) if item.attributes["shape"] != "sphere"
        ]
        assert {any(map(item.has_combination, COGENT)) for item in non_spheres} == {is_condition_b}
    for name in ("train", "unseen"):
        spheres = [
            item.attributes
            for item in list_objects(data[name])
            if item.has_combination({"shape": "sphere"})
        ]
        assert len({sphere["color"] for sphere in spheres}) == 8


def test_bias_is_the_fraction_of_objects_from_condition_b():
    rng = np.random.default_rng(0)
    objects = [item for _ in range(1500) for item in sample_scene(REF, rng, 0.2).objects]
    shapes = Counter(item.attributes["shape"] for item in objects)
    held_out = sum(any(map(item.has_combination, COGENT)) for item in objects)
    assert held_out / (len(objects) - shapes["sphere"]) == pytest.approx(0.2, abs=0.03)
    assert min(shapes.values()) > 0.3 * len(objects)


def test_an_example_depends_on_neither_count_nor_workers_nor_shard(tmp_path):
    reference = read_examples(generate_data(tmp_path / "reference"))
    assert (
        read_examples(
            *(
                generate_data(tmp_path / f"{shard_number}", shard=f"{shard_number}/3")
                for shard_number in (1, 2, 3)
            )
        )
        == reference
    )
    assert read_examples(generate_data(tmp_path / "parallel", workers=2)) == reference
    assert (
        read_examples(generate_data(tmp_path / "fewer", images=5))["train"]
        == reference["train"][:5]
    )
    assert (
        read_examples(generate_data(tmp_path / "other", seed=1))["train"][0]
        != reference["train"][0]
    )


def test_an_interrupted_generation_resumes_without_regenerating_parts(tmp_path, monkeypatch):
    reference = read_examples(generate_data(tmp_path / "reference"))
    generate_part = generation._generate_part
    generated_splits = []

    def interrupt_second_part(generator, ids, part):
        generated_splits.append(part[0])
        if len(generated_splits) == 2:
            raise KeyboardInterrupt
        return generate_part(generator, ids, part)

    monkeypatch.setattr(generation, "_generate_part", interrupt_second_part)
    with pytest.raises(KeyboardInterrupt):
        generate_data(tmp_path / "stopped")
    with pytest.raises(RedcubeError, match="unfinished"):
        Dataset(tmp_path / "stopped")
    assert read_examples(generate_data(tmp_path / "stopped")) == reference
    assert generated_splits.count("train") == 1


def test_other_splits_have_2000_questions_from_1000_images_on():
    for task in TASKS.values():
        generator = generation.ExampleGenerator.from_options(task, None, 0, 0)
        sizes = generation._compute_split_sizes(generator, 1_000)
        assert min(sizes.values()) * task.questions >= 2_200


def test_a_task_file_holds_out_any_pair_and_adds_colors(tmp_path):
    (tmp_path / "custom.toml").write_text(
        'base = "clevr-ref"\nobjects = [4, 4]\nfamilies = [84]\n'
        "colors = {orange = [255, 110, 0]}\n"
        'held_out = [{color = ["orange", "red"], material = "metal"}]',
        encoding="utf-8-sig",
    )
    data = Dataset(generate_data(tmp_path / "data", tmp_path / "custom.toml", images=60))

    def get_color_material_pairs(split):
        return {
            (item.attributes["color"], item.attributes["material"])
            for item in list_objects(data[split])
        }

    assert ("orange", "rubber") in get_color_material_pairs("train")
    assert get_color_material_pairs("unseen") - get_color_material_pairs("train") == {
        ("orange", "metal"),
        ("red", "metal"),
    }
    assert {len(example.scene.objects) for example in data["train"]} == {4}
    assert set(data["train"].question_table["family"].to_pylist()) == {84}


ALL_COLORS = '["gray", "blue", "brown", "yellow", "red", "green", "purple", "cyan"]'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('objects = [50, 50]\nonly = {size = ["large"]}', "fit on the floor"),
        ('objects = [18, 18]\nonly = {size = ["large"]}', "do not fit"),
        (f'held_out = [{{shape = "cube", color = {ALL_COLORS}}}]', "shape cube is held out"),
        ('held_out = [{shape = "cone", color = "red"}]', "Unknown shape 'cone'"),
        ("objects = [1, 1]\nfamilies = [27]", "No question"),
        ("colors = {shiny = [1, 2, 3]}", "already has a meaning"),
        ("objekts = [2, 3]", "Choose from"),
        ("objects = 3", "should look like"),
        ("objects = [", "Cannot read"),
    ],
)
def test_an_infeasible_task_reports_the_cause_and_writes_nothing(text, cause, tmp_path):
    (tmp_path / "task.toml").write_text(text)
    with pytest.raises(RedcubeError, match=cause):
        generate_data(tmp_path / "data", tmp_path / "task.toml")
    assert not (tmp_path / "data").exists()


def test_a_directory_with_other_contents_is_not_modified(tmp_path):
    (tmp_path / "notes.txt").write_text("existing")
    with pytest.raises(RedcubeError, match="something else"):
        generate_data(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    generate_data(tmp_path / "data", REF)
    with pytest.raises(RedcubeError, match="other settings"):
        generate_data(tmp_path / "data", replace(REF, questions=3))


def test_importing_a_directory_of_shards_merges_them(tmp_path):
    for shard_number in (1, 3):
        generate_data(tmp_path / "shards" / f"{shard_number}", shard=f"{shard_number}/3")
    with pytest.raises(RedcubeError, match="found 1/3, 3/3"):
        redcube.import_data(tmp_path / "shards", out=tmp_path / "merged")
    generate_data(tmp_path / "shards" / "2", shard="2/3")
    merged = redcube.import_data(tmp_path / "shards", out=tmp_path / "merged").data
    reference = generate_data(tmp_path / "reference")
    assert read_examples(merged) == read_examples(reference)
    assert Dataset(merged).manifest["config"] == Dataset(reference).manifest["config"]


def test_limiting_values_drops_the_hold_outs_that_no_longer_apply(tmp_path):
    (tmp_path / "task.toml").write_text('base = "clevr-ref"\nonly = {shape = ["cube", "sphere"]}')
    assert Dataset(generate_data(tmp_path / "data", tmp_path / "task.toml")).held_out == COGENT[:4]
