"""Export the files that FiLM trains from, in its from-pixels form."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from redcube.data.store import Dataset, Question, Split
from redcube.logic import Program
from redcube.storage.atomic import write_json
from redcube.utils.logging import get_logger
from redcube.utils.threads import map_in_threads

logger = get_logger(__name__)

IMAGE_SIDE = 224
BLOCK_EXAMPLES = 1_000
NULL = "<NULL>"
START = "<START>"
END = "<END>"
UNKNOWN = "<UNK>"
# FiLM's reader infers a function's arity from its name: 0 for `scene`, 2 for these, otherwise 1.
BINARY_FUNCTION = re.compile(r".*equal.*|union|intersect|less_than|greater_than")

Vocabulary = dict[str, int]


def write_h5(data: Dataset, out: Path, advance: Callable[[int], None]) -> None:
    vocabularies = {
        field: {token: index for index, token in enumerate((NULL, START, END, UNKNOWN))}
        for field in TOKENIZERS
    }
    for split in data:
        rows = np.flatnonzero(split.has_image).tolist()
        if missing := len(split) - len(rows):
            logger.warning(f"{split.name}: leaving out {missing:,} examples that have no image.")
        advance(missing)
        widths = _extend_vocabularies(vocabularies, split, rows)
        for filename, selected in _partition_questions(split).items():
            _write_questions(out / filename, split, rows, selected, vocabularies, widths)
        _write_pixels(out / f"{split.name}_features.h5", split, rows, advance)
    write_json(
        out / "vocab.json",
        {f"{field}_token_to_idx": vocabulary for field, vocabulary in vocabularies.items()},
    )


def _tokenize_question(question: Question) -> list[str]:
    text = question.text.replace(";", " ;").replace(",", " ,").replace("?", "").replace(".", "")
    # Splitting on single spaces makes an empty token of a double one, as FiLM does.
    return [START, *text.split(" "), END]


def _tokenize_program(question: Question) -> list[str]:
    return [START, *_iterate_prefix_tokens(question.program), END] if question.program else []


def _iterate_prefix_tokens(program: Program) -> Iterator[str]:
    yield program.token
    for branch in program.inputs:
        yield from _iterate_prefix_tokens(branch)


def _tokenize_answer(question: Question) -> list[str]:
    return [question.answer] if question.answer else []


TOKENIZERS = {
    "question": _tokenize_question,
    "program": _tokenize_program,
    "answer": _tokenize_answer,
}


def _extend_vocabularies(
    vocabularies: dict[str, Vocabulary], split: Split, rows: list[int]
) -> dict[str, int]:
    """Append a split's new tokens in code-point order. Return each field's maximum length."""
    split_tokens: dict[str, set[str]] = {field: set() for field in TOKENIZERS}
    widths = dict.fromkeys(TOKENIZERS, 0)
    for question in (question for row in rows for question in split.questions(row)):
        for field, tokenize in TOKENIZERS.items():
            tokens = tokenize(question)
            split_tokens[field].update(tokens)
            widths[field] = max(widths[field], len(tokens))
    for field, vocabulary in vocabularies.items():
        for token in sorted(split_tokens[field]):
            vocabulary.setdefault(token, len(vocabulary))
    return widths


def _partition_questions(split: Split) -> dict[str, NDArray[np.bool_]]:
    """Return a mask of question rows for each file. FiLM would take `<NULL>` for an answer."""
    has_image = split.has_image[split.example_rows]
    has_answer = split.question_table["answer"].is_valid().to_numpy()
    answered = has_image & has_answer
    unanswered = has_image & ~has_answer
    filename = f"{split.name}_questions.h5"
    if not (answered.any() and unanswered.any()):
        return {filename: has_image}
    unanswered_filename = f"{split.name}_questions_unanswered.h5"
    logger.warning(
        f"{unanswered_filename} holds the {unanswered.sum():,} questions that have no answer."
    )
    return {filename: answered, unanswered_filename: unanswered}


def _is_decodable(program: Program | None) -> bool:
    """Whether FiLM's reader, which fails on an empty sequence, can rebuild `program`."""
    if program is None:
        return False
    is_binary = BINARY_FUNCTION.fullmatch(program.function)
    arity = 2 if is_binary else int(program.function != "scene")
    return len(program.inputs) == arity and all(map(_is_decodable, program.inputs))


def _write_questions(
    path: Path,
    split: Split,
    rows: list[int],
    selected: NDArray[np.bool_],
    vocabularies: dict[str, Vocabulary],
    widths: dict[str, int],
) -> None:
    """Write the questions of the examples in `rows` for which the mask `selected` is true."""

    def encode(field: str, questions: Sequence[Question]) -> NDArray[np.int32]:
        return _encode_padded(map(TOKENIZERS[field], questions), vocabularies[field], widths[field])

    def select_questions(row: int) -> list[Question]:
        start, stop = split.question_starts[row : row + 2]
        return list(compress(split.questions(row), selected[start:stop]))

    total = int(selected.sum())
    present_counts = {
        name: int(split.question_table[name].is_valid().to_numpy()[selected].sum())
        for name in ("program", "answer", "family")
    }
    written = 0
    decodable_count = 0
    with h5py.File(path, "w") as file:
        file.create_dataset("questions", (total, widths["question"]), np.int32)
        file.create_dataset("image_idxs", (total,), np.int64)
        file.create_dataset("orig_idxs", (total,), np.int64)
        for first in range(0, len(rows), BLOCK_EXAMPLES):
            questions_by_row = [
                select_questions(row) for row in rows[first : first + BLOCK_EXAMPLES]
            ]
            if not (questions := list(chain(*questions_by_row))):
                continue
            block: dict[str, NDArray[np.integer]] = {
                "questions": encode("question", questions),
                "image_idxs": np.repeat(
                    first + np.arange(len(questions_by_row)), list(map(len, questions_by_row))
                ),
                "orig_idxs": np.array([question.id for question in questions], np.int64),
            }
            if present_counts["program"]:
                block["programs"] = encode("program", questions)
            if present_counts["program"] == total:
                block["types"] = block["programs"][:, 1].astype(np.int64)  # the last function
            if present_counts["answer"]:
                block["answers"] = encode("answer", questions)[:, 0].astype(np.int64)
            if present_counts["family"] == total:
                block["question_families"] = np.array(
                    [question.family for question in questions], np.int64
                )
            for name, values in block.items():
                stored = file.require_dataset(name, (total, *values.shape[1:]), values.dtype)
                stored[written : written + len(values)] = values
            written += len(questions)
            decodable_count += sum(_is_decodable(question.program) for question in questions)
        if "programs" in file and decodable_count < total:
            file.move("programs", "raw_programs")
            logger.warning(
                f"{path.name}: {total - decodable_count:,} of {total:,} questions have no program "
                "that FiLM can decode, so the programs are stored as raw_programs."
            )


def _encode_padded(
    sequences: Iterable[list[str]], vocabulary: Vocabulary, width: int
) -> NDArray[np.int32]:
    padded = (tokens + [NULL] * (width - len(tokens)) for tokens in sequences)
    return np.array([[vocabulary[token] for token in tokens] for tokens in padded], np.int32)


def _write_pixels(
    path: Path, split: Split, rows: list[int], advance: Callable[[int], None]
) -> None:
    with h5py.File(path, "w") as file:
        features = file.create_dataset(
            "features", (len(rows), 3, IMAGE_SIDE, IMAGE_SIDE), np.float32
        )
        for index, pixels in enumerate(map_in_threads(partial(_resize_image, split), rows)):
            features[index] = pixels
            advance(1)


def _resize_image(split: Split, row: int) -> NDArray[np.float32]:
    """Return the image of `row` as FiLM reads it: shape [3, 224, 224], values from 0 to 1."""
    image = Image.fromarray(split.images[row]).resize(
        (IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC
    )
    return np.asarray(image, np.float32).transpose(2, 0, 1) / np.float32(255)
