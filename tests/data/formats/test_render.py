import json

import numpy as np
import pytest

from redcube.data.clevr_format import read_scenes
from redcube.data.formats.clevr.render import RenderResult, render
from redcube.data.images import read_image
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.renderer import draw

SPHERE = {"size": "large", "color": "red", "material": "metal", "shape": "sphere"}


@pytest.fixture
def scenes_file(tmp_path):
    def write_scenes(ball=None, **last_scene_overrides):
        """Three scenes, with changes to the last one and to its ball."""
        scenes = [
            {
                "image_index": index,
                "image_filename": f"{index}.png",
                "objects": [SPHERE | {"3d_coords": [index, 0, 0.7]}],
            }
            for index in range(3)
        ]
        scenes[-1]["objects"][0] |= ball or {}
        scenes[-1] |= last_scene_overrides
        path = tmp_path / "scenes.json"
        path.write_text(json.dumps({"scenes": scenes}))
        return path

    return write_scenes


def test_each_scene_is_written_under_its_name(scenes_file, tmp_path):
    path = scenes_file(image_filename="deeper/last.png")
    out = tmp_path / "out"
    assert render(path, out=out, size="60x40") == RenderResult(3, out)
    for example in read_scenes(path):
        expected = draw(example.scene, (60, 40)).image
        assert np.array_equal(read_image(out / example.filename), expected)


def test_repeating_the_command_adds_only_what_is_missing(scenes_file, tmp_path):
    path = scenes_file()
    out = tmp_path / "out"
    render(path, out=out, size="60x40")
    inode = (out / "0.png").stat().st_ino
    (out / "1.png").unlink()
    assert render(path, out=out, size="60x40").images == 3
    assert sorted(file.name for file in out.iterdir()) == ["0.png", "1.png", "2.png"]
    assert (out / "0.png").stat().st_ino == inode


def test_other_files_are_never_overwritten(scenes_file, tmp_path):
    path = scenes_file()
    out = tmp_path / "out"
    render(path, out=out, size="60x40")
    (out / "0.png").unlink()
    (out / "1.png").unlink()
    for content in ((out / "2.png").read_bytes(), b"not an image"):
        (out / "2.png").write_bytes(content)
        with pytest.raises(RedcubeError, match=r"2\.png already holds something else"):
            render(path, out=out, size="30x20")
        assert [file.read_bytes() for file in out.iterdir()] == [content]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_filename": "../outside.png"}, "inside"),
        ({"image_filename": "."}, "inside"),
        ({"image_filename": "0.png"}, "two scenes"),
        ({"ball": {"color": "pink"}}, "2.png. Unknown color 'pink'"),
        ({"ball": {"shape": "cone"}}, "Unknown shape 'cone'"),
        ({"ball": {"rotation": "left"}}, "rotation"),
        ({"objects": [SPHERE]}, "3d_coords of object 0"),
        ({"objects": [SPHERE | {"3d_coords": [0, 0, 0.7]}] * 256}, "number of objects"),
        ({"setting": {"camera": [0, 0, 9]}}, "straight down"),
        ({"setting": {"camera": [7, 7, -1]}}, "above the floor"),
        ({"setting": {"lights": [[1, 2, 3]]}}, "lights must be 3×3 numbers"),
        ({"setting": {"colors": {"pink": [300, 0, 0]}}}, "between 0 and 255"),
        ({"setting": {"colors": ["pink"]}}, "map names"),
    ],
)
def test_a_bad_scene_is_named_before_anything_is_written(scenes_file, tmp_path, change, message):
    with pytest.raises(RedcubeError, match=message):
        render(scenes_file(**change), out=tmp_path / "out")
    assert [file.name for file in tmp_path.iterdir()] == ["scenes.json"]


def test_out_must_be_a_directory(scenes_file):
    path = scenes_file()
    with pytest.raises(RedcubeError, match="Cannot write images"):
        render(path, out=path, size="60x40")
