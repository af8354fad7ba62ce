"""Generate caption pairs for a scene: a true caption, and a hard negative derived from it."""

import random
from collections.abc import Sequence
from functools import cache, partial
from itertools import product

from redcube.logic import (
    Combination,
    Program,
    Scene,
    SceneObject,
    execute_program,
    get_mask_indices,
)
from redcube.logic.captions import CONNECTIVES, QUANTIFIERS
from redcube.worlds.shapeworld.cues import compute_pattern, iterate_mentioned_combinations
from redcube.worlds.shapeworld.forms import Construction
from redcube.worlds.shapeworld.hard_negatives import HardNegativeGenerator
from redcube.worlds.shapeworld.phrases import ATTRIBUTES, describe_object, get_filter_values
from redcube.worlds.shapeworld.task import ShapeWorldTask

CaptionPair = tuple[Program, Program]
"""A true caption (the positive) and a false caption (the negative)."""

MAX_PROPOSAL_ATTEMPTS = 5
ATTEMPTS_PER_MUTATION = 4
# The attribute subsets that a noun phrase may specify. Repeating an entry increases its weight.
SINGLE_ATTRIBUTE_SUBSETS = (("color",), ("shape",))
NONEMPTY_ATTRIBUTE_SUBSETS = (*SINGLE_ATTRIBUTE_SUBSETS, ATTRIBUTES, ATTRIBUTES)
PROPER_ATTRIBUTE_SUBSETS = (*SINGLE_ATTRIBUTE_SUBSETS, (), ())
THERE_IS_PROBABILITY = 1 / 3
BODY_MUTATION_PROBABILITY = 0.1
_ZERO_COUNT_QUANTIFIERS = {("exactly", "0"), ("exactly", "none"), ("under", "1")}


def is_well_posed_and_false(caption: Program, scene: Scene) -> bool:
    """Return whether `caption` is false and each of its definite descriptions has a referent."""
    if execute_program(caption, scene) is not False:
        return False
    if caption.op not in ("some", "the"):
        return True
    landmarks = (node.inputs[1] for node in caption.iterate_nodes() if node.op.endswith("_by"))
    if any(execute_program(landmark, scene).bit_count() != 1 for landmark in landmarks):
        return False
    object_indices = range(len(scene.objects))
    return caption.op == "some" or any(
        map(execute_program(caption.inputs[0], scene), object_indices)
    )


def _find_held_out_combinations(task: ShapeWorldTask, caption: Program) -> list[Combination]:
    mentioned = list(iterate_mentioned_combinations(caption))
    return [combination for combination in task.held_out if combination in mentioned]


class Captioner:
    """Samples caption pairs for one scene.

    Args:
        shows_held_out: Whether captions may mention the combinations in `task.held_out`. They
            always may if `task.as_published` is set.
    """

    def __init__(
        self, task: ShapeWorldTask, scene: Scene, rng: random.Random, allow_held_out: bool
    ) -> None:
        self.task = task
        self.scene = scene
        self.rng = rng
        self._compute_mask = cache(partial(execute_program, scene=scene))
        self._find_held_out = cache(partial(_find_held_out_combinations, task))
        self.negative_generator = HardNegativeGenerator(task, scene, rng)
        self.allow_held_out = allow_held_out

    def sample_pair(self, construction: Construction) -> CaptionPair | None:
        """Return a pair that uses `construction`, or None after `MAX_PROPOSAL_ATTEMPTS` fail."""
        is_negated = self.rng.random() < self.task.negation
        for _ in range(MAX_PROPOSAL_ATTEMPTS):
            if construction.op in CONNECTIVES:
                pair = self._sample_connective_pair(construction)
            else:
                pair = self._pair_with_negative(self._propose_caption(construction, is_negated))
            if pair:
                return pair
        return None

    def _pair_with_negative(self, positive: Program | None) -> CaptionPair | None:
        if positive is None or not execute_program(positive, self.scene):
            return None
        held_out = [] if self.task.as_published else self._find_held_out(positive)
        if held_out and not self.allow_held_out:
            return None
        mutations = [self.negative_generator.sample_mutation(positive)]
        if held_out:
            mutations.append(self.negative_generator.make_held_out_mutation(positive, held_out[0]))
        candidates = (mutation() for mutation in mutations for _ in range(ATTEMPTS_PER_MUTATION))
        negatives = (
            candidate
            for candidate in candidates
            if is_well_posed_and_false(candidate, self.scene)
            and self._is_cue_free(positive, candidate)
        )
        if positive.op in QUANTIFIERS and not self.task.as_published:
            # The quantity must not change, so use the nearest match count instead of the nearest
            # quantity.
            match_count = self._count_matches(positive)
            negative = min(
                negatives,
                key=lambda candidate: abs(self._count_matches(candidate) - match_count),
                default=None,
            )
        else:
            negative = next(negatives, None)
        return (positive, negative) if negative else None

    def _sample_connective_pair(self, connective: Construction) -> CaptionPair | None:
        first_pair = self._pair_with_negative(self._propose_existential())
        second_pair = self._pair_with_negative(self._propose_existential())
        if not first_pair or not second_pair or first_pair[0] == second_pair[0]:
            return None
        captions_by_label: dict[object, list[Program]] = {True: [], False: []}
        for first_label, second_label in product([True, False], repeat=2):
            label = CONNECTIVES[connective.op](first_label, second_label)
            first_clause = first_pair[0 if first_label else 1]
            second_clause = second_pair[0 if second_label else 1]
            captions_by_label[label].append(connective.build_program(first_clause, second_clause))
        positive = self.rng.choice(captions_by_label[True])
        negative = self.rng.choice(captions_by_label[False])
        return (positive, negative) if self._is_cue_free(positive, negative) else None

    def _is_cue_free(self, positive: Program, negative: Program) -> bool:
        if self.task.as_published:
            return True
        if compute_pattern(positive) != compute_pattern(negative):
            return False
        # Mentions of held-out combinations are never true in training, and mostly true in test.
        return len(self._find_held_out(positive)) == len(self._find_held_out(negative))

    def _count_matches(self, quantified_caption: Program) -> int:
        restrictor_mask, body_mask = map(self._compute_mask, quantified_caption.inputs)
        return (restrictor_mask & body_mask).bit_count()

    def _propose_caption(self, construction: Construction, is_negated: bool) -> Program | None:
        """Sample a caption that is likely, but not guaranteed, to be true."""
        if construction.op == "exist":
            return self._propose_existential()
        if construction.op in QUANTIFIERS:
            return self._propose_quantified(construction)
        if construction.op.startswith("of_"):
            return self._propose_selection(construction)
        return self._propose_relational(construction, is_negated)

    def _propose_existential(self) -> Program:
        item = self.rng.choice(self.scene.objects)
        if self.rng.random() < THERE_IS_PROBABILITY:
            return Program("exist", (self._sample_phrase(item, NONEMPTY_ATTRIBUTE_SUBSETS),))
        subject = self._sample_phrase(item, PROPER_ATTRIBUTE_SUBSETS)
        predicate = self._sample_predicate(item, subject)
        return Program("exist", (Program("intersect", (subject, predicate)),))

    def _propose_quantified(self, quantifier: Construction) -> Program:
        item = self.rng.choice(self.scene.objects)
        subject = self._sample_phrase(item, PROPER_ATTRIBUTE_SUBSETS)
        body = self._sample_predicate(item, subject)
        requires_zero_count = (quantifier.op, quantifier.value) in _ZERO_COUNT_QUANTIFIERS
        if requires_zero_count or self.rng.random() < BODY_MUTATION_PROBABILITY:
            body = self.negative_generator.sample_mutation(body)()
        return quantifier.build_program(subject, body)

    def _propose_relational(self, relation: Construction, is_negated: bool) -> Program | None:
        reference_object = self.rng.choice(self.scene.objects)
        reference = self._sample_phrase(reference_object, NONEMPTY_ATTRIBUTE_SUBSETS)
        # A negated relation is also true if its reference matches no object.
        if is_negated and self.rng.random() < 0.25:
            reference = self.negative_generator.sample_mutation(reference)()
        if not (body := self._sample_comparison(relation, reference)):
            return None
        body = Program("not", (body,)) if is_negated else body
        if not (item := self._sample_satisfying_object(body, self.scene.all_objects_mask)):
            return None
        # Specifying the compared attribute would determine the result of the comparison.
        subsets = [
            subset for subset in NONEMPTY_ATTRIBUTE_SUBSETS if relation.attribute not in subset
        ]
        return Program("some", (self._sample_phrase(item, subsets), body))

    def _propose_selection(self, selector: Construction) -> Program | None:
        requires_pair = selector.op.startswith("of_two")
        attributes = self.rng.choice(
            SINGLE_ATTRIBUTE_SUBSETS if requires_pair else PROPER_ATTRIBUTE_SUBSETS
        )
        scopes = []
        for scope in dict.fromkeys(
            describe_object(item, attributes) for item in self.scene.objects
        ):
            object_count = self._compute_mask(scope).bit_count()
            if object_count == 2 or (object_count > 2 and not requires_pair):
                scopes.append(scope)
        if not scopes:
            return None
        scope = self.rng.choice(scopes)
        if not (selection := self._sample_comparison(selector, scope)):
            return None
        if not (item := self._sample_satisfying_object(selection, self._compute_mask(scope))):
            return None
        return Program("the", (selection, self._sample_predicate(item, scope)))

    def _sample_comparison(self, comparison: Construction, phrase: Program) -> Program | None:
        """Apply `comparison` to `phrase`, sampling a landmark if it compares distances.

        The landmark phrase must match exactly one object. Return None if none is found.
        """
        if not comparison.op.endswith("_by"):
            return comparison.build_program(phrase)
        competitor_mask = self._compute_mask(phrase)
        for _ in range(MAX_PROPOSAL_ATTEMPTS):
            item = self.rng.choice(self.scene.objects)
            landmark = self._sample_phrase(item, NONEMPTY_ATTRIBUTE_SUBSETS)
            mask = self._compute_mask(landmark)
            if mask.bit_count() == 1 and (phrase.op == "scene" or not mask & competitor_mask):
                return comparison.build_program(phrase, landmark)
        return None

    def _sample_satisfying_object(self, property_node: Program, mask: int) -> SceneObject | None:
        is_satisfied = execute_program(property_node, self.scene)
        candidates = get_mask_indices(mask)
        self.rng.shuffle(candidates)
        return next(
            (self.scene.objects[index] for index in candidates if is_satisfied(index)), None
        )

    def _sample_phrase(
        self, item: SceneObject, attribute_subsets: Sequence[Sequence[str]]
    ) -> Program:
        return describe_object(item, self.rng.choice(attribute_subsets))

    def _sample_predicate(self, item: SceneObject, subject: Program) -> Program:
        """Describe `item` using only attributes that `subject` does not specify."""
        if subject_values := get_filter_values(subject):
            return describe_object(
                item, [name for name in ATTRIBUTES if name not in subject_values]
            )
        return self._sample_phrase(item, NONEMPTY_ATTRIBUTE_SUBSETS)
