"""TbD-net and NS-CL, compared with the symbolic executor and with reference implementations."""

import json
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import redcube
from redcube import Batch, Dataset, RedcubeError, Run, Vocabulary
from redcube.adaptation.crosscheck.compiled_programs import (
    CompiledPrograms,
    compute_consensus_answers,
    get_outcome_names,
)
from redcube.adaptation.crosscheck.config import DEFAULT_CONFIG
from redcube.adaptation.crosscheck.object_estimator import ObjectSceneEstimator
from redcube.benchmarks.components import forward_unbatched
from redcube.inference.predictor import TorchPredictor, compute_entropy
from redcube.loaders.augmentations import RECOLOR
from redcube.loaders.curriculum import Curriculum
from redcube.loaders.labeled import LabeledBatch, TrainingData
from redcube.logic import Program, compute_answer
from redcube.logic.operations import QUESTION_OPERATIONS
from redcube.models.config import ModelConfig
from redcube.models.nscl.detector import Detections, Detector, compute_iou
from redcube.models.nscl.object_features import crop_and_resize
from redcube.models.nscl.soft_executor import (
    SceneProbabilities,
    SoftExecution,
    compute_count_distribution,
)
from redcube.models.registry import build_model
from redcube.worlds.clevr.schema import SCHEMA

ANSWERS = get_outcome_names(SCHEMA)
OBJECT_SLOTS = 11


@pytest.fixture(scope="module")
def clevr_full(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("full") / "data"
    return Dataset(
        redcube.generate("clevr-full", out=output_directory, images=40, size="48x32").data
    )


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    monkeypatch.setattr("redcube.runtime.device.has_bfloat16", lambda device: False)


def build_true_scene_probabilities(scenes):
    values = torch.zeros(len(scenes), 4, OBJECT_SLOTS, len(SCHEMA.values))
    related = torch.zeros(len(scenes), 4, OBJECT_SLOTS, OBJECT_SLOTS)
    for image, scene in enumerate(scenes):
        for i, scene_object in enumerate(scene.objects):
            for attribute_index, attribute in enumerate(SCHEMA.attributes):
                values[
                    image,
                    attribute_index,
                    i,
                    SCHEMA.values.index(scene_object.attributes[attribute]),
                ] = 1
            for (relation_index, relation), j in product(
                enumerate(SCHEMA.relations), range(OBJECT_SLOTS)
            ):
                related[image, relation_index, i, j] = scene.relations[relation][i] >> j & 1
    same = values @ values.mT * (1 - torch.eye(OBJECT_SLOTS))
    return SceneProbabilities(values[:, 0].sum(dim=2), values.sum(dim=1).mT, values, related, same)


def build_predictor(name, size="compact"):
    torch.manual_seed(0)
    model_config = ModelConfig(Vocabulary(answers=tuple(ANSWERS)), 10, SCHEMA, "parser")
    return TorchPredictor(
        build_model(name, size, model_config),
        model_config.vocabulary,
        (48, 32),
        torch.device("cpu"),
    )


def build_oracle_predictor(scenes, monkeypatch):
    predictor = build_predictor("nscl")
    scene_probabilities = build_true_scene_probabilities(scenes)
    detections = Detections(torch.zeros(len(scenes), OBJECT_SLOTS, 4), scene_probabilities.present)
    monkeypatch.setattr(predictor.model.detector, "detect", lambda images: detections)
    monkeypatch.setattr(
        predictor.model,
        "predict_scene_probabilities",
        lambda images, detections: scene_probabilities,
    )
    return predictor


def test_soft_executor_matches_symbolic_executor_on_one_hot_inputs(clevr_full):
    examples = list(clevr_full["train"])
    scenes = [example.scene for example in examples]
    # Each image's own questions, and the previous image's, which are mostly ill posed on it.
    pairs = [
        (q.program, image)
        for image in range(len(scenes))
        for q in [*examples[image].questions, *examples[image - 1].questions]
    ]
    programs, images = zip(*pairs, strict=True)
    assert {node.op for program in programs for node in program.iterate_nodes()} == set(
        QUESTION_OPERATIONS
    )
    executor = SoftExecution(programs, images, build_true_scene_probabilities(scenes), SCHEMA)
    for (program, image), probabilities, log_well_posed in zip(
        pairs, *executor.compute_answer_probabilities(ANSWERS), strict=True
    ):
        label = compute_answer(program, scenes[image])
        assert log_well_posed.exp().item() == pytest.approx(float(label is not None), abs=1e-3), (
            str(program)
        )
        assert label is None or probabilities[ANSWERS.index(label)] > 0.999, str(program)


def test_count_distribution_matches_subset_enumeration():
    probabilities = torch.rand(5, generator=torch.Generator().manual_seed(0))
    reference = torch.zeros(6)
    for membership in product([False, True], repeat=5):
        reference[sum(membership)] += torch.where(
            torch.tensor(membership), probabilities, 1 - probabilities
        ).prod()
    torch.testing.assert_close(compute_count_distribution(probabilities[None])[0], reference)


def test_missing_referent_gives_high_entropy(clevr_full, monkeypatch):
    example = clevr_full["train"][0]
    other = clevr_full["train"][1]
    predictor = build_oracle_predictor([example.scene], monkeypatch)
    questions = [*example.questions, *other.questions]
    log_probs = predictor.predict_log_probs(
        example.image[None], np.zeros(len(questions), int), questions
    )
    ill_posed = [compute_answer(q.program, example.scene) is None for q in questions]
    assert any(ill_posed)
    assert (compute_entropy(log_probs) > 0.99 * np.log(len(ANSWERS))).tolist() == ill_posed
    assert compute_entropy(log_probs)[: len(example.questions)].max() < 0.05


def test_scenes_estimated_from_an_oracle_give_the_labels(clevr_full, monkeypatch):
    examples = list(clevr_full["train"])[:8]
    predictor = build_oracle_predictor([example.scene for example in examples], monkeypatch)
    estimator = ObjectSceneEstimator(SCHEMA, [RECOLOR], set(), DEFAULT_CONFIG)
    rng = np.random.default_rng(0)
    probabilities = estimator.predict_probes(
        predictor, clevr_full["train"].images, np.arange(8), rng
    )
    for example, scenes in zip(examples, estimator.sample_scenes(probabilities, rng), strict=True):
        compiled_programs = CompiledPrograms.from_programs(
            [q.program for q in example.questions], SCHEMA
        )
        derived_answers = [
            ANSWERS[code] for code in compute_consensus_answers(compiled_programs, scenes, 1)
        ]
        assert derived_answers == [q.answer for q in example.questions]


def test_object_estimator_supports_views_in_bfloat16(clevr_full, monkeypatch):
    monkeypatch.setattr("redcube.runtime.device.has_bfloat16", lambda device: True)
    estimator = ObjectSceneEstimator(SCHEMA, [RECOLOR], set(), DEFAULT_CONFIG)
    rng = np.random.default_rng(0)
    probabilities = estimator.predict_probes(
        build_predictor("nscl"), clevr_full["train"].images, np.arange(2), rng
    )
    assert probabilities[:, 0, 1 : 1 + len(SCHEMA.values)].sum(dim=1).tolist() == pytest.approx(
        [4, 4]
    )


def test_batched_execution_matches_sequential_execution(clevr_full):
    predictor = build_predictor("tbd")
    split = clevr_full["train"]
    questions = [question for row in range(6) for question in split.questions(row)]
    images = predictor.preprocess_images(split.images[:6])
    index = split.example_rows[: len(questions)]
    model = predictor.model.eval()
    reference = forward_unbatched(predictor, LabeledBatch(images, index, questions))
    grouped = predictor.forward(images, index, questions).logits
    torch.testing.assert_close(grouped, reference, atol=1e-5, rtol=1e-4)
    gradients = [
        torch.autograd.grad(logits.sum(), model.stem[1].weight)[0]
        for logits in (grouped, reference)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_paper_modules_have_the_published_number_of_weights():
    with torch.device("meta"):
        model = build_model(
            "tbd", "paper", ModelConfig(Vocabulary(answers=("a",)), 10, SCHEMA, "parser")
        )
    parameter_counts = 15 * 295_297, 4 * 738_049, 4 * 130, 6 * 295_168, 7 * 328_064
    assert sum(weight.numel() for weight in model.token_modules.parameters()) == sum(
        parameter_counts
    )


@pytest.mark.parametrize("name", ["tbd", "nscl"])
def test_stored_programs_are_ignored_at_inference(name, clevr_full):
    predictor = build_predictor(name)
    example = clevr_full["train"][0]
    corrupted_questions = [
        q._replace(program=Program.parse("scene count")) for q in example.questions
    ]
    rows = np.zeros(len(corrupted_questions), int)
    log_probs = [
        predictor.predict_log_probs(example.image[None], rows, q)
        for q in (example.questions, corrupted_questions)
    ]
    torch.testing.assert_close(*log_probs)


def test_given_boxes_replace_the_detector():
    batch = Batch(
        images=torch.rand(1, 3, 32, 48),
        image_index=torch.tensor([0]),
        questions=["How many things are there?"],
        tokens=torch.ones(1, 5, dtype=torch.long),
        programs=[None],
        boxes=torch.tensor([[[0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.9, 0.7], [0, 0, 0, 0]]]),
    )
    assert ANSWERS[build_predictor("nscl").model.eval()(batch).logits.argmax()] == "2"


def test_box_pooling_matches_cropping():
    maps = torch.rand(2, 3, 8, 16)
    boxes = torch.tensor([[[0.25, 0.5, 0.5, 1.0]], [[0.0, 0.0, 0.25, 0.5]]])
    crops = torch.stack([maps[0, :, 4:, 4:8], maps[1, :, :4, :4]])
    torch.testing.assert_close(crop_and_resize(maps, boxes, 4)[:, 0], crops)


def test_overlapping_detections_are_merged(monkeypatch):
    right = [0.6, 0.2, 0.8, 0.5]
    left = [0.1, 0.1, 0.3, 0.3]
    boxes = torch.tensor([[right, [0.61, 0.2, 0.81, 0.5], left, [0.4, 0.6, 0.5, 0.9]]])
    detector = Detector()
    monkeypatch.setattr(
        detector, "forward", lambda _: (torch.tensor([[5.0, 3, 4, -4]]), boxes, None)
    )
    detections = detector.detect(torch.zeros(1, 3, 8, 8))
    assert (compute_iou(detections.boxes[0], torch.tensor([left, right])) > 0.9).all()
    assert detections.present.shape == (1, 2) and detections.present.min() > 0.99


def test_curriculum_expands_to_the_full_split(clevr_full, monkeypatch):
    monkeypatch.setattr("redcube.loaders.curriculum.MIN_STAGE_IMAGES", 1)
    training_data = TrainingData(clevr_full)
    curriculum = Curriculum(training_data, 90, 1)
    early_sampler = curriculum.get_sampler(30)
    object_counts = [len(example.scene.objects) for example in training_data.split]
    assert (
        early_sampler.rows.tolist()
        == [row for row, size in enumerate(object_counts) if size <= 4]
        != []
    )
    lengths = {
        len(str(q.program).split())
        for row in early_sampler.rows
        for q in early_sampler.get_questions(row)
    }
    assert max(lengths) <= 12
    assert curriculum.get_sampler(90) is training_data.train


@pytest.mark.parametrize("name", ["tbd", "nscl"])
def test_training_resumes_exactly_and_adaptation_updates_the_stem(
    name, tiny_ref, tmp_path, stop_at, monkeypatch
):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 10)
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 2)
    options = {"model": name, "steps": 4}
    uninterrupted = redcube.train(tiny_ref, out=tmp_path / "uninterrupted", **options).run
    with stop_at(2):
        redcube.train(tiny_ref, out=tmp_path / "interrupted", **options)
    resumed = redcube.train(tiny_ref, out=tmp_path / "interrupted", resume=True, **options).run
    assert (uninterrupted / "model.safetensors").read_bytes() == (
        resumed / "model.safetensors"
    ).read_bytes()
    assert ("boxes" in Run(uninterrupted).manifest["supervision"]) == (name == "nscl")
    for method in ("disco", "crosscheck"):
        unlabeled = f"{tiny_ref}:test"
        run = redcube.adapt(
            uninterrupted,
            unlabeled=unlabeled,
            out=tmp_path / method,
            method=method,
            steps=4,
            select="last",
        ).run
        initial, adapted = (
            torch.cat(
                [p.flatten() for p in Run(directory).load_predictor("cpu").model.stem.parameters()]
            )
            for directory in (uninterrupted, run)
        )
        assert adapted.isfinite().all() and not adapted.equal(initial), method


def test_programs_option_is_rejected_for_other_models(tiny_ref, tmp_path):
    with pytest.raises(RedcubeError, match="tbd, nscl"):
        redcube.train(tiny_ref, out=tmp_path, programs="parser")


def test_real_clevr_example_reports_accuracy_against_source_labels(
    real_clevr, tmp_path, monkeypatch
):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 10)
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "real_clevr.py")
    results = example["main"](real_clevr, tmp_path, images=20, steps=1)
    assert [result["questions"] for result in results.values()] == [1000, 120] * 2
    source_file = real_clevr / "questions" / "CLEVR_val_questions.json"
    labels = {
        (entry["image_filename"], entry["question"]): entry["answer"]
        for entry in json.loads(source_file.read_text())["questions"]
    }
    for name in ("base", "adapted"):
        output_path = tmp_path / f"{name}.json"
        redcube.predict(tmp_path / name, data=tmp_path / "real", split="val", out=output_path)
        rows = json.loads(output_path.read_text())
        correct = [row["answer"] == labels[row["image"], row["question"]] for row in rows]
        assert results[f"{name}, val"]["accuracy"] == pytest.approx(np.mean(correct))


def test_partially_trained_detector_is_not_reused_with_another_seed(tiny_ref, tmp_path, stop_at):
    with stop_at(2):
        redcube.train(tiny_ref, out=tmp_path, model="nscl", steps=2)
    with pytest.raises(RedcubeError, match=r"other settings \(seed: 0"):
        redcube.train(tiny_ref, out=tmp_path, model="nscl", steps=2, seed=1)


def test_chained_runs_preserve_detector_schema_and_supervision(tiny_ref, tmp_path, monkeypatch):
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 10)
    unlabeled = f"{tiny_ref}:test"
    table = tmp_path / "table.csv"
    pretrained = redcube.pretrain(
        tiny_ref, unlabeled=unlabeled, out=tmp_path / "0", model="nscl", steps=1
    ).run
    with pytest.raises(RedcubeError, match="train init"):
        redcube.adapt(pretrained, unlabeled=unlabeled, out=tmp_path / "rejected")
    base = redcube.train(tiny_ref, out=tmp_path / "1", init=pretrained, steps=1).run
    adapted = redcube.adapt(
        base, unlabeled=unlabeled, out=tmp_path / "2", method="disco", steps=1
    ).run

    rows = ["image,question,answer,program"]
    for example in list(Dataset(tiny_ref)["train"])[:4]:
        Image.fromarray(example.image).save(tmp_path / example.filename)
        rows += [f'{example.filename},"{q.text}",{q.answer},{q.program}' for q in example.questions]
    table.write_text("\n".join(rows))
    imported_data = redcube.import_data(table, out=tmp_path / "imported").data
    last = Run(
        redcube.train(
            imported_data, out=tmp_path / "3", init=adapted, programs="learned", steps=1
        ).run
    )
    assert "unlabelled images" in last.manifest["supervision"]
    assert last.config["schema"] == Run(base).config["schema"]
    detectors = (run.load_predictor().model.detector.state_dict() for run in (Run(base), last))
    torch.testing.assert_close(*detectors, atol=0, rtol=0)
