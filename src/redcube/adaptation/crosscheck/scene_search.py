"""Sample the scenes that explain one image's answers, with simulated annealing and MCMC."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redcube.adaptation.crosscheck.compiled_programs import (
    ILL_POSED,
    MAX_OBJECTS,
    CompiledPrograms,
    SceneCandidates,
    allocate_registers,
    run_instructions,
)
from redcube.utils.jit import compile_kernel

# The cumulative probabilities of the move types. The remaining moves resample one attribute.
ADD_THRESHOLD = 0.15
REMOVE_THRESHOLD = 0.2
REPOSITION_THRESHOLD = 0.35
SWAP_THRESHOLD = 0.55


class SearchParameters(NamedTuple):
    """The search's fields of `CrosscheckConfig`, in a type that numba accepts."""

    object_cost: float
    mcmc_chains: int
    mcmc_steps: int
    initial_temperature: float
    scene_samples: int


@compile_kernel
def sample_scenes_mcmc(
    programs: CompiledPrograms, evidence: NDArray, parameters: SearchParameters, seed: int
) -> SceneCandidates:
    """Sample scenes in proportion to how well they explain one image's evidence.

    Several chains are annealed. The best one continues at temperature 1 and gives the samples.

    Args:
        programs: The compiled probes.
        evidence: [programs, outcomes]: the log-odds that each outcome adds to a scene's score.
            A program that is ill posed on a scene adds nothing.
        parameters: The hyperparameters of the search.
        seed: Seeds numba's random generator in the calling thread.
    """
    np.random.seed(seed)
    sample_count = parameters.scene_samples
    attribute_count = len(programs.first_codes) - 1
    slot_count = max(parameters.mcmc_chains, sample_count) + 1  # The last slot holds proposals.
    scenes = SceneCandidates(
        np.zeros(slot_count, np.int32),
        np.zeros((slot_count, MAX_OBJECTS, attribute_count), np.int32),
        np.zeros((slot_count, MAX_OBJECTS, programs.axis_count), np.float32),
    )
    object_cost = parameters.object_cost
    step_count = parameters.mcmc_steps
    temperature = parameters.initial_temperature
    scores = np.zeros(parameters.mcmc_chains)
    for chain in range(parameters.mcmc_chains):
        scores[chain] = _run_metropolis(
            programs, evidence, object_cost, scenes, chain, step_count, temperature
        )
    previous_slot = int(scores.argmax())
    for slot in range(sample_count):
        _copy_scene(scenes, previous_slot, slot)
        _run_metropolis(
            programs, evidence, object_cost, scenes, slot, step_count // sample_count, 1.0
        )
        previous_slot = slot
    return SceneCandidates(
        scenes.counts[:sample_count],
        scenes.attribute_codes[:sample_count],
        scenes.positions[:sample_count],
    )


@compile_kernel
def _run_metropolis(
    programs: CompiledPrograms,
    evidence: NDArray,
    object_cost: float,
    scenes: SceneCandidates,
    slot: int,
    step_count: int,
    initial_temperature: float,
) -> float:
    """Update the scene in `slot` while the temperature decays to 1. Return its final score."""
    registers = allocate_registers(programs)
    proposal_slot = len(scenes.counts) - 1
    attribute_codes = scenes.attribute_codes[proposal_slot]
    positions = scenes.positions[proposal_slot]
    outputs = programs.outputs
    score = -np.inf
    for step in range(step_count + 1):
        _copy_scene(scenes, slot, proposal_slot)
        if step:
            scenes.counts[proposal_slot] = _propose_move(
                programs.first_codes, scenes.counts[proposal_slot], attribute_codes, positions
            )
        object_count = scenes.counts[proposal_slot]
        run_instructions(programs, object_count, attribute_codes, positions, registers)
        proposal_score = -object_cost * object_count
        for program in range(len(outputs)):
            if registers[outputs[program]] != ILL_POSED:
                proposal_score += evidence[program, registers[outputs[program]]]
        temperature = initial_temperature ** (1 - step / step_count)
        if proposal_score - score >= temperature * np.log(np.random.random()):
            _copy_scene(scenes, proposal_slot, slot)
            score = proposal_score
    return score


@compile_kernel
def _propose_move(
    first_codes: NDArray, object_count: int, attribute_codes: NDArray, positions: NDArray
) -> int:
    """Add, remove or reposition an object, or swap or resample one attribute, in place.

    Return the new object count.
    """
    move = np.random.random()
    if object_count == 0 or (move < ADD_THRESHOLD and object_count < MAX_OBJECTS):
        for attribute in range(attribute_codes.shape[1]):
            attribute_codes[object_count, attribute] = np.random.randint(
                first_codes[attribute], first_codes[attribute + 1]
            )
        for axis in range(positions.shape[1]):
            positions[object_count, axis] = np.random.random()
        return object_count + 1
    index = np.random.randint(object_count)
    other_index = np.random.randint(object_count)
    attribute = np.random.randint(attribute_codes.shape[1])
    if move < REMOVE_THRESHOLD:
        attribute_codes[index] = attribute_codes[object_count - 1]
        positions[index] = positions[object_count - 1]
        return object_count - 1
    if move < REPOSITION_THRESHOLD and positions.shape[1]:
        positions[index, np.random.randint(positions.shape[1])] = np.random.random()
    elif move < SWAP_THRESHOLD and index != other_index:
        code = attribute_codes[index, attribute]
        attribute_codes[index, attribute] = attribute_codes[other_index, attribute]
        attribute_codes[other_index, attribute] = code
    else:
        attribute_codes[index, attribute] = np.random.randint(
            first_codes[attribute], first_codes[attribute + 1]
        )
    return object_count


@compile_kernel
def _copy_scene(scenes: SceneCandidates, source_slot: int, target_slot: int) -> None:
    scenes.counts[target_slot] = scenes.counts[source_slot]
    for index in range(scenes.counts[source_slot]):
        for attribute in range(scenes.attribute_codes.shape[2]):
            code = scenes.attribute_codes[source_slot, index, attribute]
            scenes.attribute_codes[target_slot, index, attribute] = code
        for axis in range(scenes.positions.shape[2]):
            scenes.positions[target_slot, index, axis] = scenes.positions[source_slot, index, axis]
