"""Export in the layout and spelling of the CLEVR release, with masks and boxes added."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from redcube.data.clevr_format import (
    format_release_filename,
    serialize_clevr_program,
    serialize_clevr_scene,
    write_list,
)
from redcube.data.formats.clevr.reader import LIST_FILES_KEY, METADATA_FILE
from redcube.data.formats.pixel_coords import convert_pixel_coords
from redcube.data.formats.sources import DatasetMetadata
from redcube.data.images import encode_png
from redcube.data.store import Dataset, Split
from redcube.storage.atomic import write_json
from redcube.utils.threads import map_in_threads
from redcube.utils.types import Json


def write_clevr(data: Dataset, out: Path, advance: Callable[[int], None]) -> None:
    list_files = []
    for split in data:
        generator = f"redcube {version('redcube')}"
        # The release's `date` and `license` do not apply to an export, but readers expect the keys.
        info = {"split": split.name, "version": generator, "date": "", "license": ""}
        lists = {
            "examples": _iterate_examples,
            "scenes": _iterate_scenes,
            "questions": _iterate_questions,
        }
        for name, list_entries in lists.items():
            entries = list_entries(split)
            if first := next(entries, None):
                file = out / name / f"CLEVR_{split.name}_{name}.json"
                write_list(file, name, info, chain([first], entries))
                list_files.append(file.relative_to(out).as_posix())
        for _ in map_in_threads(partial(_write_pixels, split, out), range(len(split))):
            advance(1)
    write_json(
        out / METADATA_FILE,
        DatasetMetadata.from_dataset(data).to_json() | {LIST_FILES_KEY: list_files},
    )


def _write_pixels(split: Split, out: Path, row: int) -> None:
    for name, pixels in (("images", split.image(row)), ("masks", split.mask(row))):
        if pixels is not None:
            file = out / name / split.name / _create_image_keys(split, row)["image_filename"]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(encode_png(pixels))


def _create_image_keys(split: Split, row: int) -> Json:
    index = int(split.ids[row])
    filename = format_release_filename(split.name, index)
    return {"split": split.name, "image_index": index, "image_filename": filename}


def _iterate_examples(split: Split) -> Iterator[Json]:
    for row, filename in enumerate(split.example_table["filename"]):
        yield _create_image_keys(split, row) | {"filename": filename.as_py()}


def _iterate_scenes(split: Split) -> Iterator[Json]:
    for row in range(len(split)):
        if scene := split.scene(row):
            scene = convert_pixel_coords(scene, split.data.image_size)
            yield _create_image_keys(split, row) | serialize_clevr_scene(scene)


def _iterate_questions(split: Split) -> Iterator[Json]:
    for row in range(len(split)):
        for question in split.questions(row):
            entry = _create_image_keys(split, row) | {
                "question_index": question.id,
                "source_id": question.source_id,
                "question": question.text,
                "answer": question.answer,
                "program": question.program and serialize_clevr_program(question.program),
                "question_family_index": question.family,
            }
            yield {key: value for key, value in entry.items() if value is not None}
