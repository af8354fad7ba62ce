"""The fallback world for imported data that is neither CLEVR nor ShapeWorld."""

from redcube.worlds.spec import GENERIC_WORLD, WorldSpec

SPEC = WorldSpec(name=GENERIC_WORLD)
