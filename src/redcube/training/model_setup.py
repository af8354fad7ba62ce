"""Build the model that a run will train, with random weights or those of another run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from redcube.config.training import TrainingDefaults
from redcube.inference.predictor import TorchPredictor
from redcube.inference.run import Run
from redcube.loaders.labeled import TrainingData
from redcube.logic import Program, Schema
from redcube.models.config import ModelConfig
from redcube.models.layers.resnet import find_resnet, load_encoder_config, load_pretrained_weights
from redcube.models.programs.provider import parses_to_program
from redcube.models.registry import MODELS, get_model_spec
from redcube.models.spec import ModelSpec
from redcube.models.vocabulary import TOKENIZER_VERSION, Vocabulary
from redcube.runtime.device import choose_device
from redcube.runtime.random_state import fork_random_state
from redcube.utils.errors import RedcubeError, make_unknown_name_error
from redcube.utils.types import Json, PathLike

DEFAULT_MODEL = {"model": "film", "size": "compact"}
PROGRAM_SOURCES = ("parser", "learned")
PARSER_SAMPLE_QUESTIONS = 300
MIN_PARSED_FRACTION = 0.98


@dataclass(frozen=True)
class ModelSetup:
    module: nn.Module
    name: str
    size: str
    model_config: ModelConfig
    defaults: TrainingDefaults
    supervision: list[str]
    """The supervision that the initial weights have had."""

    @property
    def config(self) -> Json:
        """The manifest keys from which `Run` builds the same model again."""
        return {"model": self.name, "size": self.size} | self.model_config.config

    def create_predictor(self, training_data: TrainingData, device: str) -> TorchPredictor:
        vocabulary = self.model_config.vocabulary
        image_size = training_data.data.image_size
        return TorchPredictor(self.module, vocabulary, image_size, choose_device(device))


def set_up_model(
    training_data: TrainingData,
    *,
    model: str | nn.Module | None,
    size: str | None,
    programs: str | None = None,
    encoder: PathLike | None = None,
    finetune: bool = False,
    from_scratch: bool = False,
    start: Run | None = None,
    seed: int,
    tokenizer_version: int = TOKENIZER_VERSION,
) -> ModelSetup:
    """Build a model for `training_data`. The arguments are as in `train`; `start` is `init`.

    An argument that is None is taken from `start`, or else has its default.
    """
    if from_scratch and not isinstance(model, nn.Module):
        raise RedcubeError("from_scratch applies only if model is your own torch.nn.Module.")
    inherited = start.config if start else DEFAULT_MODEL
    if model is None and inherited["model"] not in MODELS:
        raise RedcubeError(
            f"init holds the weights of {inherited['model']}, which is not a registered model. "
            "Pass your module as model too."
        )
    spec = get_model_spec(inherited["model"] if model is None else model)
    size = size or inherited["size"]
    for component in training_data.components.values():
        spec.get_defaults(component.world.preset_family, size)
    vocabulary = start.vocabulary if start else Vocabulary(tokenizer_version=tokenizer_version)
    config = ModelConfig(
        training_data.build_vocabulary(vocabulary),
        training_data.max_objects,
        world=inherited.get("world") or training_data.data.world,
    )
    if spec.requires_programs:
        programs = _choose_program_source(training_data, programs or inherited.get("programs"))
        schema = _choose_schema(spec, training_data, start)
        config = replace(config, programs=programs, schema=schema)
    elif programs:
        names = _list_models(lambda other: other.requires_programs)
        raise RedcubeError(f"--programs is for the models {names}, not for {spec.name}.")
    if spec.supports_encoder:
        config = replace(config, encoder=_choose_encoder(encoder, finetune, start))
    elif encoder or finetune:
        names = _list_models(lambda other: other.supports_encoder)
        name = f"your own module {spec.name}" if isinstance(model, nn.Module) else spec.name
        raise RedcubeError(f"--encoder and --finetune are for the models {names}, not for {name}.")
    supervision = start.manifest["supervision"] if start else []
    with fork_random_state(seed=seed):
        module = spec.build(config, size)
        if config.encoder and not start and (resnet := find_resnet(module)):
            load_pretrained_weights(resnet, config.encoder["name"])
            supervision = [f"encoder: {config.encoder['name']}"]
    defaults = spec.get_defaults(training_data.world.preset_family, size)
    if isinstance(model, nn.Module) and not from_scratch:
        defaults = replace(defaults, optimization=defaults.optimization.convert_to_finetuning())
    if start:
        _load_initial_weights(module, start)
    return ModelSetup(module, spec.name, size, config, defaults, supervision)


def _list_models(predicate: Callable[[ModelSpec], bool]) -> str:
    return ", ".join(name for name, spec in MODELS.items() if predicate(spec))


def _choose_encoder(name: PathLike | None, finetune: bool, start: Run | None) -> Json | None:
    """Keep the encoder of `start`, if any. Naming it again resets whether it is frozen."""
    stored = start.config.get("encoder") if start else None
    if not name:
        if finetune and not stored:
            raise RedcubeError("--finetune needs an --encoder, such as microsoft/resnet-50.")
        return stored and stored | {"finetune": finetune or stored["finetune"]}
    if not start:
        return load_encoder_config(name, finetune)
    if not stored or Path(stored["name"]) != Path(name):
        stored_name = stored["name"] if stored else "none"
        raise RedcubeError(f"--init needs the same encoder, but {start.path} has {stored_name}.")
    return stored | {"finetune": finetune}


def _choose_program_source(training_data: TrainingData, programs: str | None) -> str:
    """Default to the exact parser, unless it cannot parse a sample of the questions."""
    if (schema := training_data.schema) is None:
        raise RedcubeError(
            "This model needs a program for each training question, and "
            f"{training_data.split} has none. film needs only answers."
        )
    if programs is None:
        tables = (item.split.question_table for item in training_data.components.values())
        pairs = (table.select(["text", "program"]).drop_null() for table in tables)
        rows = [row for table in pairs for row in table[:PARSER_SAMPLE_QUESTIONS].to_pylist()]
        parsed_count = sum(
            parses_to_program(row["text"], Program.parse(row["program"]), schema) for row in rows
        )
        return "parser" if parsed_count >= MIN_PARSED_FRACTION * len(rows) else "learned"
    if programs not in PROGRAM_SOURCES:
        raise make_unknown_name_error("source of programs", programs, PROGRAM_SOURCES)
    return programs


def _choose_schema(spec: ModelSpec, training_data: TrainingData, start: Run | None) -> Schema:
    """Keep the schema of `start`, which must include the data's concepts, or use the data's."""
    required = training_data.schema
    assert required
    if spec.requires_attributes and not required.attributes:
        raise RedcubeError(
            f"{spec.name} learns attributes, and the programs of {training_data.split} name none."
        )
    stored = start and ModelConfig.from_manifest(start.config, start.vocabulary).schema
    if not start or not stored:
        return required
    if missing := sorted(_get_concepts(required) - _get_concepts(stored)):
        raise RedcubeError(
            f"--init cannot add concepts to this model, and {start.path} lacks: "
            f"{', '.join(missing)}."
        )
    return stored


def _get_concepts(schema: Schema) -> set[str]:
    attributes = schema.attributes
    values = (f"{name} {value}" for name in attributes for value in attributes[name])
    return {*values, *schema.relations}


def _load_initial_weights(module: nn.Module, start: Run) -> None:
    """Copy the weights of `start`. The rows of new words and answers keep their random values."""
    stored = start.load_predictor("cpu").model.state_dict()
    target = module.state_dict()
    # A program generator may be added or removed.
    unmatched = {name for name in stored.keys() ^ target.keys() if ".generator." not in name}
    stored = {name: tensor for name, tensor in stored.items() if name in target}
    if unmatched or any(
        tensor.shape[1:] != target[name].shape[1:] or tensor.shape > target[name].shape
        for name, tensor in stored.items()
    ):
        description = f"{start.config['size']} {start.config['model']}"
        raise RedcubeError(f"--init needs the same model, but {start.path} holds a {description}.")
    for name, tensor in stored.items():
        target[name][tuple(map(slice, tensor.shape))] = tensor
