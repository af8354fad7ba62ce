"""Names that the documentation of a release has shown stay importable."""

from pkgutil import resolve_name

import pytest


@pytest.mark.parametrize(
    "name",
    [
        "redcube.cli:main",
        "redcube.data.clevr_format:read_scenes",
        "redcube.data.store:Dataset",
        "redcube.worlds.clevr.parser:parse",
        "redcube.worlds.clevr.questions:ask_about",
        "redcube.worlds.clevr.renderer:all_visible",
        "redcube.worlds.clevr.renderer:draw",
        "redcube.worlds.clevr.scenes:sample_scene",
        "redcube.worlds.clevr.task:TASKS",
        "redcube.worlds.clevr.wording:word",
    ],
)
def test_documented_name_is_importable(name):
    assert resolve_name(name)
