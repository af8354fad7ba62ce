"""Execute a batch of different programs, with one batched call per group of equivalent nodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redcube.logic import Program
from redcube.logic.operations import QUESTION_OPERATIONS, Type
from redcube.runtime.device import copy_to_device

OPERATION_PRIORITIES = {op: rank for rank, op in enumerate(QUESTION_OPERATIONS)}

ApplyFunction = Callable[[Sequence[Program], Tensor, Sequence[Tensor]], Tensor]
"""Maps the nodes of one group, their image indices and their stacked inputs to stacked results."""


@dataclass(slots=True)
class NodeCall:
    """One program node applied to one image. Questions about an image share equal subprograms."""

    node: Program
    image_index: int
    inputs: list["NodeCall"]
    pending_input_count: int
    consumers: list["NodeCall"] = field(default_factory=list)
    row: int = -1
    """The row of the result in the executor's table for the node's output type."""

    def list_post_order(self) -> list["NodeCall"]:
        """Return the calls of this subtree in post-order."""
        return [*(call for branch in self.inputs for call in branch.list_post_order()), self]


class BatchedExecutor:
    """Executes all programs on construction, and stores the result of every node.

    Args:
        programs: One program per question.
        image_indices: The image of each question.
        device: The device of the index tensors.
        get_group_key: Maps a node to a sortable key. Nodes whose inputs are ready and whose keys
            are equal run in one batch, the lowest key first.
        apply: Computes the results of one such batch.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        image_indices: Sequence[int],
        device: torch.device,
        get_group_key: Callable[[Program], Any],
        apply: ApplyFunction,
    ) -> None:
        self.device = device
        self.tables: dict[Type, Tensor] = {}
        self._calls: dict[tuple[object, ...], NodeCall] = {}
        self.roots = list(map(self._get_or_create_call, programs, image_indices))
        ready: dict[Any, list[NodeCall]] = defaultdict(list)
        for call in self._calls.values():
            if not call.inputs:
                ready[get_group_key(call.node)].append(call)
        while ready:
            group = ready.pop(min(ready))
            self._run_group(group, apply)
            for call in group:
                # Pop the consumers, so that no reference cycle remains for the garbage collector.
                while call.consumers:
                    consumer = call.consumers.pop()
                    consumer.pending_input_count -= 1
                    if not consumer.pending_input_count:
                        ready[get_group_key(consumer.node)].append(consumer)

    def gather_results(self, calls: Sequence[NodeCall]) -> Tensor:
        """Return the stacked results of `calls`, which must have the same output type."""
        rows = copy_to_device([call.row for call in calls], self.device)
        return self.tables[get_output_type(calls[0].node)].index_select(0, rows)

    def gather_answers(self, finalize: Callable[[Type, Tensor], Tensor]) -> Tensor:
        """Return each program's result, after `finalize` has converted all types to one shape."""
        indices_by_type = defaultdict(list)
        for index, root in enumerate(self.roots):
            indices_by_type[get_output_type(root.node)].append(index)
        outputs = [
            finalize(output_type, self.gather_results([self.roots[index] for index in indices]))
            for output_type, indices in indices_by_type.items()
        ]
        order = np.argsort([index for indices in indices_by_type.values() for index in indices])
        return torch.cat(outputs).index_select(0, copy_to_device(order, self.device))

    def _get_or_create_call(self, node: Program, image: int) -> NodeCall:
        op, branches, attribute, value = node
        inputs = [self._get_or_create_call(branch, image) for branch in branches]
        key = (image, op, attribute, value, *map(id, inputs))
        if (call := self._calls.get(key)) is None:
            call = self._calls[key] = NodeCall(node, image, inputs, len(inputs))
            for branch in inputs:
                branch.consumers.append(call)
        return call

    def _run_group(self, group: Sequence[NodeCall], apply: ApplyFunction) -> None:
        images = copy_to_device([call.image_index for call in group], self.device)
        input_calls = zip(*(call.inputs for call in group), strict=True)
        inputs = [self.gather_results(calls) for calls in input_calls]
        results = apply([call.node for call in group], images, inputs)
        output_type = get_output_type(group[0].node)
        previous_results = self.tables.get(output_type, results[:0])
        self.tables[output_type] = torch.cat([previous_results, results])
        for row, call in enumerate(group, len(previous_results)):
            call.row = row


def get_output_type(node: Program) -> Type:
    return QUESTION_OPERATIONS[node.op].output
