"""The model interface: a `torch.nn.Module` whose `forward` maps a `Batch` to answer logits.

`forward` returns the logits [questions, answers] either as a tensor or in an `Output`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from redcube.logic import Program


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A model's input. Questions may share an image, so each image needs to be encoded once."""

    images: Tensor
    """Float [images, 3, height, width]: RGB values in [0, 1]."""
    image_index: Tensor
    """Long [questions]: each question's index into `images`."""
    image_rows: Sequence[int] = ()
    """`image_index` as Python integers, which can be read without a GPU synchronization."""
    questions: Sequence[str]
    tokens: Tensor
    """Long [questions, words]: IDs from the run's `Vocabulary`, padded on the right with 0."""
    programs: Sequence[Program | None]
    """One per question, or None where the data has none."""
    boxes: Tensor | None = None
    """Float [images, objects, 4]: object boxes, for a model that takes them as input."""
    explain: bool = False
    """Whether the model should return `Output.trace`."""

    def __post_init__(self) -> None:
        if not self.image_rows:
            object.__setattr__(self, "image_rows", self.image_index.tolist())


@dataclass(frozen=True)
class Output:
    logits: Tensor
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    """Auxiliary losses by name, which are added to the training loss."""
    trace: Any = None
    """The intermediate results. `ask` and `report` display one `Trace` per question."""
