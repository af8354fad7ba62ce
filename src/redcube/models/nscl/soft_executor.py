"""Differentiable versions of the operations of `logic`, so that answers supervise perception.

A set is a membership probability per object. An object, a count, a value and a boolean are each a
distribution. Objects are assumed independent. The last column of each result is the log-probability
that every `unique` in its subtree matched exactly one object, that is, that it is well posed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from redcube.logic import Program, Schema
from redcube.logic.operations import Type
from redcube.logic.traces import NO_REFERENT, TraceStep
from redcube.models.programs.batched_executor import (
    OPERATION_PRIORITIES,
    BatchedExecutor,
    NodeCall,
    get_output_type,
)
from redcube.runtime.device import copy_to_device
from redcube.utils.errors import RedcubeError

EPSILON = 1e-6


class SceneProbabilities(NamedTuple):
    """Probabilities. Concepts, attributes and relations are in the order of the schema."""

    present: Tensor
    """[images, objects]"""
    concept_membership: Tensor
    """[images, concepts, objects]"""
    values: Tensor
    """[images, attributes, objects, concepts]: a distribution over the last axis."""
    related: Tensor
    """[images, relations, i, j]: the probability that j has the relation to i (j is left of i)."""
    same: Tensor
    """[images, attributes, i, j]"""


class SoftExecution:
    def __init__(
        self,
        programs: Sequence[Program],
        image_rows: Sequence[int],
        scene_probabilities: SceneProbabilities,
        schema: Schema,
    ) -> None:
        self.scene_probabilities = scene_probabilities
        self._schema_indices = {
            name: index
            for names in (schema.values, schema.attributes, schema.relations)
            for index, name in enumerate(names)
        }
        self._outcomes = {
            Type.INTEGER: [str(count) for count in range(scene_probabilities.present.shape[1] + 1)],
            Type.BOOLEAN: ["no", "yes"],
            Type.VALUE: list(schema.values),
        }
        self.execution = BatchedExecutor(
            programs,
            image_rows,
            scene_probabilities.present.device,
            lambda node: OPERATION_PRIORITIES[node.op],
            self._execute_nodes,
        )

    def compute_answer_probabilities(self, answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return answer probabilities [programs, answers] and log P(well posed) [programs, 1].

        The answer probabilities are conditional on the question being well posed.
        """

        def map_to_answers(result_type: Type, results: Tensor) -> Tensor:
            columns = {outcome: index for index, outcome in enumerate(self._outcomes[result_type])}
            zero_column = len(columns) + 1
            well_posed_column = len(columns)
            answer_columns = [columns.get(answer, zero_column) for answer in answers]
            return F.pad(results, (0, 1))[:, [*answer_columns, well_posed_column]]

        mapped = self.execution.gather_answers(map_to_answers)
        return mapped[:, :-1], mapped[:, -1:]

    def build_trace_step(self, call: NodeCall, object_count: int) -> TraceStep:
        *result, log_well_posed = self.execution.gather_results([call])[0].tolist()
        is_well_posed = log_well_posed > math.log(0.5)
        if call.node.op == "unique" and not is_well_posed:
            return TraceStep(call.node.token, weights=[0.0] * object_count, value=NO_REFERENT)
        if outcomes := self._outcomes.get(get_output_type(call.node)):
            most_probable = outcomes[result.index(max(result))]
            return TraceStep(call.node.token, value=most_probable if is_well_posed else NO_REFERENT)
        return TraceStep(call.node.token, weights=result[:object_count])

    def _execute_nodes(
        self, nodes: Sequence[Program], image_indices: Tensor, inputs: Sequence[Tensor]
    ) -> Tensor:
        values = [tensor[:, :-1] for tensor in inputs]
        log_well_posed = sum(
            (tensor[:, -1:] for tensor in inputs),
            image_indices.new_zeros(len(image_indices), 1).float(),
        )
        if nodes[0].op != "unique":
            results = self._apply_operation(nodes, image_indices, *values)
            return torch.cat([results, log_well_posed], dim=1)
        complement = 1 + EPSILON - values[0]
        odds = (values[0] + EPSILON**3) / complement
        total = odds.sum(dim=1, keepdim=True)
        log_exactly_one = total.log() + complement.log().sum(dim=1, keepdim=True)
        return torch.cat([odds / total, log_well_posed + log_exactly_one.clamp(max=0)], dim=1)

    def _apply_operation(
        self, nodes: Sequence[Program], image_indices: Tensor, *values: Tensor
    ) -> Tensor:
        scene = self.scene_probabilities

        def select_rows(table: Tensor) -> Tensor:
            schema_indices = copy_to_device(
                [self._schema_indices[node.value or node.attribute] for node in nodes],
                image_indices.device,
            )
            return table.flatten(0, 1).index_select(
                0, image_indices * table.shape[1] + schema_indices
            )

        def propagate(table: Tensor) -> Tensor:
            return (values[0][..., None] * select_rows(table)).sum(dim=1).clamp(max=1)

        match nodes[0].op, values:
            case "scene", _:
                return scene.present[image_indices]
            case "filter", [members]:
                return members * select_rows(scene.concept_membership)
            case "relate", _:
                return propagate(scene.related)
            case "same", _:
                return propagate(scene.same)
            case "query", _:
                return propagate(scene.values)
            case "union", [first, second]:
                return 1 - (1 - first) * (1 - second)
            case "intersect", [first, second]:
                return first * second
            case "count", [members]:
                return compute_count_distribution(members)
            case "exist", [members]:
                return _to_boolean_distribution(1 - (1 - members).prod(dim=1))
            case ("less_than", [low, high]) | ("greater_than", [high, low]):
                return _to_boolean_distribution(
                    (low.cumsum(dim=1)[:, :-1] * high[:, 1:]).sum(dim=1)
                )
            case (("equal" | "equal_integer"), [first, second]):
                return _to_boolean_distribution((first * second).sum(dim=1))
        raise RedcubeError(f"nscl cannot execute the operation {nodes[0].op!r}.")


def compute_count_distribution(members: Tensor) -> Tensor:
    """Map membership probabilities [n, objects] to a distribution over counts [n, objects + 1]."""
    counts = members.new_ones(len(members), 1)
    for probability in members.split(1, dim=1):
        counts = F.pad(counts, (0, 1)).lerp(F.pad(counts, (1, 0)), probability)
    return counts


def _to_boolean_distribution(probability: Tensor) -> Tensor:
    return torch.stack([1 - probability, probability], dim=1).clamp(0, 1)
