"""The scene estimator and pseudo-labeler for ShapeWorld scenes of one or two objects.

Captions that name only colors determine the color at each position, and captions that name only
shapes determine the shape. Position binds the two, and the world's captioner labels the result.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from redcube.adaptation.crosscheck.compiled_programs import ILL_POSED, NO, YES
from redcube.adaptation.crosscheck.config import CrosscheckConfig
from redcube.adaptation.crosscheck.probe_estimator import ProbeSceneEstimator
from redcube.adaptation.crosscheck.protocols import PseudoLabels
from redcube.data.store import Dataset, Question
from redcube.loaders.augmentations import View, get_concepts
from redcube.logic import Program, Scene, execute_program
from redcube.utils.errors import RedcubeError
from redcube.worlds.shapeworld.captioner import Captioner
from redcube.worlds.shapeworld.examples import sample_captions
from redcube.worlds.shapeworld.forms import RELATIONS
from redcube.worlds.shapeworld.phrases import ATTRIBUTES, build_noun_phrase
from redcube.worlds.shapeworld.scenes import SceneSampler
from redcube.worlds.shapeworld.task import ShapeWorldTask
from redcube.worlds.shapeworld.wording import format_caption

CAPTION_CORRELATED_PAIRS = {frozenset(ATTRIBUTES)}
DIRECTIONS = {f"stands[{name}]" for name in RELATIONS[:4]}
MAX_CAPTION_OBJECTS = 2


class SceneHypotheses:
    """Every assignment of colors and shapes to the objects of a few sampled layouts.

    A hypothesis is a flat index into `shape`: [layouts, assignments of each of `ATTRIBUTES`].

    Args:
        data: Generated ShapeWorld data whose scenes all have the same number of objects.
        config: Supplies `caption_layouts` and `captions_per_image`.
    """

    def __init__(self, data: Dataset, config: CrosscheckConfig) -> None:
        settings = data.manifest["config"].get("task")
        counts = {*settings["counts"], *settings["held_out_counts"]} if settings else set()
        if len(counts) != 1 or max(counts) > MAX_CAPTION_OBJECTS:
            raise RedcubeError(
                "On ShapeWorld, crosscheck needs generated data whose scenes all hold one object, "
                "or all two. The methods disco, fixmatch and tent accept any object count."
            )
        (object_count,) = counts
        overrides = {"questions": config.captions_per_image, "contrast": False}
        self.task = ShapeWorldTask(**settings | overrides)
        sampler = SceneSampler(self.task, random.Random(0))
        attempts = (sampler.sample_scene(object_count) for _ in range(10 * config.caption_layouts))
        layout_count = config.caption_layouts if object_count > 1 else 1
        self.layouts = list(islice(filter(None, attempts), layout_count))
        self.assignments = [
            list(product(self.task.allowed[name], repeat=object_count)) for name in ATTRIBUTES
        ]
        self.shape = (len(self.layouts), *map(len, self.assignments))

    def build_scene(self, layout_index: int, *assignment_indices: int) -> Scene:
        """Return layout `layout_index` with the given assignment of each attribute."""
        values_by_attribute = (
            assignments[index]
            for assignments, index in zip(self.assignments, assignment_indices, strict=True)
        )
        values_by_object = zip(*values_by_attribute, strict=True)
        objects = (
            replace(item, attributes=dict(zip(ATTRIBUTES, values, strict=True)))
            for item, values in zip(
                self.layouts[layout_index].objects, values_by_object, strict=True
            )
        )
        return Scene(tuple(objects))


class CaptionSceneEstimator(ProbeSceneEstimator):
    """A `SceneEstimator` that scores every scene hypothesis against yes-or-no probes.

    Args:
        reliable_questions: The training captions that do not name both a color and a shape.
        hypotheses: The scenes to select from.
        views: The training augmentations.
        config: The hyperparameters. `max_caption_probes` replaces `max_probes`.
    """

    def __init__(
        self,
        reliable_questions: Sequence[Question],
        hypotheses: SceneHypotheses,
        views: Sequence[View],
        config: CrosscheckConfig,
    ) -> None:
        super().__init__(
            [*reliable_questions, *_generate_single_object_probes(reliable_questions)],
            hypotheses.task.schema,
            views,
            CAPTION_CORRELATED_PAIRS,
            replace(config, max_probes=config.max_caption_probes),
        )
        self.hypotheses = hypotheses
        self.truth_tables = [self._build_truth_table(index) for index in range(len(ATTRIBUTES))]

    def _build_truth_table(self, attribute_index: int) -> NDArray[np.float32]:
        """Return [layouts, assignments, probes]: 1 if true, −1 if false, 0 if not applicable."""
        layout_count = self.hypotheses.shape[0]
        assignment_count = self.hypotheses.shape[1 + attribute_index]
        table = np.zeros((layout_count, assignment_count, self.probe_count), np.float32)
        probe_indices = [
            index
            for index, program in enumerate(self.programs)
            if ATTRIBUTES[attribute_index] in get_concepts(program)
        ]
        one_hot = np.eye(len(ATTRIBUTES), dtype=int)[attribute_index]
        for layout, assignment in np.ndindex(layout_count, assignment_count):
            scene = self.hypotheses.build_scene(layout, *one_hot * assignment)
            values = (execute_program(self.programs[index], scene) for index in probe_indices)
            table[layout, assignment, probe_indices] = [
                0 if value is None else 2 * value - 1 for value in values
            ]
        return table

    def sample_scenes(self, probabilities: Tensor, rng: np.random.Generator) -> Sequence[int]:
        """Return each image's best hypothesis, or `ILL_POSED` if it is ambiguous or fits badly."""
        smoothed = probabilities + self.config.answer_error_rate
        log_odds = (smoothed[..., YES] / smoothed[..., NO]).log().numpy()
        scores_by_attribute = [
            np.einsum("ip,lvp->ilv", log_odds / 2, table, optimize=True)
            for table in self.truth_tables
        ]
        layout_scores = np.sum([scores.max(axis=2) for scores in scores_by_attribute], axis=0)
        layouts = layout_scores.argmax(axis=1)
        is_accepted = np.ones(len(log_odds), bool)
        best_assignments = []
        for table, scores in zip(self.truth_tables, scores_by_attribute, strict=True):
            assignment_scores = scores[np.arange(len(log_odds)), layouts]
            margins = np.diff(np.sort(assignment_scores)[:, -2:]).sum(axis=1)
            is_accepted &= margins > self.config.min_log_odds_margin
            assignments = assignment_scores.argmax(axis=1)
            # A model that has not learned directions answers yes to more probes than can be true.
            is_accepted &= (table[layouts, assignments] * (log_odds > 0)).sum(axis=1) > 0
            best_assignments.append(assignments)
        hypotheses = np.ravel_multi_index([layouts, *best_assignments], self.hypotheses.shape)
        return np.where(is_accepted, hypotheses, ILL_POSED).tolist()


def _generate_single_object_probes(questions: Sequence[Question]) -> Iterator[Question]:
    """Yield probes such as "a square is to the left of a shape".

    A model learns these much earlier than captions that describe both objects.
    """
    for question in questions:
        root = question.program
        if root and root.op == "some" and root.constructions <= DIRECTIONS:
            subject, relation = root.inputs
            for inputs in (
                (subject, relation._replace(inputs=(build_noun_phrase(),))),
                (build_noun_phrase(), relation),
            ):
                program = Program("some", inputs)
                yield Question(format_caption(program, random.Random(0)), program=program)


class CaptionPseudoLabeler:
    """A `PseudoLabeler` with one label per image: an index into `hypotheses` and a caption seed."""

    def __init__(self, hypotheses: SceneHypotheses) -> None:
        self.hypotheses = hypotheses
        self._get_captions = lru_cache(1 << 13)(self._generate_captions)

    def generate_labels(self, scenes: Sequence[int], rng: np.random.Generator) -> PseudoLabels:
        """Return labels [images, 1, 2] for `scenes`, which are hypotheses or `ILL_POSED`."""
        labels = np.column_stack([scenes, rng.integers(2**31, size=len(scenes))]).astype(np.int32)
        for label in labels:
            if label[0] != ILL_POSED and not self.decode_labels(label[None]):
                label[0] = ILL_POSED
        return labels[:, None]

    def decode_labels(self, labels: NDArray[np.int32]) -> list[Question]:
        """Return the answered captions that one image's `labels` [1, 2] encode."""
        return self._get_captions(*labels[0].tolist())

    def _generate_captions(self, hypothesis: int, seed: int) -> list[Question]:
        indices = np.unravel_index(hypothesis, self.hypotheses.shape)
        scene = self.hypotheses.build_scene(*map(int, indices))
        captioner = Captioner(self.hypotheses.task, scene, random.Random(seed), allow_held_out=True)
        return [Question(*caption) for caption in sample_captions(captioner, [])]
