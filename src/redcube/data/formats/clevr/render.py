"""Draw the scenes of a CLEVR scenes file as PNG files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from redcube.data.clevr_format import read_scenes
from redcube.data.images import Size, encode_png, parse_size, read_image
from redcube.logic import Scene
from redcube.storage.atomic import write_bytes
from redcube.utils.errors import RedcubeError
from redcube.utils.progress import track_progress
from redcube.utils.threads import map_in_threads
from redcube.utils.types import PathLike
from redcube.worlds.clevr.renderer import draw, validate_scene


@dataclass(frozen=True)
class RenderResult:
    images: int
    out: Path


def render(scenes: PathLike, *, out: PathLike, size: str | Size = "480x320") -> RenderResult:
    """Draw each scene as a PNG, under its `image_filename` in `out`.

    `scenes` is a CLEVR scenes file, a file with one scene, or a directory of such files.
    Nothing is written unless every scene can be drawn and no different image is at its path. A file
    that already holds the right image is kept, so repeating a stopped command finishes it.
    """
    directory = Path(out)
    image_size = parse_size(size)

    def run_jobs(label: str, job: Callable[[Scene, Size, Path], None], paths: set[Path]) -> None:
        if not paths:
            return
        # The file is read again each time, so that scenes do not accumulate in memory.
        targets = _iterate_targets(scenes, directory)
        jobs = ((scene, image_size, path) for path, scene in targets if path in paths)
        with track_progress(label, len(paths)) as advance:
            for _ in map_in_threads(lambda arguments: job(*arguments), jobs):
                advance(1)

    try:
        paths = _validate_targets(scenes, directory)
        existing_paths = {path for path in paths if path.exists()}
        run_jobs("Comparing", _require_same_image, existing_paths)
        run_jobs("Rendering", _write_image, paths - existing_paths)
    except OSError as error:
        raise RedcubeError(f"Cannot write images to {directory}: {error}") from None
    return RenderResult(len(paths), directory)


def _iterate_targets(scenes: PathLike, directory: Path) -> Iterator[tuple[Path, Scene]]:
    root = directory.resolve()
    for example in read_scenes(scenes):
        name = example.filename or f"{example.id:06d}.png"
        if "\0" in name or root not in (path := (root / name).resolve()).parents:
            raise RedcubeError(
                f"The image_filename {name!r} does not name a file inside {directory}."
            )
        assert example.scene is not None
        yield path, example.scene


def _validate_targets(scenes: PathLike, directory: Path) -> set[Path]:
    paths: set[Path] = set()
    for path, scene in _iterate_targets(scenes, directory):
        if path in paths:
            raise RedcubeError(f"{scenes}: two scenes have the image_filename {path.name!r}.")
        try:
            validate_scene(scene)
        except RedcubeError as error:
            raise RedcubeError(f"{scenes}: cannot draw {path.name}. {error}") from None
        paths.add(path)
    return paths


def _require_same_image(scene: Scene, size: Size, path: Path) -> None:
    try:
        is_identical = np.array_equal(read_image(path), draw(scene, size).image)
    except RedcubeError:
        is_identical = False
    if not is_identical:
        raise RedcubeError(f"{path} already holds something else. Choose another --out.")


def _write_image(scene: Scene, size: Size, path: Path) -> None:
    write_bytes(path, encode_png(draw(scene, size).image))
