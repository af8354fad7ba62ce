"""GAN sample quality, measured by an NS-CL model trained on all attribute combinations."""

from dataclasses import replace

import numpy as np
import torch

from redcube.data.images import Pixels, encode_png, resize
from redcube.data.store import Dataset
from redcube.gan.train import Gan
from redcube.inference.predictor import INFERENCE_BATCH_IMAGES, TorchPredictor
from redcube.inference.run import Run
from redcube.models.nscl.model import Nscl
from redcube.storage.atomic import write_bytes
from redcube.studies.trials import STUDY_TASKS, Budget, Trial
from redcube.utils.types import Json

EVALUATED_IMAGE_COUNT = 1_000
PREVIEW_IMAGE_COUNT = 4
CLASSIFIER_BUDGET = Budget(images=3_000)
MIN_CONFIDENCE = 0.9
PREVIEW_SIZE = (144, 96)
COMPARISON_SIZE = (36, 24)


def evaluate_gan(trial: Trial) -> Json:
    """Return object statistics for generated and real images.

    Also writes a PNG file next to the result: generated images above their nearest real images.
    """
    gan = Gan(trial.prepare_gan())
    real_images = Dataset(trial.prepare_dataset())["test"].images
    generated_images = gan.sample(
        min(EVALUATED_IMAGE_COUNT, len(real_images)), trial.seed, device=trial.device
    )
    rows = (
        generated_images[:PREVIEW_IMAGE_COUNT],
        find_nearest_images(generated_images[:PREVIEW_IMAGE_COUNT], real_images),
    )
    image_grid = np.vstack(
        [np.hstack([resize(image, PREVIEW_SIZE) for image in row]) for row in rows]
    )
    write_bytes(trial.result_file.with_suffix(".png"), encode_png(image_grid))
    profile = replace(trial.profile, size="compact", encoder=None)
    classifier_trial = replace(
        trial, task="ref", bias=0.5, model="nscl", seed=0, budget=CLASSIFIER_BUDGET, profile=profile
    )
    predictor = Run(classifier_trial.prepare_base_run()).load_predictor(trial.device)
    return gan.manifest["result"] | {
        "generated": compute_object_statistics(predictor, generated_images, trial.task),
        "real": compute_object_statistics(
            predictor, real_images[:EVALUATED_IMAGE_COUNT], trial.task
        ),
    }


def find_nearest_images(images: Pixels, candidates: Pixels) -> Pixels:
    """Return each image's nearest candidate, by L2 distance at COMPARISON_SIZE."""
    query_vectors, candidate_vectors = (
        torch.tensor(np.array([resize(image, COMPARISON_SIZE) for image in image_set]))
        .flatten(1)
        .float()
        for image_set in (images, candidates)
    )
    return candidates[torch.cdist(query_vectors, candidate_vectors).argmin(dim=1).numpy()]


@torch.no_grad()
def compute_object_statistics(predictor: TorchPredictor, images: Pixels, task: str) -> Json:
    """Detect and classify the objects in `images`, (N, height, width, 3), with an NS-CL predictor.

    `whole` is the fraction of detected objects whose presence and attribute probabilities all
    exceed MIN_CONFIDENCE. `held_out` is the fraction of those with a combination that `task`
    holds out.
    """
    model = predictor.model
    detected_count = 0
    confident_objects = []
    assert isinstance(model, Nscl)
    for start in range(0, len(images), INFERENCE_BATCH_IMAGES):
        batch = predictor.preprocess_images(images[start : start + INFERENCE_BATCH_IMAGES])
        scene_probabilities = model.predict_scene_probabilities(batch, model.detector.detect(batch))
        max_probabilities, value_indices = scene_probabilities.values.transpose(1, 2).max(dim=3)
        detected_count += int((scene_probabilities.present > 0.5).sum())
        is_present = scene_probabilities.present > MIN_CONFIDENCE
        is_confident = is_present & (max_probabilities > MIN_CONFIDENCE).all(dim=2)
        for object_indices in value_indices[is_confident].tolist():
            confident_objects.append({model.schema.values[index] for index in object_indices})
    held_out_pairs = [set(combination.values()) for combination in STUDY_TASKS[task].held_out]
    held_out_count = sum(
        any(pair <= values for pair in held_out_pairs) for values in confident_objects
    )
    return {
        "objects_per_image": detected_count / len(images),
        "whole": len(confident_objects) / max(1, detected_count),
        "held_out": held_out_count / max(1, len(confident_objects)),
    }
