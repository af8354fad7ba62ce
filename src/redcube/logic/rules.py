"""Conventions for evaluating captions. They differ between versions of the original ShapeWorld."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Rules:
    position_margin: float = 0.1
    """The x or y difference that a spatial relation must exceed, as a fraction of the image."""
    pair_requires_dominant_axis: bool = True
    """Whether "the left cross" requires an x offset from the other cross above the y offset."""
    ties_satisfy_strict_quantifiers: bool = False
    """Reproduce a label error: exactly half satisfies both "more" and "less than half"."""
    measures_distance_to_competitor: bool = False
    """Reproduce a label error: "closer to the square than a circle" uses the subject's distance
    to the circle instead of its distance to the square."""
    ignores_incomparable_objects: bool = False
    """Reproduce a label error: "the biggest" may be slightly smaller than an object of another
    shape."""


CORRECTED_RULES = Rules()
_PAPER_RULES = Rules(
    ties_satisfy_strict_quantifiers=True,
    measures_distance_to_competitor=True,
    ignores_incomparable_objects=True,
)
RULES = {
    "corrected": CORRECTED_RULES,
    "paper": _PAPER_RULES,
    "examples": replace(_PAPER_RULES, position_margin=0.05, pair_requires_dominant_axis=False),
}
