"""Hard negatives: small mutations that may make a true caption false."""

import random
from collections.abc import Callable
from functools import partial

from redcube.logic import Combination, Program, Scene
from redcube.logic.captions import QUANTIFIERS, SCALES
from redcube.worlds.shapeworld.cues import get_equivalence_key
from redcube.worlds.shapeworld.forms import Construction
from redcube.worlds.shapeworld.phrases import build_noun_phrase, get_filter_values, is_noun_phrase
from redcube.worlds.shapeworld.task import ShapeWorldTask

Mutation = Callable[[], Program]
"""Returns a mutated program. The target node is fixed; each call samples a new replacement."""

OPPOSITES = {
    **{name: scale.opposite for name, scale in SCALES.items()},
    "closer": "farther",
    "farther": "closer",
    "shares": "differs",
    "differs": "shares",
}


class HardNegativeGenerator:
    """Creates mutations of one scene's captions. The caller must check that a result is false."""

    def __init__(self, task: ShapeWorldTask, scene: Scene, rng: random.Random) -> None:
        self.task = task
        self.rng = rng
        self.scene_values = {
            name: list(dict.fromkeys(item.attributes[name] for item in scene.objects))
            for name in task.allowed
        }

    def sample_mutation(self, node: Program) -> Mutation:
        """Sample one of the paper's mutations of `node`, with the paper's weights.

        Mutations that create a text-only cue are used only if `task.as_published` is set.
        """
        if is_noun_phrase(node):
            attributes = list(get_filter_values(node))
            if len(attributes) > 1:
                attributes = self.rng.choice([attributes[:1], attributes[1:], attributes])
            return partial(self._resample_values, node, attributes)
        if node.op == "exist" and sum(child.op == "filter" for child in node.iterate_nodes()) == 1:
            return partial(self._substitute_absent_value, node)
        random_value = self.rng.random()
        if node.op in QUANTIFIERS and self.task.as_published and random_value < 0.5:
            return self._mutate_quantifier(node, random_value)
        if node.op == "not" and self.task.as_published and random_value < 0.5:
            return lambda: node.inputs[0]
        if node.op.startswith("of_"):
            return (
                self._invert_relation(node) if random_value < 0.5 else self._replace_relation(node)
            )
        if node.op.startswith("stands") or node.op in OPPOSITES:
            return self._mutate_relation(node, random_value)
        input_indices = [index for index, child in enumerate(node.inputs) if child.op != "scene"]
        return self._mutate_input(node, self.rng.choice(input_indices))

    def make_held_out_mutation(self, caption: Program, combination: Combination) -> Mutation:
        """Return a mutation that replaces the held-out `combination` in `caption` with another.

        A replacement has a higher weight if each of its values occurs in the scene.
        """
        alternatives = [other for other in self.task.held_out if other != combination]
        alternatives = alternatives or [combination]
        preferred = [
            other
            for other in alternatives
            if all(value in self.scene_values[name] for name, value in other.items())
        ]
        weighted_alternatives = preferred * len(alternatives) + alternatives

        def substitute_values(node: Program, replacement: Combination) -> Program:
            is_match = node.op == "filter" and node.value == combination[node.attribute]
            inputs = tuple(substitute_values(child, replacement) for child in node.inputs)
            return node._replace(
                inputs=inputs, value=replacement[node.attribute] if is_match else node.value
            )

        return lambda: substitute_values(caption, self.rng.choice(weighted_alternatives))

    def _mutate_input(self, node: Program, index: int) -> Mutation:
        child = node.inputs[index]
        is_unnegated_relation = node.op == "some" and index == 1 and child.op != "not"
        may_negate = self.task.negation and self.task.as_published
        if may_negate and is_unnegated_relation and self.rng.random() < 0.5:
            mutation: Mutation = partial(Program, "not", (child,))
        else:
            mutation = self.sample_mutation(child)
        before = node.inputs[:index]
        after = node.inputs[index + 1 :]
        return lambda: Program(node.op, (*before, mutation(), *after), node.attribute, node.value)

    def _mutate_relation(self, node: Program, random_value: float) -> Mutation:
        if random_value < 0.5 or not (node.value or self.task.as_published):
            return self._mutate_input(node, 0)
        return self._invert_relation(node) if random_value < 0.75 else self._replace_relation(node)

    def _resample_values(self, phrase: Program, attributes: list[str]) -> Program:
        """Replace the values of `attributes` with other values in the scene, if there are any."""
        values = dict(get_filter_values(phrase))
        for name in attributes:
            alternatives = [value for value in self.scene_values[name] if value != values[name]]
            values[name] = self.rng.choice(alternatives or self.task.allowed[name])
        return build_noun_phrase(**values)

    def _substitute_absent_value(self, node: Program) -> Program:
        """Replace the only filter value with one that does not occur in the scene.

        An existential caption with one filter would remain true for any value that does occur.
        """
        if node.op != "filter":
            return node._replace(inputs=tuple(map(self._substitute_absent_value, node.inputs)))
        absent_values = [
            value
            for value in self.task.allowed[node.attribute]
            if value not in self.scene_values[node.attribute]
        ]
        return node._replace(value=self.rng.choice(absent_values or [node.value]))

    def _invert_relation(self, node: Program) -> Mutation:
        op = OPPOSITES.get(node.op, node.op)
        value = OPPOSITES.get(node.value, node.value)
        opposite = Construction(op, node.attribute, value)
        return self._replace_construction(node, lambda other: other == opposite)

    def _replace_relation(self, node: Program) -> Mutation:
        """Replace the relation with another of the same arity.

        Unless `task.as_published` is set, it must also have the same equivalence key.
        """
        key = get_equivalence_key(node)
        return self._replace_construction(
            node,
            lambda other: (
                other.op.endswith("_by") == node.op.endswith("_by")
                and (self.task.as_published or get_equivalence_key(other) == key)
            ),
        )

    def _mutate_quantifier(self, node: Program, random_value: float) -> Mutation:
        """Use an adjacent quantity, another modifier, another quantity or any other quantifier.

        `random_value` is uniform in [0, 0.5), and selects among these with weights 3:1:1:1.
        """
        if random_value < 3 / 12:
            values = [other.value for other in self.task.constructions if other.op == node.op]
            index = values.index(node.value)
            adjacent_values = values[max(0, index - 1) : index + 2]
            return self._replace_construction(
                node, lambda other: other.op == node.op and other.value in adjacent_values
            )
        if random_value < 4 / 12:
            return self._replace_construction(node, lambda other: other.value == node.value)
        return self._replace_construction(
            node, lambda other: random_value >= 5 / 12 or other.op == node.op
        )

    def _replace_construction(
        self, node: Program, is_eligible: Callable[[Construction], bool]
    ) -> Mutation:
        current = Construction(node.op, node.attribute, node.value)
        alternatives = [
            other for other in self.task.constructions if other != current and is_eligible(other)
        ]
        return lambda: self.rng.choice(alternatives or [current]).build_program(*node.inputs)
