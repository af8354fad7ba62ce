"""The keys and types of `manifest.json` in the current format. `docs/storage.md` describes them.

Stored keys are independent of Python's names. A dataclass that is stored declares `STORED_KEYS`,
and goes through `encode` and `decode`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Protocol, TypedDict, TypeVar

import msgspec

from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

ArtifactType = Literal["data", "run", "gan"]


class Storable(Protocol):
    STORED_KEYS: ClassVar[Mapping[str, str]]
    """The field that each stored key holds."""


StorableT = TypeVar("StorableT", bound=Storable)


def encode(value: Storable) -> Json:
    """Return the JSON object that stores `value`."""
    return {key: getattr(value, field) for key, field in value.STORED_KEYS.items()}


def decode(value_type: type[StorableT], stored: Mapping[str, Any]) -> StorableT:
    """Validate the JSON object `stored`, and return the `value_type` that it stores."""
    fields = {field: stored[key] for key, field in value_type.STORED_KEYS.items()}
    try:
        return msgspec.convert(fields, value_type)
    except msgspec.ValidationError as error:
        raise RedcubeError(f"The stored {value_type.__name__} is invalid: {error}.") from None


class Header(TypedDict):
    """The keys of every manifest, finished or not."""

    kind: ArtifactType
    format: Annotated[int, msgspec.Meta(ge=1)]
    redcube: str
    finished: bool
    config: dict[str, Any]


class SplitCounts(TypedDict):
    images: int
    questions: int


class FileDigest(TypedDict):
    bytes: int
    sample_sha256: str
    sha256: str


class StoredSchema(TypedDict):
    attributes: dict[str, list[str]]
    axes: list[tuple[str, str]]


class DataManifest(Header):
    splits: dict[str, SplitCounts]
    image_size: tuple[int, int]
    schema: StoredSchema | None
    held_out: list[dict[str, str]]
    world: str
    shard: NotRequired[tuple[int, int]]
    files: NotRequired[dict[str, FileDigest]]


class StoredVocabulary(TypedDict):
    words: list[str]
    answers: list[str]
    tokenizer_version: int


class RunManifest(Header):
    vocabulary: StoredVocabulary
    image_size: tuple[int, int]
    data_places: list[str]
    supervision: list[str]
    result: dict[str, Any]
    parts: NotRequired[dict[str, Any]]
    files: NotRequired[dict[str, FileDigest]]


class GanManifest(Header):
    result: dict[str, Any]
    files: NotRequired[dict[str, FileDigest]]


class HistoryEntry(TypedDict):
    """One element of `history.json`. Its other keys are metrics."""

    step: float


History = Annotated[list[HistoryEntry], msgspec.Meta(min_length=1)]


FINISHED_MANIFESTS: dict[ArtifactType, Any] = {
    "data": DataManifest,
    "run": RunManifest,
    "gan": GanManifest,
}
