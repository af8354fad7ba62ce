"""Label probes by entailment from an image's labeled captions.

Too few captions name only shapes, or only colors, to train a reliable model on them. But if a red
square is left of a blue circle, then a square is left of a circle, and not right of one.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from redcube.adaptation.crosscheck.caption_estimator import DIRECTIONS, CaptionSceneEstimator
from redcube.data.store import Question
from redcube.loaders.labeled import LabeledSampler
from redcube.logic import Program
from redcube.worlds.shapeworld.phrases import ATTRIBUTES


class CaptionEntailments:
    """Derives answered probes from labeled captions.

    Args:
        estimator: Supplies the probes and their truth tables.
        pair_count: The maximum number of true and false probe pairs per image and attribute.
    """

    def __init__(self, estimator: CaptionSceneEstimator, pair_count: int) -> None:
        self.probes = estimator.probes
        self.pair_count = pair_count
        self.truth_tables = [
            table.reshape(-1, len(self.probes)) for table in estimator.truth_tables
        ]
        # With "not", "exactly" or "the", removing an attribute may make a true caption false.
        self.probe_indices = {
            program: index
            for index, program in enumerate(estimator.programs)
            if program.constructions <= DIRECTIONS
        }
        self.minimal_pairs: dict[int, list[list[int]]] = defaultdict(list)
        """For each word of a probe, the probes that differ from it in that word only."""
        groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for program, probe_index in self.probe_indices.items():
            nodes = list(program.iterate_nodes())
            for masked_index in (index for index, node in enumerate(nodes) if node.value):
                template = tuple(
                    node.function if index == masked_index else node.token
                    for index, node in enumerate(nodes)
                )
                groups[template].append(probe_index)
                self.minimal_pairs[probe_index].append(groups[template])

    def extend_sampler(self, labeled: LabeledSampler) -> LabeledSampler:
        """Return a copy of `labeled` in which each image also has its entailed probes."""

        def get_questions(index: int) -> list[Question]:
            captions = labeled.get_questions(index)
            return [*captions, *self.sample_entailed_probes(captions, random.Random(index))]

        return replace(labeled, get_questions=get_questions)

    def sample_entailed_probes(
        self, captions: Sequence[Question], rng: random.Random
    ) -> list[Question]:
        """Return minimal pairs of a true and a false probe, given one image's `captions`.

        Every scene hypothesis that is consistent with `captions` gives these answers.
        """
        true_programs = [
            caption.program for caption in captions if caption.program and caption.answer == "yes"
        ]
        entailed = []
        for attribute, table in zip(ATTRIBUTES, self.truth_tables, strict=True):
            weakened = (_drop_other_filters(attribute, program) for program in true_programs)
            premises = [self.probe_indices[p] for p in weakened if p in self.probe_indices]
            consistent = table[(table[:, premises] > 0).all(axis=1)] if premises else table[:0]
            if not len(consistent):
                continue
            is_false = consistent.max(axis=0) < 0
            true_indices = np.flatnonzero(consistent.min(axis=0) > 0).tolist()
            for true_index in rng.choices(true_indices, k=self.pair_count):
                false_groups = (
                    [index for index in group if is_false[index]]
                    for group in self.minimal_pairs.get(true_index, ())
                )
                if nonempty_groups := list(filter(None, false_groups)):
                    false_index = rng.choice(rng.choice(nonempty_groups))
                    entailed += [
                        self.probes[true_index]._replace(answer="yes"),
                        self.probes[false_index]._replace(answer="no"),
                    ]
        return entailed


@cache
def _drop_other_filters(attribute: str, node: Program) -> Program:
    inputs = tuple(_drop_other_filters(attribute, child) for child in node.inputs)
    is_dropped = node.op == "filter" and node.attribute != attribute
    return inputs[0] if is_dropped else node._replace(inputs=inputs)
