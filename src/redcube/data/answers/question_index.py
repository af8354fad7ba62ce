"""Look up the questions of a split by any key that an answer file may use."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import PurePosixPath
from typing import Any

from redcube.data import fields
from redcube.data.answers.extraction import extract_from_space
from redcube.data.answers.space import OPTION_LABEL, AnswerSpaces
from redcube.data.clevr_format import format_release_filename
from redcube.data.store import Split
from redcube.utils.errors import RedcubeError

NON_ALPHANUMERIC = re.compile(r"<image>|[\W_]+")


class QuestionIndex:
    """Questions are addressed by their row in the split."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.ids: list[int] = split.question_table["id"].to_pylist()

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def texts(self) -> list[str]:
        return self.split.question_table["text"].to_pylist()

    @cached_property
    def labels(self) -> list[str | None]:
        return self.split.question_table["answer"].to_pylist()

    @cached_property
    def source_ids(self) -> list[str | None]:
        return self.split.question_table["source_id"].to_pylist()

    @cached_property
    def filenames(self) -> list[str]:
        return self.split.example_table["filename"].to_pylist()

    @cached_property
    def spaces(self) -> AnswerSpaces:
        return AnswerSpaces(self.labels, self.split.data.schema)

    @cached_property
    def rows_by_source_id(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.source_ids) if name is not None}

    def extract_answer(self, row: int, reply: str) -> str | None:
        """Return the answer in `reply` to the question `row`, or None if that has no label."""
        label = self.labels[row]
        text = self.texts[row]
        return (
            extract_from_space(reply, self.spaces.get_space(label, text), text) if label else None
        )

    def find_by_id(self, column: str, cell: Any) -> int:
        """Where the data was imported with ids that are text, only `question_index` is a number."""
        if str(cell) in self.rows_by_source_id and column != "question_index":
            return self.rows_by_source_id[str(cell)]
        is_text = isinstance(cell, str) and not cell[0].isdecimal()
        if is_text or (self.rows_by_source_id and column != "question_index"):
            raise RedcubeError(f"{self.split} has no question with the {column} {cell!r:.80}.")
        number = fields.parse_index(column, cell)
        if number not in self._rows_by_id:
            raise RedcubeError(f"{self.split} has no question {number}.")
        return self._rows_by_id[number]

    def has_id(self, column: str, cell: Any) -> bool:
        try:
            self.find_by_id(column, cell)
        except RedcubeError:
            return False
        return True

    def find_by_image(self, image: Any) -> range:
        examples = self._find_examples(image)
        if len(examples) > 1:
            raise RedcubeError(f"Several images are named {image}. Give the whole path.")
        return range(*self.split.question_starts[examples[0] : examples[0] + 2])

    def find_by_content(self, image: Any, prompt: str) -> list[int]:
        """Return the questions about `image` whose text is the longest that `prompt` includes."""
        candidates = self.find_by_image(image)
        if candidates and (rows := self._rows_by_content.get((candidates[0], _get_stem(prompt)))):
            return rows
        rows = [row for row in candidates if self.is_asked_by(row, prompt)]
        if not rows:
            raise RedcubeError(f"{self.split} does not ask {prompt!r:.200} about {image}.")
        max_length = max(len(_get_stem(self.texts[row])) for row in rows)
        return [row for row in rows if len(_get_stem(self.texts[row])) == max_length]

    def find_by_text(self, text: Any) -> list[int]:
        return self._rows_by_text.get(_get_stem(str(text)), [])

    def is_asked_by(self, row: int, prompt: str) -> bool:
        """A prompt may wrap the question in instructions."""
        return _get_stem(self.texts[row]) in _remove_punctuation(prompt)

    def is_about(self, row: int, image: Any) -> bool:
        return self.split.example_rows[row] in self._find_examples(image)

    def has_image_named(self, image: Any) -> bool:
        suffixes = _generate_path_suffixes(str(image))
        return image is not None and any(suffix in self._examples_by_name for suffix in suffixes)

    def describe(self, row: int) -> str:
        filename = self.filenames[self.split.example_rows[row]]
        question_id = self.source_ids[row] or self.ids[row]
        return f"question {question_id} of {self.split} ({self.texts[row]!r} about {filename})"

    def _find_examples(self, image: Any) -> list[int]:
        """Return the examples whose names share the longest suffix with the path `image`."""
        for suffix in _generate_path_suffixes(str(image)):
            if suffix in self._examples_by_name:
                return self._examples_by_name[suffix]
        raise RedcubeError(f"{self.split} has no image {image!r:.200}.")

    @cached_property
    def _rows_by_id(self) -> dict[int, int]:
        return {number: row for row, number in enumerate(self.ids)}

    @cached_property
    def _rows_by_text(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, text in enumerate(self.texts):
            rows[_get_stem(text)].append(row)
        return rows

    @cached_property
    def _rows_by_content(self) -> dict[tuple[int, str], list[int]]:
        """By the first question row of the image, and the question's stem."""
        first_rows = self.split.question_starts[self.split.example_rows].tolist()
        rows = defaultdict(list)
        for row, (first_row, text) in enumerate(zip(first_rows, self.texts, strict=True)):
            rows[first_row, _get_stem(text)].append(row)
        return rows

    @cached_property
    def _examples_by_name(self) -> dict[str, list[int]]:
        suffixes: dict[str, list[int]] = defaultdict(list)
        for row, filename in enumerate(self.filenames):
            for name in {*_generate_path_suffixes(filename), PurePosixPath(filename).stem.lower()}:
                suffixes[name].append(row)
        numbers = list(enumerate(self.split.ids.tolist()))
        exported = {
            format_release_filename(self.split.name, n).lower(): [row] for row, n in numbers
        }
        paths = {filename: [row] for row, filename in enumerate(self.filenames)}
        return {str(number): [row] for row, number in numbers} | exported | suffixes | paths


def _generate_path_suffixes(path: str) -> Iterator[str]:
    """Yield `path` as it is, and then `a/b/c.png`, `b/c.png` and `c.png` in lowercase."""
    yield path
    parts = path.replace("\\", "/").lower().split("/")
    yield from ("/".join(parts[start:]) for start in range(len(parts)))


@lru_cache(maxsize=1 << 12)
def _get_stem(question: str) -> str:
    """Return the letters of `question` without its options, which a file may store apart."""
    return _remove_punctuation(OPTION_LABEL.split(question, 1)[0] or question)


def _remove_punctuation(text: str) -> str:
    return NON_ALPHANUMERIC.sub("", text.lower())
