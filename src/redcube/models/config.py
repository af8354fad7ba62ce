"""What a model is built from, besides its name and size."""

from dataclasses import dataclass
from typing import Self

from redcube.logic import Schema
from redcube.models.vocabulary import Vocabulary
from redcube.utils.types import Json
from redcube.worlds.registry import WORLDS
from redcube.worlds.spec import GENERIC_WORLD, PresetFamily


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: Vocabulary
    max_objects: int | None = None
    """The largest number of objects in a training scene, if the data has scenes."""
    schema: Schema | None = None
    """The attributes and relations, for a model that executes programs."""
    programs: str | None = None
    """Where such a model gets its programs from: `parser` or `learned`."""
    encoder: Json | None = None
    """A pre-trained ResNet, as `load_encoder_config` describes it."""
    world: str = GENERIC_WORLD

    @property
    def preset_family(self) -> PresetFamily:
        return WORLDS.get_required(self.world).preset_family

    @property
    def config(self) -> Json:
        """The keys in a run's manifest. The vocabulary is stored separately."""
        return {
            "objects": self.max_objects,
            "schema": self.schema and self.schema.to_json(),
            "programs": self.programs,
            "encoder": self.encoder,
            "world": self.world,
        }

    @classmethod
    def from_manifest(cls, config: Json, vocabulary: Vocabulary) -> Self:
        """The inverse of `config`."""
        return cls(
            vocabulary,
            config["objects"],
            Schema.from_json(config["schema"]) if config.get("schema") else None,
            config.get("programs"),
            config.get("encoder"),
            config.get("world") or GENERIC_WORLD,
        )
