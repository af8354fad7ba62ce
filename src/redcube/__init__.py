"""Measure and repair compositional generalization in visual question answering.

Names are imported on first use, so that work on data alone never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redcube.adaptation.adapt import adapt as adapt
    from redcube.adaptation.base import AdaptationMethod as AdaptationMethod
    from redcube.adaptation.registry import register_method as register_method
    from redcube.benchmarks.bench import bench as bench
    from redcube.config.training import OptimizationConfig as OptimizationConfig
    from redcube.config.training import TrainingDefaults as TrainingDefaults
    from redcube.data.answers.extraction import extract_answer as extract_answer
    from redcube.data.check import check as check
    from redcube.data.formats.clevr.render import render as render
    from redcube.data.formats.exporting import export as export
    from redcube.data.formats.importing import import_data as import_data
    from redcube.data.generate import generate as generate
    from redcube.data.store import Dataset as Dataset
    from redcube.evaluation.predictions import ask as ask
    from redcube.evaluation.predictions import evaluate as evaluate
    from redcube.evaluation.predictions import predict as predict
    from redcube.evaluation.scoring import score as score
    from redcube.gan.train import Gan as Gan
    from redcube.gan.train import train_gan as train_gan
    from redcube.inference.run import Run as Run
    from redcube.loaders.augmentations import View as View
    from redcube.loaders.labeled import vocabulary_of as vocabulary_of
    from redcube.loaders.mixture import Stage as Stage
    from redcube.logic import Program as Program
    from redcube.logic import Scene as Scene
    from redcube.logic import SceneObject as SceneObject
    from redcube.logic import Schema as Schema
    from redcube.models.base import Batch as Batch
    from redcube.models.base import Output as Output
    from redcube.models.config import ModelConfig as ModelConfig
    from redcube.models.registry import register_model as register_model
    from redcube.models.spec import ModelSpec as ModelSpec
    from redcube.models.vocabulary import Vocabulary as Vocabulary
    from redcube.pretraining.pretrain import pretrain as pretrain
    from redcube.reporting.page import report as report
    from redcube.studies.demo import demo as demo
    from redcube.studies.study import study as study
    from redcube.training.train import train as train
    from redcube.utils.errors import RedcubeError as RedcubeError
    from redcube.worlds.clevr.parser import parse as parse
    from redcube.worlds.clevr.task import ClevrTask as ClevrTask
    from redcube.worlds.registry import register_world as register_world
    from redcube.worlds.render_output import RenderOutput as RenderOutput
    from redcube.worlds.shapeworld.task import ShapeWorldTask as ShapeWorldTask
    from redcube.worlds.spec import ExampleSource as ExampleSource
    from redcube.worlds.spec import WorldSpec as WorldSpec
    from redcube.worlds.task import Task as Task
    from redcube.worlds.task import combinations as combinations

_MODULES = {
    "config.training": ["OptimizationConfig", "TrainingDefaults"],
    "logic": ["Program", "Scene", "SceneObject", "Schema"],
    "models.config": ["ModelConfig"],
    "models.registry": ["register_model"],
    "models.spec": ["ModelSpec"],
    "worlds.registry": ["register_world"],
    "worlds.render_output": ["RenderOutput"],
    "worlds.spec": ["ExampleSource", "WorldSpec"],
    "adaptation.adapt": ["adapt"],
    "adaptation.base": ["AdaptationMethod"],
    "adaptation.registry": ["register_method"],
    "gan.train": ["Gan", "train_gan"],
    "pretraining.pretrain": ["pretrain"],
    "data.answers.extraction": ["extract_answer"],
    "data.check": ["check"],
    "data.formats.exporting": ["export"],
    "data.generate": ["generate"],
    "data.formats.importing": ["import_data"],
    "data.formats.clevr.render": ["render"],
    "data.store": ["Dataset"],
    "utils.errors": ["RedcubeError"],
    "evaluation.scoring": ["score"],
    "evaluation.predictions": ["ask", "evaluate", "predict"],
    "models.base": ["Batch", "Output"],
    "inference.run": ["Run"],
    "models.vocabulary": ["Vocabulary"],
    "reporting.page": ["report"],
    "benchmarks.bench": ["bench"],
    "studies.demo": ["demo"],
    "studies.study": ["study"],
    "loaders.labeled": ["vocabulary_of"],
    "loaders.mixture": ["Stage"],
    "training.train": ["train"],
    "loaders.augmentations": ["View"],
    "worlds.clevr.parser": ["parse"],
    "worlds.clevr.task": ["ClevrTask"],
    "worlds.shapeworld.task": ["ShapeWorldTask"],
    "worlds.task": ["Task", "combinations"],
}
_MODULE_BY_NAME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'redcube' has no attribute {name!r}")
    return getattr(import_module(f"redcube.{_MODULE_BY_NAME[name]}"), name)


def get_command_function(command: str) -> Any:
    """Return the public function that the CLI subcommand `command` calls."""
    return __getattr__({"import": "import_data", "gan": "train_gan"}.get(command, command))


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
