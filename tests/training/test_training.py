import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import redcube
from redcube import Dataset, RedcubeError, Run
from redcube.data.store import Question
from redcube.loaders.augmentations import FLATTEN, MIRROR, RECOLOR, SHIFT, resolve_views
from redcube.loaders.labeled import augment_batch
from redcube.logic import Program, compute_answer
from redcube.storage.directories import lock_output_directory
from redcube.training import trainer
from redcube.training.checkpoints import CHECKPOINT_FILENAME
from redcube.training.objectives.curriculum import CurriculumObjective
from redcube.training.optimizers import _orthogonalize
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.clevr.task import REF


def read_weights(run):
    return (run / "model.safetensors").read_bytes()


def test_film_learns_colors_and_the_question_only_model_does_not(tmp_path):
    colors = replace(REF, objects=(1, 1), families=(88,), held_out=(), only={"size": ["large"]})
    data = redcube.generate(colors, out=tmp_path / "data", images=300, size="48x32").data
    assert redcube.train(data, out=tmp_path / "film", steps=120).val > 0.9
    assert redcube.train(data, out=tmp_path / "blind", model="blind", steps=40).val < 0.3


def test_resumed_run_equals_uninterrupted_run(tiny_ref, tiny_run, tmp_path, stop_at):
    with stop_at(17):
        redcube.train(tiny_ref, out=tmp_path, steps=30)
    with pytest.raises(RedcubeError, match="`resume`"):
        redcube.train(tiny_ref, out=tmp_path, steps=30)
    with stop_at(14, expected=False):  # it resumes at step 15, not at step 0
        redcube.train(tiny_ref, out=tmp_path, steps=30, resume=True)
    assert read_weights(tmp_path) == read_weights(tiny_run)
    assert Run(tmp_path).history == Run(tiny_run).history
    assert list((tmp_path / "events").iterdir())


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(tiny_ref, tiny_run, tmp_path):
    compute_loss = CurriculumObjective.compute_loss
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(RedcubeError, match="last checkpoint is step 9 "),
    ):
        patch.setattr(
            CurriculumObjective,
            "compute_loss",
            lambda self, step, rng: compute_loss(self, step, rng) * (np.nan if step == 10 else 1),
        )
        redcube.train(tiny_ref, out=tmp_path, steps=30)
    assert (tmp_path / CHECKPOINT_FILENAME).exists()
    redcube.train(tiny_ref, out=tmp_path, steps=30, resume=True)
    assert read_weights(tmp_path) == read_weights(tiny_run)


def test_moved_run_predicts_and_finds_data_by_relative_path(tiny_ref, tiny_run, tmp_path):
    for directory in (tiny_ref, tiny_run):
        shutil.copytree(directory, tmp_path / "a b.é" / directory.name)
    moved = tmp_path / "a b.é" / tiny_run.name
    image = Dataset(tiny_ref)["val"].images[0]
    text = "What color is the cube?"
    assert redcube.ask(moved, image, text) == redcube.ask(tiny_run, image, text)
    assert Run(moved).find_labeled_data().path == moved.with_name(tiny_ref.name)


def test_init_keeps_old_words_and_adds_new_ones(tiny_run, tmp_path):
    data = redcube.generate("clevr-onehop", out=tmp_path / "data", images=20, size="48x32").data
    run = redcube.train(data, out=tmp_path / "run", init=tiny_run, steps=1, rate=1e-9).run
    old_embeddings, new_embeddings = (
        Run(path).load_predictor().model.question_encoder.embedding.weight
        for path in (tiny_run, run)
    )
    assert len(new_embeddings) > len(old_embeddings)
    torch.testing.assert_close(new_embeddings[: len(old_embeddings)], old_embeddings)
    with pytest.raises(RedcubeError, match="same model"):
        redcube.train(data, out=tmp_path / "blind", init=tiny_run, model="blind")


def test_two_commands_cannot_write_one_directory(tiny_ref, tmp_path):
    with (
        lock_output_directory(tmp_path, "run", {}, resume=True),
        pytest.raises(RedcubeError, match="Another"),
    ):
        redcube.train(tiny_ref, out=tmp_path, steps=1)


def test_newer_format_is_rejected(tiny_ref, tiny_run, tmp_path):
    for directory, open_directory in (tiny_run, Run), (tiny_ref, Dataset):
        manifest = json.loads((directory / "manifest.json").read_text())
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
        with pytest.raises(RedcubeError, match="upgrade"):
            open_directory(tmp_path)


def test_orthogonalizing_brings_singular_values_near_one():
    matrix = torch.randn(2, 80, 24, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(_orthogonalize(matrix * torch.linspace(0.1, 5, 24)))
    assert 0.6 < values.min() <= values.max() < 1.3


@pytest.fixture(scope="module")
def full_split(tmp_path_factory):
    out = tmp_path_factory.mktemp("full")
    return Dataset(redcube.generate("clevr-full", out=out, images=40, size="24x16").data)["train"]


def test_a_mirrored_question_is_true_of_the_mirrored_scene(full_split):
    changed_count = 0
    for example in full_split:
        relations = example.scene.relations
        sides = {"left": relations["right"], "right": relations["left"]}
        mirrored = replace(example.scene, relations=relations | sides)
        for question in example.questions:
            transformed = MIRROR.transform_question(question)
            assert compute_answer(transformed.program, mirrored) == transformed.answer
            assert redcube.parse(transformed.text) == transformed.program
            changed_count += transformed != question
    assert changed_count > 50


def test_question_kept_by_recoloring_is_independent_of_color(full_split):
    kept_count = 0
    for example in full_split:
        objects = [
            replace(scene_object, attributes=scene_object.attributes | {"color": "?"})
            for scene_object in example.scene.objects
        ]
        scene = replace(example.scene, objects=tuple(objects))
        for question in filter(RECOLOR.transform_question, example.questions):
            assert compute_answer(question.program, scene) == question.answer
            kept_count += 1
    assert kept_count > 15


def test_a_swap_drops_a_question_whose_words_it_cannot_change():
    view = redcube.View("zoom", SHIFT.change, swaps=[("small", "large")])
    program = Program.parse("scene filter_size[large] count")
    assert view.transform_question(Question("How many big things?", "1", program)) is None
    assert view.transform_question(Question("How many large things?", "1")) is None
    assert (
        view.transform_question(Question("How many large things?", "1", program)).text.count(
            "small"
        )
        == 1
    )


def test_view_applies_only_to_images_that_keep_a_question():
    black = redcube.View("black", lambda images, rng: images * 0, destroys=["color"], chance=1)
    color, count = (
        Question("?", "1", Program.parse(text))
        for text in ("scene unique query_color", "scene count")
    )
    questions_by_image = [[color], [color, count]]
    batch = augment_batch(
        torch.ones(2, 3, 4, 4), questions_by_image, [black], 5, np.random.default_rng(0)
    )
    assert batch.images.mean(dim=(1, 2, 3)).tolist() == [1, 0]
    assert batch.group_questions_by_image() == [[color], [count]]


def test_recoloring_changes_colors_and_preserves_gray():
    images = (
        torch.tensor([[0.5, 0.8], [0.5, 0.2], [0.5, 0.2]]).view(1, 3, 1, 2).repeat(200, 1, 1, 1)
    )
    gray, red = RECOLOR.change(images, np.random.default_rng(0))[:, :, 0].unbind(dim=2)
    assert (gray == 0.5).all()
    assert red.argmax(dim=1).bincount().min() > 30


def test_misspelled_concept_is_named():
    with pytest.raises(RedcubeError, match="'colour'"):
        resolve_views([replace(RECOLOR, destroys=["colour"])], SCHEMA)


def test_diverged_run_resumes_at_a_lower_learning_rate(tiny_ref, tmp_path):
    with pytest.raises(RedcubeError, match="`resume` and a lower `rate`"):
        redcube.train(tiny_ref, out=tmp_path, steps=20, rate=3000)
    with pytest.raises(RedcubeError, match="other settings"):
        redcube.train(tiny_ref, out=tmp_path, steps=21, rate=1e-9, resume=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(trainer, "train_step", Mock(side_effect=InterruptedError))
        redcube.train(tiny_ref, out=tmp_path, steps=20, rate=1e-9, resume=True)
    assert json.loads((tmp_path / "manifest.json").read_text())["config"]["recipe"]["rate"] == 1e-9


def test_run_without_a_checkpoint_can_be_overwritten(tiny_ref, tmp_path, stop_at):
    with stop_at(0):
        redcube.train(tiny_ref, out=tmp_path, steps=30)
    assert redcube.train(tiny_ref, out=tmp_path, model="blind", steps=2).steps == 2


def test_resume_rejects_different_data_imported_from_the_same_path(tmp_path):
    def import_with_answer(answer):
        rows = (f"{name}.png,What is it?,{answer}" for name in "abc")
        (tmp_path / "t.csv").write_text("\n".join(["image,question,answer", *rows]))
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        return redcube.import_data(tmp_path / "t.csv", out=tmp_path / "data", size="16x16").data

    for name in "abc":
        Image.new("RGB", (16, 16)).save(tmp_path / f"{name}.png")
    redcube.train(import_with_answer("cat"), out=tmp_path / "run", steps=1)
    with pytest.raises(RedcubeError, match=r"other settings \(data\.sha256"):
        redcube.train(import_with_answer("dog"), out=tmp_path / "run", steps=1, resume=True)


def test_flattening_removes_a_highlight_and_preserves_the_hue():
    image = torch.full((1, 3, 48, 48), 0.5)
    image[..., 12:36, 12:36] = torch.tensor([0.5, 0.1, 0.1])[:, None, None]
    image[..., 23:25, 23:25] = 1
    (flat,) = FLATTEN.change(image, np.random.default_rng(0))
    torch.testing.assert_close(flat[:, 24, 24], flat[:, 16, 16], atol=1e-3, rtol=0)
    assert flat[0, 24, 24] / flat[1, 24, 24] == pytest.approx(5, rel=0.01)
    assert (flat[:, :6] == 0.5).all()
