"""CLEVR's attributes and relations.

An object's `geometry` contains `3d_coords`, `rotation` and `pixel_coords`, named as in CLEVR's
scene files. A scene's `setting` may contain `camera` and `lights` (positions), and `colors` (the
RGB value of each color that is not in `COLORS`).
"""

from redcube.logic import Schema

COLORS: dict[str, tuple[int, int, int]] = {
    "gray": (87, 87, 87),
    "blue": (42, 75, 215),
    "brown": (129, 74, 25),
    "yellow": (255, 238, 51),
    "red": (173, 35, 35),
    "green": (29, 105, 20),
    "purple": (129, 38, 192),
    "cyan": (41, 208, 208),
}
RADII = {"small": 0.35, "large": 0.7}

# The unjittered camera's axes, projected onto the ground plane.
DIRECTIONS = {
    "left": (-0.6563112735748291, -0.7544902563095093, 0.0),
    "right": (0.6563112735748291, 0.7544902563095093, 0.0),
    "front": (0.754490315914154, -0.6563112735748291, 0.0),
    "behind": (-0.754490315914154, 0.6563112735748291, 0.0),
    "above": (0.0, 0.0, 1.0),
    "below": (0.0, 0.0, -1.0),
}

# Attributes are in English adjective order, which is also the order of filters in a program.
SCHEMA = Schema(
    attributes={
        "size": tuple(RADII),
        "color": tuple(COLORS),
        "material": ("rubber", "metal"),
        "shape": ("cube", "sphere", "cylinder"),
    },
    axes=(("left", "right"), ("front", "behind")),
)
