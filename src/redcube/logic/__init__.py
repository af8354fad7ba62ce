"""Scenes, programs and the executor. This package is independent of any specific world."""

from redcube.logic.executor import IllPosedError, compute_answer, execute_program, find_referents
from redcube.logic.program import Program
from redcube.logic.scene import Scene, SceneObject, get_mask_indices
from redcube.logic.schema import Combination, Schema

__all__ = [
    "Combination",
    "IllPosedError",
    "Program",
    "Scene",
    "SceneObject",
    "Schema",
    "compute_answer",
    "execute_program",
    "find_referents",
    "get_mask_indices",
]
