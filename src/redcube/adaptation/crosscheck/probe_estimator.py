"""Estimate the scenes of unlabeled images from a model's answers to probe questions."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redcube.adaptation.crosscheck.compiled_programs import (
    CompiledPrograms,
    SceneCandidates,
    get_outcome_names,
)
from redcube.adaptation.crosscheck.config import CrosscheckConfig
from redcube.adaptation.crosscheck.correlations import (
    CorrelatedPair,
    deduplicate_view_sets,
    select_view_sets,
)
from redcube.adaptation.crosscheck.scene_search import SearchParameters, sample_scenes_mcmc
from redcube.data.images import Pixels
from redcube.data.store import Question
from redcube.inference.predictor import IndexArray, TorchPredictor
from redcube.loaders.augmentations import View, apply_views, get_concepts
from redcube.logic import Schema


class ProbeSceneEstimator:
    """A `SceneEstimator` whose probes are the most frequent reliable questions.

    Args:
        reliable_questions: The training questions that pass `is_reliable_question`.
        schema: Defines the attributes and relations of their programs.
        views: The training augmentations.
        correlated_pairs: The correlated attributes of the training data.
        config: The hyperparameters of the probes and of the scene search.
    """

    def __init__(
        self,
        reliable_questions: Sequence[Question],
        schema: Schema,
        views: Sequence[View],
        correlated_pairs: Set[CorrelatedPair],
        config: CrosscheckConfig,
    ) -> None:
        self.schema = schema
        self.config = config
        self.outcomes = get_outcome_names(schema)
        texts = {question.program: question.text for question in reversed(reliable_questions)}
        counts = Counter(question.program for question in reliable_questions if question.program)
        self.programs = [program for program, _ in counts.most_common(config.max_probes)]
        self.probes = [Question(texts[program], program=program) for program in self.programs]
        self.probe_count = len(self.probes)
        self.pass_count = min(config.max_augmented_passes, config.max_probes // self.probe_count)

        destroying_views = [view for view in views if view.destroys and view.chance]
        self.view_sets_by_probe = []
        for probe, program in zip(self.probes, self.programs, strict=True):
            preserving_views = [
                view for view in destroying_views if view.transform_question(probe) == probe
            ]
            self.view_sets_by_probe.append(
                select_view_sets(get_concepts(program), correlated_pairs, preserving_views)
            )
        self.view_sets = deduplicate_view_sets(
            [*zip(destroying_views), *chain(*self.view_sets_by_probe)]
        )
        self.invariant_views = [view for view in views if not (view.destroys or view.swaps)]

    def predict_probes(
        self,
        predictor: TorchPredictor,
        images: Pixels,
        indices: IndexArray,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return the probability of each outcome of each probe: [images, probes, outcomes].

        A probe that a concept-destroying view preserves is predicted only under that view, so that
        the destroyed concept is unavailable as a shortcut. Other probes use no such view.
        """
        totals = torch.zeros(len(indices), self.probe_count, len(self.outcomes))
        pass_counts = torch.zeros(self.probe_count)

        def accumulate_predictions(probe_indices: list[int], views: list[View]) -> None:
            transform = partial(apply_views, views, rng)
            probes = [self.probes[index] for index in probe_indices]
            for _ in range(self.pass_count if probes else 0):
                totals[:, probe_indices] += self._predict_outcomes(
                    predictor, images, indices, probes, transform
                )
                pass_counts[probe_indices] += 1

        for view_set in self.view_sets:
            accumulate_predictions(
                [i for i, view_sets in enumerate(self.view_sets_by_probe) if view_set in view_sets],
                [*self.invariant_views, *view_set],
            )
        remaining_indices = (pass_counts == 0).nonzero().flatten().tolist()
        accumulate_predictions(remaining_indices, self.invariant_views)
        return totals / pass_counts[:, None]

    def sample_scenes(self, probabilities: Tensor, rng: np.random.Generator) -> Sequence[Any]:
        """Return `SceneCandidates` per image, sampled by how well they explain `probabilities`."""
        config = self.config
        # An answer is evidence to the extent that the model does not give it on every image.
        prior = probabilities.mean(dim=0).clamp(min=config.min_answer_prior)
        # Low confidence usually means that the question matches several objects, or none.
        confidence = probabilities.amax(dim=2, keepdim=True)
        exponent = config.confidence_exponent / self.pass_count
        reliability = (1 - config.answer_error_rate) * confidence**exponent
        log_odds = (reliability * probabilities / prior + 1 - reliability).log()
        # Unscaled, the positive evidence of many redundant probes would reward a scene for omitting
        # the objects that make them ill posed.
        scale = min(1, config.independent_probes / self.probe_count)
        evidence = log_odds.minimum(log_odds * scale).numpy()
        programs = CompiledPrograms.from_programs(self.programs, self.schema)
        parameters = SearchParameters(*(getattr(config, name) for name in SearchParameters._fields))

        def search_scenes(image_evidence: NDArray, seed: int) -> SceneCandidates:
            return sample_scenes_mcmc(programs, image_evidence, parameters, seed)

        seeds = rng.integers(2**31, size=len(evidence))
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return list(executor.map(search_scenes, evidence, seeds))

    def _predict_outcomes(
        self,
        predictor: TorchPredictor,
        images: Pixels,
        indices: IndexArray,
        probes: list[Question],
        transform: Callable[[Tensor], Tensor],
    ) -> Tensor:
        log_probs = predictor.predict_log_probs(
            images, indices.repeat(len(probes)), probes * len(indices), transform
        )
        answer_ids = predictor.vocabulary.answer_ids
        codes = [code for code, outcome in enumerate(self.outcomes) if outcome in answer_ids]
        columns = [answer_ids[self.outcomes[code]] for code in codes]
        probabilities = torch.zeros(len(log_probs), len(self.outcomes))
        probabilities[:, codes] = log_probs.exp()[:, columns]
        return probabilities.view(len(indices), len(probes), -1)
