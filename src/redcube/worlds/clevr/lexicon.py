"""The words of CLEVR's questions. The first entry of each tuple is the canonical form."""

SYNONYMS: dict[str, tuple[str, ...]] = {
    "large": ("large", "big"),
    "small": ("small", "tiny"),
    "metal": ("metal", "metallic", "shiny"),
    "rubber": ("rubber", "matte"),
    "sphere": ("sphere", "ball"),
    "cube": ("cube", "block"),
}
NOUN_ATTRIBUTE = "shape"  # the values of every other attribute are adjectives
GENERIC_NOUNS = ("object", "thing")
RELATIONS: dict[str, tuple[str, ...]] = {
    "left": ("left of", "to the left of", "on the left side of"),
    "right": ("right of", "to the right of", "on the right side of"),
    "front": ("in front of",),
    "behind": ("behind",),
}


def get_synonyms(value: str) -> tuple[str, ...]:
    """Return the synonyms of the attribute value `value`, canonical form first."""
    return SYNONYMS.get(value) or (value,)
