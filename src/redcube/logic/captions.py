"""Operations of ShapeWorld captions: comparisons with margins, quantifiers and connectives.

The logic is three-valued: True, False, or None (undefined) if a difference is within its margin.
A property maps an object index to a truth value. Object sets are bitmasks, as in `scene.py`.
Comparisons read `x`, `y`, `area` and `shade` from `SceneObject.geometry`.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from redcube.logic.operations import Operation, Type
from redcube.logic.scene import Scene, get_mask_indices

TruthValue = bool | None
Property = Callable[[int], TruthValue]


class Scale(NamedTuple):
    """A comparison of two objects by one geometry value."""

    geometry_key: str
    sign: int
    """1 if the relation requires the subject to have the larger value, -1 if the smaller."""
    opposite: str
    orthogonal_axis: str = ""
    """For spatial scales: the other axis, along which the two objects must differ less."""
    shared_attribute: str = ""
    """For other scales: the attribute that must be equal for two objects to be comparable."""


SCALES = {
    "left": Scale("x", -1, "right", orthogonal_axis="y"),
    "right": Scale("x", 1, "left", orthogonal_axis="y"),
    "above": Scale("y", -1, "below", orthogonal_axis="x"),
    "below": Scale("y", 1, "above", orthogonal_axis="x"),
    "smaller": Scale("area", -1, "bigger", shared_attribute="shape"),
    "bigger": Scale("area", 1, "smaller", shared_attribute="shape"),
    "darker": Scale("shade", -1, "lighter", shared_attribute="color"),
    "lighter": Scale("shade", 1, "darker", shared_attribute="color"),
}
DISTANCE_SIGNS = {"closer": -1, "farther": 1}
DEPTH_SIGNS = {"behind": -1, "front": 1}
MARGINS = {"area": 0.005, "shade": 0.2, "distance": 0.15}
COUNTS = ("0", "1", "2", "3", "4", "5")
# The (numerator, denominator) of each fractional quantity.
FRACTIONS = {
    "none": (0, 1),
    "quarter": (1, 4),
    "third": (1, 3),
    "half": (1, 2),
    "two-thirds": (2, 3),
    "three-quarters": (3, 4),
    "all": (1, 1),
}
QUANTIFIERS = {
    "under": operator.lt,
    "at_most": operator.le,
    "exactly": operator.eq,
    "other_than": operator.ne,
    "at_least": operator.ge,
    "over": operator.gt,
}


def _logical_not(value: TruthValue) -> TruthValue:
    return None if value is None else not value


def _logical_any(values: Iterable[TruthValue]) -> TruthValue:
    distinct_values = set(values)
    if True in distinct_values:
        return True
    return None if None in distinct_values else False


def _logical_all(values: Iterable[TruthValue]) -> TruthValue:
    return _logical_not(_logical_any(map(_logical_not, values)))


def _make_truth_value(*, is_true: bool, is_false: bool) -> TruthValue:
    if is_false:
        return False
    return True if is_true else None


def _get_margin(scene: Scene, scale: Scale) -> float:
    return MARGINS.get(scale.geometry_key, scene.rules.position_margin)


def _compute_signed_difference(scene: Scene, scale: Scale, subject: int, reference: int) -> float:
    subject_value = scene.objects[subject].geometry[scale.geometry_key]
    reference_value = scene.objects[reference].geometry[scale.geometry_key]
    return scale.sign * (subject_value - reference_value)


def _is_comparable(scene: Scene, scale: Scale, subject: int, reference: int) -> bool:
    subject_object = scene.objects[subject]
    reference_object = scene.objects[reference]
    if scale.shared_attribute:
        return (
            subject_object.attributes[scale.shared_attribute]
            == reference_object.attributes[scale.shared_attribute]
        )
    axis = scale.orthogonal_axis
    orthogonal_offset = abs(subject_object.geometry[axis] - reference_object.geometry[axis])
    return _compute_signed_difference(scene, scale, subject, reference) > orthogonal_offset


def _make_existential_property(
    reference_mask: int, compare: Callable[[int, int], TruthValue]
) -> Property:
    """Return the property that `compare(subject, reference)` is true for some reference.

    The property is undefined for a subject that is the only object in `reference_mask`.
    """
    references = get_mask_indices(reference_mask)
    return lambda subject: (
        None
        if references == [subject]
        else _logical_any(compare(subject, reference) for reference in references)
    )


def _make_scale_property(scene: Scene, node: Any, reference_mask: int) -> Property:
    scale = SCALES[node.value]
    margin = _get_margin(scene, scale)

    def compare_objects(subject: int, reference: int) -> TruthValue:
        difference = _compute_signed_difference(scene, scale, subject, reference)
        is_true = difference > margin and _is_comparable(scene, scale, subject, reference)
        return _make_truth_value(is_true=is_true, is_false=difference < -margin)

    return _make_existential_property(reference_mask, compare_objects)


def _make_depth_property(scene: Scene, node: Any, reference_mask: int) -> Property:
    """Compare depth. Objects with higher indices are rendered on top.

    The order is visible only if two objects overlap, so it is undefined if they only touch.
    """

    def compare_objects(subject: int, reference: int) -> TruthValue:
        if scene.relations["overlaps"][subject] >> reference & 1:
            return DEPTH_SIGNS[node.value] * (subject - reference) > 0
        return None if scene.relations["touches"][subject] >> reference & 1 else False

    return _make_existential_property(reference_mask, compare_objects)


def _make_attribute_property(
    expect_equal: bool, scene: Scene, node: Any, reference_mask: int
) -> Property:
    values = [item.attributes[node.attribute] for item in scene.objects]

    def compare_objects(subject: int, reference: int) -> bool:
        return subject != reference and (values[subject] == values[reference]) == expect_equal

    return _make_existential_property(reference_mask, compare_objects)


def _make_distance_property(
    scene: Scene, node: Any, competitor_mask: int, landmark_mask: int, require_all: bool
) -> Property:
    """Return the property of being closer to, or farther from, a landmark than a competitor is.

    Args:
        competitor_mask: The objects whose distances are compared with the subject's.
        landmark_mask: The object to which distances are measured. It must be unique.
        require_all: Whether the comparison must be true for all competitors instead of any.
    """
    positions = [(item.geometry["x"], item.geometry["y"]) for item in scene.objects]
    landmarks = get_mask_indices(landmark_mask)
    margin = MARGINS["distance"]
    measures_to_competitor = scene.rules.measures_distance_to_competitor

    def compute_difference(subject: int, competitor: int, landmark: int) -> float:
        target = competitor if measures_to_competitor else landmark
        subject_distance = math.dist(positions[subject], positions[target])
        competitor_distance = math.dist(positions[competitor], positions[landmark])
        return DISTANCE_SIGNS[node.value] * (subject_distance - competitor_distance)

    def evaluate_subject(subject: int) -> TruthValue:
        if (
            landmarks == [subject]
            or competitor_mask == 1 << subject
            or (len(landmarks) != 1 and not measures_to_competitor)
        ):
            return None
        pairs = [
            (competitor, landmark)
            for competitor in get_mask_indices(competitor_mask)
            for landmark in landmarks
            if competitor != landmark
        ]
        differences = [
            compute_difference(subject, competitor, landmark)
            for competitor, landmark in pairs
            if competitor != subject
        ]
        if require_all and not measures_to_competitor:
            min_difference = min(differences, default=0)
            return _make_truth_value(
                is_true=min_difference > margin, is_false=min_difference < -margin
            )
        return _make_truth_value(
            is_true=len(landmarks) == 1 and any(difference > margin for difference in differences),
            is_false=all(compute_difference(subject, *pair) <= -margin for pair in pairs),
        )

    return evaluate_subject


def _restrict_to_scope(requires_pair: bool, scope_mask: int, is_selected: Property) -> Property:
    """Return a property that is False outside `scope_mask` and equals `is_selected` inside it.

    Inside, it is undefined unless the scope has at least two objects, or exactly two if
    `requires_pair`.
    """
    is_well_posed = scope_mask.bit_count() == 2 if requires_pair else scope_mask.bit_count() >= 2
    return lambda subject: (
        bool(scope_mask >> subject & 1) and (is_selected(subject) if is_well_posed else None)
    )


def _make_scale_selector(requires_pair: bool, scene: Scene, node: Any, scope_mask: int) -> Property:
    scale = SCALES[node.value]
    margin = _get_margin(scene, scale)

    def is_selected(subject: int) -> TruthValue:
        competitors = get_mask_indices(scope_mask & ~(1 << subject))
        differences = {
            index: _compute_signed_difference(scene, scale, subject, index) for index in competitors
        }
        if scale.shared_attribute or (requires_pair and scene.rules.pair_requires_dominant_axis):
            competitors = [
                index for index in competitors if _is_comparable(scene, scale, subject, index)
            ]
        is_extremum = scene.rules.ignores_incomparable_objects or min(differences.values()) > 0
        exceeds_margin = all(differences[index] > margin for index in competitors)
        return _make_truth_value(
            is_true=is_extremum and bool(competitors) and exceeds_margin,
            is_false=min(differences.values()) < -margin,
        )

    return _restrict_to_scope(requires_pair, scope_mask, is_selected)


def _make_distance_selector(
    requires_pair: bool, scene: Scene, node: Any, scope_mask: int, landmark_mask: int
) -> Property:
    is_selected = _make_distance_property(scene, node, scope_mask, landmark_mask, require_all=True)
    return _restrict_to_scope(requires_pair, scope_mask, is_selected)


def _evaluate_quantifier(scene: Scene, node: Any, restrictor_mask: int, body_mask: int) -> bool:
    match_count = (restrictor_mask & body_mask).bit_count()
    if node.value in COUNTS:
        return QUANTIFIERS[node.op](match_count, int(node.value))
    # Cross-multiply to compare the two fractions exactly.
    numerator, denominator = FRACTIONS[node.value]
    scaled_count = match_count * denominator
    scaled_threshold = numerator * max(1, restrictor_mask.bit_count())
    if (
        scene.rules.ties_satisfy_strict_quantifiers
        and node.op in ("under", "over")
        and denominator > 1
        and scaled_count == scaled_threshold
    ):
        return True
    return QUANTIFIERS[node.op](scaled_count, scaled_threshold)


def _make_property_operation(
    input_count: int, apply: Callable[..., Property], values: Iterable[str]
) -> Operation:
    input_types = (Type.SET,) * input_count
    return Operation(input_types, Type.PROPERTY, apply, takes_value=True, values=tuple(values))


def _make_connective_operation(
    connective: Callable[[TruthValue, TruthValue], TruthValue],
) -> Operation:
    return Operation(
        (Type.BOOLEAN, Type.BOOLEAN),
        Type.BOOLEAN,
        lambda scene, node, first, second: connective(first, second),
        question_type="logical",
    )


CONNECTIVES: dict[str, Callable[[TruthValue, TruthValue], TruthValue]] = {
    "and": lambda first, second: _logical_all([first, second]),
    "or": lambda first, second: _logical_any([first, second]),
    "if": lambda consequent, antecedent: _logical_any([consequent, _logical_not(antecedent)]),
    "iff": lambda first, second: None if None in (first, second) else first == second,
}
CAPTION_OPERATIONS: dict[str, Operation] = {
    "stands": _make_property_operation(1, _make_scale_property, SCALES),
    "stands_by": _make_property_operation(
        2, partial(_make_distance_property, require_all=False), DISTANCE_SIGNS
    ),
    "lies": _make_property_operation(1, _make_depth_property, DEPTH_SIGNS),
    "shares": Operation(
        (Type.SET,), Type.PROPERTY, partial(_make_attribute_property, True), takes_attribute=True
    ),
    "differs": Operation(
        (Type.SET,), Type.PROPERTY, partial(_make_attribute_property, False), takes_attribute=True
    ),
    "not": Operation(
        (Type.PROPERTY,),
        Type.PROPERTY,
        lambda scene, node, predicate: lambda index: _logical_not(predicate(index)),
    ),
    "of_two": _make_property_operation(1, partial(_make_scale_selector, True), SCALES),
    "of_all": _make_property_operation(1, partial(_make_scale_selector, False), SCALES),
    "of_two_by": _make_property_operation(
        2, partial(_make_distance_selector, True), DISTANCE_SIGNS
    ),
    "of_all_by": _make_property_operation(
        2, partial(_make_distance_selector, False), DISTANCE_SIGNS
    ),
    "some": Operation(
        (Type.SET, Type.PROPERTY),
        Type.BOOLEAN,
        lambda scene, node, mask, predicate: _logical_any(map(predicate, get_mask_indices(mask))),
        question_type="relation",
    ),
    "the": Operation(
        (Type.PROPERTY, Type.SET),
        Type.BOOLEAN,
        lambda scene, node, is_selected, mask: _logical_any(
            map(is_selected, get_mask_indices(mask))
        ),
        question_type="selection",
    ),
    **{
        name: Operation(
            (Type.SET, Type.SET),
            Type.BOOLEAN,
            _evaluate_quantifier,
            takes_value=True,
            values=(*COUNTS, *FRACTIONS),
            question_type="quantifier",
        )
        for name in QUANTIFIERS
    },
    **{name: _make_connective_operation(connective) for name, connective in CONNECTIVES.items()},
}
