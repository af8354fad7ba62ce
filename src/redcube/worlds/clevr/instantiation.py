"""Instantiate a question family's template on one scene, without leaking the answer to the text.

Two rules prevent question-only bias, and neither needs statistics of earlier questions:

- A queried or compared attribute does not influence the choice of descriptions.
- A yes/no or count answer is sampled last. All template parameters but one are assigned, and the
  options for the last parameter are grouped by their text signature: the features that are
  observable without the image. A group is eligible only if it contains several answers (for the
  exception, see `_has_multiple_or_large_counts`). The answer is sampled uniformly from one group.

A set of objects is a bitmask in which bit `i` represents object `i`. An anchor is the reference
object of a `relate` or `same` node.
"""

import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from redcube.logic import Program
from redcube.logic.operations import QUESTION_OPERATIONS
from redcube.worlds.clevr.descriptions import (
    AttributeNames,
    DescriptionIndex,
    Values,
    filter_intersecting,
)
from redcube.worlds.clevr.families import ATTRIBUTES, TemplateNode
from redcube.worlds.clevr.grammar import append_filters

T = TypeVar("T")
Assignment = tuple[tuple[TemplateNode, Values], ...]
"""Template nodes paired with their parameters: attribute values, or one relation."""
Option = tuple[int, Assignment]
"""An object bitmask, and the assignment that produces it."""
Referents = dict[int, list[tuple[Assignment, list[Values]]]]
"""Per object index: the assignment of each candidate set in which the object can be identified,
and the descriptions that identify it in that set."""


class InstantiationError(Exception):
    """The partial assignment cannot be completed to a valid question."""


class SamplingConfig(NamedTuple):
    """Flags that are fixed for all attempts at one question, so that rejection cannot bias them."""

    allow_trivial_hops: bool
    """Allow a relation whose description matches the same objects without the relation."""
    allow_large_counts: bool
    """Allow a count question whose text signature group does not contain the answer zero."""


class CandidateSet(NamedTuple):
    """The input objects of a `describe` node, and the assignment that produces them."""

    mask: int
    assignment: Assignment = ()
    distractor_masks: tuple[int, ...] = ()
    """Per relation that must affect the result: the objects that only this relation excludes."""


class TemplateInstantiator:
    """One attempt to instantiate a template.

    Args:
        template: The root node of a question family.
        descriptions: The description index of the scene.
        config: The flags shared by all attempts at this question.
        rng: The source of all random choices.
    """

    def __init__(
        self,
        template: TemplateNode,
        descriptions: DescriptionIndex,
        config: SamplingConfig,
        rng: random.Random,
    ) -> None:
        self.template = template
        self.descriptions = descriptions
        self.scene = descriptions.scene
        self.config = config
        self.rng = rng
        self.values_by_node: dict[TemplateNode, Values] = {}
        self.leaked_indices: set[int] = set()  # objects whose queried attribute is in the text
        self.anchor_indices: list[int] = []

    def sample_program(self) -> Program:
        """Assign all parameters and return the program, or raise `InstantiationError`."""
        match self.template.op:
            case "query":
                self._sample_referent(self.template.inputs[0])
            case "equal":
                self._assign_attribute_comparison()
            case "exist":
                options = self._list_options(self.template.inputs[0])
                self._assign_balanced(options, bool, _has_multiple_answers)
            case "count":
                self._assign_count()
            case _:
                self._assign_count_comparison()
        return self._build_program(self.template)

    # Root operations

    def _assign_attribute_comparison(self) -> None:
        first_node, second_node = (query.inputs[0] for query in self.template.inputs)
        first_index = self._sample_referent(first_node)
        referents = self._list_referents(second_node)
        referents.pop(first_index, None)
        attribute = self.template.attribute
        first_value = self.scene.objects[first_index].attributes[attribute]
        equal_mask = self.scene.masks_by_attribute_value[attribute, first_value]
        indices_by_answer = [
            [index for index in referents if equal_mask >> index & 1 == is_equal]
            for is_equal in (0, 1)
        ]
        if not all(indices_by_answer):
            raise InstantiationError
        self._assign_referent(second_node, referents, self._sample_uniform(indices_by_answer))

    def _assign_count(self) -> None:
        set_node = self.template.inputs[0]
        # A `union`, or a `same` with no description after it, rarely or never has a count of zero.
        is_zero_optional = self.config.allow_large_counts or set_node.op != "describe"
        is_eligible = _has_multiple_or_large_counts if is_zero_optional else _has_zero_and_nonzero
        self._assign_balanced(self._list_options(set_node), int.bit_count, is_eligible)

    def _assign_count_comparison(self) -> None:
        operands = [count.inputs[0] for count in self.template.inputs]
        stride = self._sample_uniform((1, -1))
        fixed_node, varied_node = operands[::stride]
        fixed_count = self._assign_random_option(self._list_options(fixed_node)).bit_count()
        options = self._list_options(varied_node)
        # As in CLEVR, two hops have different anchors, and an inequality without hops has no tie.
        if len(set(self.anchor_indices)) < len(self.anchor_indices):
            raise InstantiationError
        if not self.anchor_indices and self.template.op != "equal_integer":
            options = [option for option in options if option[0].bit_count() != fixed_count]
        compare = QUESTION_OPERATIONS[self.template.op].apply

        def compute_answer(mask: int) -> int:
            return compare(self.scene, self.template, *(fixed_count, mask.bit_count())[::stride])

        self._assign_balanced(options, compute_answer, _has_multiple_answers)

    def _assign_balanced(
        self,
        options: Iterable[Option],
        compute_answer: Callable[[int], int],
        is_eligible: Callable[[Sequence[int]], bool],
    ) -> None:
        """Sample a text signature group, then one of its answers, then an option, and assign it.

        Args:
            options: The options for the last unassigned parameter.
            compute_answer: Maps the bitmask of an option to the answer.
            is_eligible: Given the distinct answers of a group, whether it may be sampled.
        """
        # Without the image, values and relations are interchangeable unless they occur elsewhere
        # in the question: the count of "red things left of the red thing" is always zero.
        used_values = {value: value for values in self.values_by_node.values() for value in values}
        for axis in self.descriptions.schema.axes:
            if not used_values.keys().isdisjoint(axis):
                used_values.update(zip(axis, axis, strict=True))
        groups: dict[Hashable, dict[int, list[Assignment]]] = {}
        for mask, assignment in options:
            signature = tuple(
                [used_values.get(value) for _, values in assignment for value in values]
            )
            groups.setdefault(signature, {}).setdefault(compute_answer(mask), []).append(assignment)
        eligible_groups = [group for group in groups.values() if is_eligible(list(group))]
        group = self._sample_uniform(eligible_groups)
        assignments = self._sample_uniform(list(group.values()))
        self.values_by_node.update(self._sample_uniform(assignments))

    # Sets of objects

    def _list_options(self, node: TemplateNode) -> list[Option]:
        """Assign all parameters in the subtree of `node` but the last, and list its options."""
        if node.op == "union":
            return self._list_union_options(node)
        if node.op == "same":
            return self._list_same_options(node)
        source = node.inputs[0]
        candidate_sets = self._list_candidate_sets(source)
        attributes = self._sample_attributes(node)
        descriptions = self.descriptions.by_attributes[attributes]
        # After a relation, a description that matches an object can still give an empty set.
        # Otherwise an empty set requires a description that matches no object in the scene.
        if source.op not in ("relate", "intersect"):
            descriptions = descriptions + self.descriptions.sample_nonmatching(attributes, self.rng)
        return [
            (mask & candidate_mask, (*assignment, (node, values)))
            for candidate_mask, assignment, distractor_masks in candidate_sets
            for values, mask in filter_intersecting(distractor_masks, descriptions)
        ]

    def _list_union_options(self, node: TemplateNode) -> list[Option]:
        def list_operand_options(operand: TemplateNode) -> list[Option]:
            options = self._list_options(operand)
            if operand.inputs[0].op == "relate":
                return [option for option in options if option[0]]
            return [option for option in options if option[0] != self.scene.all_objects_mask]

        fixed_node, varied_node = node.inputs[:: self._sample_uniform((1, -1))]
        fixed_mask = self._assign_random_option(list_operand_options(fixed_node))
        return [
            (fixed_mask | mask, assignment)
            for mask, assignment in list_operand_options(varied_node)
            if mask != fixed_mask
        ]

    def _list_same_options(self, node: TemplateNode) -> list[Option]:
        """List the anchor descriptions of a `same` node that no description follows."""
        anchor_node = node.inputs[0].inputs[0]
        attributes = self._sample_attributes(anchor_node)
        return [
            (self._apply_same(node, mask.bit_length() - 1), ((anchor_node, values),))
            for values, mask in self.descriptions.by_attributes[attributes]
            if mask.bit_count() == 1
        ]

    def _list_candidate_sets(self, node: TemplateNode) -> list[CandidateSet]:
        match node.op:
            case "scene":
                return [CandidateSet(self.scene.all_objects_mask)]
            case "same":
                return [CandidateSet(self._apply_same(node, self._sample_anchor(node.inputs[0])))]
            case "relate":
                anchor_index = self._sample_anchor(node.inputs[0])
                return [
                    self._apply_relation(node, anchor_index, relation)
                    for relation in self.descriptions.schema.relations
                ]
            case "intersect":
                first_options = [
                    (mask, assignment)
                    for mask, assignment, _ in self._list_candidate_sets(node.inputs[0])
                    if mask
                ]
                first = self._assign_random_option(first_options)
                return [
                    CandidateSet(first & second, assignment, (first & ~second, second & ~first))
                    for second, assignment, _ in self._list_candidate_sets(node.inputs[1])
                ]
            case _:
                return [CandidateSet(self._assign_random_option(self._list_union_options(node)))]

    def _apply_relation(self, node: TemplateNode, anchor_index: int, relation: str) -> CandidateSet:
        mask = self.scene.relations[relation][anchor_index]
        complement = self.scene.all_objects_mask & ~mask
        distractor_masks = () if self.config.allow_trivial_hops else (complement,)
        return CandidateSet(mask, ((node, (relation,)),), distractor_masks)

    def _apply_same(self, node: TemplateNode, anchor_index: int) -> int:
        return QUESTION_OPERATIONS["same"].apply(self.scene, node, anchor_index)

    def _sample_attributes(self, node: TemplateNode) -> AttributeNames:
        """Sample the attributes by which the `describe` node `node` filters."""
        if node.attribute:
            return (node.attribute,)
        excluded_attributes = (node.excluded_attribute,)
        if node.inputs[0].op == "relate":
            # Long descriptions rarely allow both answers, so sample uniformly over descriptions
            # rather than over attribute subsets.
            values, _ = self._sample_uniform(self.descriptions.find_matching(excluded_attributes))
            return tuple([self.descriptions.attribute_by_value[value] for value in values])
        return self._sample_uniform(self.descriptions.list_attribute_subsets(excluded_attributes))

    # Single objects

    def _list_referents(self, unique_node: TemplateNode) -> Referents:
        """Assign the anchors below `unique_node`, and list the objects that it can refer to."""
        node = unique_node.inputs[0]
        excluded_attributes = node.excluded_attribute, self.template.attribute
        referents: Referents = {}
        for mask, assignment, distractor_masks in self._list_candidate_sets(node.inputs[0]):
            unique = self.descriptions.find_unique(mask, distractor_masks, excluded_attributes)
            for index, descriptions in unique.items():
                if index not in self.leaked_indices:
                    referents.setdefault(index, []).append((assignment, descriptions))
        return referents

    def _assign_referent(
        self, unique_node: TemplateNode, referents: Referents, indices: Sequence[int]
    ) -> int:
        """Sample an object from `indices`, assign a description of it, and return its index."""
        index = self._sample_uniform(indices)
        options = [
            (assignment, values)
            for assignment, descriptions in referents[index]
            for values in descriptions
        ]
        assignment, values = self._sample_uniform(options)
        self.values_by_node[unique_node.inputs[0]] = values
        self.values_by_node.update(assignment)
        return index

    def _sample_referent(self, unique_node: TemplateNode) -> int:
        referents = self._list_referents(unique_node)
        return self._assign_referent(unique_node, referents, list(referents))

    def _sample_anchor(self, unique_node: TemplateNode) -> int:
        """Sample the reference object of a `relate` or `same` node, and return its index."""
        index = self._sample_referent(unique_node)
        self.anchor_indices.append(index)
        queried_attribute = self.template.attribute
        # As in CLEVR, an anchor's description may include the queried attribute. The anchor is
        # unique without that value, so the value carries no information about other objects.
        if queried_attribute and not self.descriptions.one_word and self.rng.random() < 0.5:
            value = self.scene.objects[index].attributes[queried_attribute]
            self.values_by_node[unique_node.inputs[0]] += (value,)
            self.leaked_indices.add(index)
        return index

    # Sampling and program construction

    def _sample_uniform(self, items: Sequence[T]) -> T:
        if not items:
            raise InstantiationError
        return items[int(self.rng.random() * len(items))]

    def _assign_random_option(self, options: Sequence[Option]) -> int:
        """Sample one of `options`, apply its assignment, and return its bitmask."""
        mask, assignment = self._sample_uniform(options)
        self.values_by_node.update(assignment)
        return mask

    def _build_program(self, node: TemplateNode) -> Program:
        inputs = tuple([self._build_program(child) for child in node.inputs])
        values = self.values_by_node.get(node, ())
        if node.op != "describe":
            return Program(node.op, inputs, node.attribute, *values)
        by_attribute = {self.descriptions.attribute_by_value[value]: value for value in values}
        filters = [(name, by_attribute[name]) for name in ATTRIBUTES if name in by_attribute]
        return append_filters(inputs[0], filters)


def _has_multiple_answers(answers: Sequence[int]) -> bool:
    return len(answers) > 1


def _has_zero_and_nonzero(counts: Sequence[int]) -> bool:
    """If every group contains zero, no text signature has a better question-only guess than 0."""
    return _has_multiple_answers(counts) and 0 in counts


def _has_multiple_or_large_counts(counts: Sequence[int]) -> bool:
    """Also accept a single count above 2, which is hard to predict from the text alone."""
    return _has_multiple_answers(counts) or counts[0] > 2
