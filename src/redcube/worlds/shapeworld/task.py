"""The paper's ten tasks, and their configurable settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from redcube.logic import Combination
from redcube.utils.errors import (
    RedcubeError,
    get_registered,
    make_unknown_name_error,
    require_range,
)
from redcube.worlds.shapeworld.forms import FORMS, RELATIONS, SELECTORS, TAUTOLOGIES, Construction
from redcube.worlds.shapeworld.schema import SCHEMA, WORLD
from redcube.worlds.shapeworld.wording import WORDS
from redcube.worlds.task import MAX_OBJECTS, Task

MAX_OVERLAP = 0.5
WITHHELD = tuple(
    {"color": color, "shape": shape}
    for color, shape in (
        *(("red", "square"), ("green", "triangle"), ("blue", "circle")),
        *(("yellow", "rectangle"), ("magenta", "cross"), ("cyan", "ellipse")),
    )
)


@dataclass(frozen=True, kw_only=True)
class ShapeWorldTask(Task):
    """The settings of a ShapeWorld data set."""

    WORLD = WORLD
    SCHEMA = SCHEMA

    form: str = "existential"
    """The type of caption: a name in `forms.FORMS`."""
    counts: Sequence[int] = (3, 4, 6, 7, 8, 9)
    """The numbers of objects that a training scene may hold."""
    held_out_counts: Sequence[int] = (5, 10)
    """Half of the test scenes hold one of these."""
    reinforcement: Sequence[int] = (0,)
    """Each object makes its shape and color likelier by one of these, drawn once for a scene."""
    overlap: float = 0.0
    """The fraction of an object that earlier ones may cover, or that may lie beyond the edge."""
    relations: Sequence[str] = RELATIONS
    negation: float = 0.0
    """The fraction of relations that are negated."""
    words: Sequence[str] | None = None
    """The only words that captions may use."""
    contrast: bool = False
    """Images 2k and 2k + 1 are alike, and share one caption that is true of just one of them."""
    as_published: bool = False
    """Falsify captions in all the paper's ways, some of which are detectable from the text."""
    questions: int = 8
    held_out: Sequence[Combination] = WITHHELD
    images: Mapping[str, int] = field(
        default_factory=lambda: {"train": 62_500, "val": 1_250, "test": 1_250}
    )

    def __post_init__(self) -> None:
        self._validate_attributes(WORDS)
        get_registered("form of caption", self.form, FORMS)
        require_range("overlap", self.overlap, 0, MAX_OVERLAP)
        require_range("negation", self.negation, 0, 1)
        if not self.counts or not self.reinforcement:
            raise RedcubeError("counts and reinforcement each need at least one number.")
        for count in (*self.counts, *self.held_out_counts):
            require_range("The number of objects", count, 1, MAX_OBJECTS)
        for copies in self.reinforcement:
            require_range("reinforcement", copies, 0, 100)
        for relation in self.relations or [""]:
            if relation not in RELATIONS:
                raise make_unknown_name_error("relation", relation, RELATIONS)
        for word in self.words or ():
            if word not in WORDS and word not in self.colors:
                raise make_unknown_name_error("word", word, sorted({*WORDS, *self.colors}))
        if not self.constructions:
            raise RedcubeError(f"{self.form} captions need one of: {', '.join(SELECTORS)}.")
        if self.negation and self.form != "relational":
            raise RedcubeError(f"negation is for relational captions, and these are {self.form}.")
        if self.contrast:
            object.__setattr__(self, "questions", 1)

    @cached_property
    def constructions(self) -> Sequence[Construction]:
        constructions = FORMS[self.form](self.relations)
        return [item for item in constructions if self.as_published or item not in TAUTOLOGIES]


_EXISTENTIAL = ShapeWorldTask(counts=(1, 2, 3, 4, 6, 7, 8, 9))
_NUMBERS = ShapeWorldTask(
    form="numbers",
    counts=(6, 7, 8, 9, 11, 12, 13, 14),
    held_out_counts=(5, 10, 15),
    reinforcement=(1, 2, 3),
)
_RELATIONAL = ShapeWorldTask(form="relational", reinforcement=(1,))
_SELECTION = replace(_RELATIONAL, form="implicit-relational", counts=(4, 6, 7, 8, 9))
_TASKS = {
    "single-shape": replace(_EXISTENTIAL, counts=(1,), held_out_counts=(), overlap=0.25),
    "existential": _EXISTENTIAL,
    "logical": ShapeWorldTask(form="logical"),
    "numbers": _NUMBERS,
    "quantifiers": replace(_NUMBERS, form="quantifiers"),
    "simple-spatial": replace(
        _RELATIONAL, counts=(2,), held_out_counts=(), relations=RELATIONS[:4]
    ),
    "relational": _RELATIONAL,
    "relational-negation": replace(_RELATIONAL, negation=0.5),
    "implicit-relational": _SELECTION,
    "superlatives": replace(_SELECTION, form="superlatives"),
}
TASKS = {f"{WORLD}-{name}": replace(task, name=f"{WORLD}-{name}") for name, task in _TASKS.items()}
