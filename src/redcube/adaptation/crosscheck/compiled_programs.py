"""Compile many programs into one instruction list, and interpret it on candidate scenes.

The scene search runs every program on thousands of candidate scenes per image, for which the
executor is too slow. The tests check that this interpreter gives the executor's answers.

An outcome is an index into `get_outcome_names(schema)`, or `ILL_POSED`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from redcube.logic import Program, Schema
from redcube.utils.errors import get_registered
from redcube.utils.jit import compile_kernel

MAX_OBJECTS = 20  # in a candidate scene
ILL_POSED = -1

# Outcome codes: the counts from 0, then no and yes, then the attribute values.
NO = MAX_OBJECTS + 1
YES = MAX_OBJECTS + 2
FIRST_VALUE = MAX_OBJECTS + 3

SCENE = 0
FILTER = 1
UNIQUE = 2
RELATE = 3
SAME = 4
UNION = 5
INTERSECT = 6
COUNT = 7
EXIST = 8
QUERY = 9
EQUAL = 10
LESS_THAN = 11
GREATER_THAN = 12
OPCODES = {
    "scene": SCENE,
    "filter": FILTER,
    "unique": UNIQUE,
    "relate": RELATE,
    "same": SAME,
    "union": UNION,
    "intersect": INTERSECT,
    "count": COUNT,
    "exist": EXIST,
    "query": QUERY,
    "equal": EQUAL,
    "equal_integer": EQUAL,
    "less_than": LESS_THAN,
    "greater_than": GREATER_THAN,
}
"""The operations that `run_instructions` implements."""


class CompiledPrograms(NamedTuple):
    """Programs as a list of instructions. Instruction i writes its result to register i."""

    instructions: NDArray[np.int32]
    """[instructions, 4]: the opcode, two input registers, and a value, relation or attribute."""
    outputs: NDArray[np.int32]
    """[programs]: the register that holds each program's outcome."""
    first_codes: NDArray[np.int32]
    """Attribute a has the value codes from `first_codes[a]` up to `first_codes[a + 1]`."""
    axis_count: int

    @classmethod
    def from_programs(cls, programs: Sequence[Program], schema: Schema) -> Self:
        """Compile `programs`, whose attributes, values and relations `schema` defines.

        Raises:
            RedcubeError: If a program has an operation that is not in `OPCODES`.
        """
        pairs = ((name, value) for name, values in schema.attributes.items() for value in values)
        value_codes = {pair: code for code, pair in enumerate(pairs, FIRST_VALUE)}
        attributes = list(schema.attributes)
        registers: dict[tuple[int, ...], int] = {}  # Equal subprograms are compiled once.

        def compile_node(node: Program) -> int:
            opcode = get_registered("program operation for crosscheck", node.op, OPCODES)
            first, second, *_ = *map(compile_node, node.inputs), 0, 0
            if opcode == FILTER:
                argument = value_codes[node.attribute, node.value]
            elif opcode == RELATE:
                argument = schema.relations.index(node.value)
            else:
                argument = attributes.index(node.attribute) if node.attribute else 0
            return registers.setdefault((opcode, first, second, argument), len(registers))

        outputs = np.array([compile_node(program) for program in programs], np.int32)
        sizes = [FIRST_VALUE, *map(len, schema.attributes.values())]
        instructions = np.array(list(registers), np.int32)
        return cls(instructions, outputs, np.cumsum(sizes, dtype=np.int32), len(schema.axes))


class SceneCandidates(NamedTuple):
    """Candidate scenes of one image. Scene s uses its first `counts[s]` object slots."""

    counts: NDArray[np.int32]
    """[scenes]"""
    attribute_codes: NDArray[np.int32]
    """[scenes, MAX_OBJECTS, attributes]"""
    positions: NDArray[np.float32]
    """[scenes, MAX_OBJECTS, axes]"""


def get_outcome_names(schema: Schema) -> list[str]:
    """Return the answer that each outcome code denotes under `schema`."""
    return [*map(str, range(MAX_OBJECTS + 1)), "no", "yes", *schema.values]


@compile_kernel
def run_instructions(
    programs: CompiledPrograms,
    object_count: int,
    attribute_codes: NDArray,
    positions: NDArray,
    registers: NDArray,
) -> None:
    """Run `programs` on one scene. A set of objects is represented as a bit mask.

    Args:
        programs: The instructions to run.
        object_count: The number of objects in the scene.
        attribute_codes: [MAX_OBJECTS, attributes].
        positions: [MAX_OBJECTS, axes].
        registers: From `allocate_registers`. It receives each instruction's result, followed by
            the object mask of each attribute value, and of each relation and object.
    """
    instructions = programs.instructions
    value_offset = len(instructions)
    relation_offset = value_offset + programs.first_codes[-1]
    registers[value_offset:] = 0
    for i in range(object_count):
        for attribute in range(attribute_codes.shape[1]):
            registers[value_offset + attribute_codes[i, attribute]] |= 1 << i
        for j in range(object_count):
            for axis in range(programs.axis_count):
                if i != j:
                    relation = 2 * axis + (positions[j, axis] > positions[i, axis])
                    registers[relation_offset + relation * MAX_OBJECTS + i] |= 1 << j

    for index in range(len(instructions)):
        opcode = instructions[index, 0]
        first = registers[instructions[index, 1]]
        second = registers[instructions[index, 2]]
        argument = instructions[index, 3]
        if opcode == SCENE:
            value = (1 << object_count) - 1
        elif first == ILL_POSED or second == ILL_POSED:
            value = ILL_POSED
        elif opcode == FILTER:
            value = first & registers[value_offset + argument]
        elif opcode == UNIQUE:
            value = _count_bits(first - 1) if _count_bits(first) == 1 else ILL_POSED
        elif opcode == QUERY:
            value = attribute_codes[first, argument]
        elif opcode == RELATE:
            value = registers[relation_offset + argument * MAX_OBJECTS + first]
        elif opcode == COUNT:
            value = _count_bits(first)
        elif opcode == EXIST:
            value = NO + (first != 0)
        elif opcode == SAME:
            value = registers[value_offset + attribute_codes[first, argument]] & ~(1 << first)
        elif opcode == UNION:
            value = first | second
        elif opcode == INTERSECT:
            value = first & second
        elif opcode == LESS_THAN:
            value = NO + (first < second)
        elif opcode == GREATER_THAN:
            value = NO + (first > second)
        elif opcode == EQUAL:
            value = NO + (first == second)
        else:
            raise ValueError("An instruction has an opcode that is not in OPCODES.")
        registers[index] = value


@compile_kernel
def _count_bits(mask: int) -> int:
    bit_count = 0
    while mask:
        mask &= mask - 1
        bit_count += 1
    return bit_count


@compile_kernel
def allocate_registers(programs: CompiledPrograms) -> NDArray:
    """Return the zeroed registers that `run_instructions` needs for `programs`."""
    mask_count = programs.first_codes[-1] + 2 * programs.axis_count * MAX_OBJECTS
    return np.zeros(len(programs.instructions) + mask_count, np.int32)


@compile_kernel
def compute_consensus_answers(
    programs: CompiledPrograms, scenes: SceneCandidates, min_scene_count: int
) -> NDArray:
    """Return the outcome of each of `programs` on `scenes`, or `ILL_POSED` without a consensus.

    A consensus needs `min_scene_count` scenes that give one outcome, and none that gives another.
    """
    registers = allocate_registers(programs)
    consensus = np.full(len(programs.outputs), ILL_POSED, np.int16)
    votes = np.zeros(len(programs.outputs), np.int32)
    for scene in range(len(scenes.counts)):
        run_instructions(
            programs,
            scenes.counts[scene],
            scenes.attribute_codes[scene],
            scenes.positions[scene],
            registers,
        )
        for program in range(len(consensus)):
            outcome = registers[programs.outputs[program]]
            if outcome == ILL_POSED:
                continue
            if votes[program] == 0 or consensus[program] == outcome:
                consensus[program] = outcome
                votes[program] += 1
            else:  # The remaining scenes cannot bring this count back to 0.
                votes[program] = -len(scenes.counts) - 1
    consensus[votes < min_scene_count] = ILL_POSED
    return consensus
