"""Inference with a run: the commands `evaluate`, `predict` and `ask`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from redcube.data.images import Pixels, encode_png, read_image, require_pixels
from redcube.data.store import Dataset, Question, Split
from redcube.evaluation.details import require_details_path, write_details
from redcube.evaluation.metrics import Scores, compute_scores, require_answers
from redcube.evaluation.prediction_files import PredictionRow, require_output_path, write_rows
from redcube.evaluation.seen_images import SeenImageCounts, count_seen_images, load_seen_images
from redcube.evaluation.trace_images import render_trace_grid
from redcube.inference.predictor import IndexArray, TorchPredictor, compute_entropy
from redcube.inference.run import Run, open_run
from redcube.inference.world_matching import require_matching_world
from redcube.loaders.labeled import LabeledSampler
from redcube.logic import Program
from redcube.logic.operations import QUESTION_OPERATIONS, Type
from redcube.logic.traces import NO_REFERENT, NO_SUCH_OBJECT, AskResult, Trace, TraceStep
from redcube.models.programs.provider import has_exact_parser
from redcube.storage.atomic import write_bytes
from redcube.utils.errors import RedcubeError, translate_memory_errors
from redcube.utils.logging import get_logger
from redcube.utils.progress import track_progress
from redcube.utils.types import PathLike

logger = get_logger(__name__)

QUESTION_CHUNK_SIZE = 10_000


class Prediction(NamedTuple):
    row: int
    answer: str
    entropy: float


@dataclass(frozen=True)
class PredictResult:
    file: Path
    questions: int
    skipped: int
    """Questions whose image is missing."""


@dataclass(frozen=True)
class EvaluationResult(SeenImageCounts, Scores):
    """A run's scores, and how many of the graded images it has seen."""


@translate_memory_errors()
def evaluate(
    run: PathLike | Run,
    *,
    data: PathLike,
    split: str = "test",
    details: PathLike | None = None,
    device: str = "auto",
) -> EvaluationResult:
    """Return a run's accuracy on a split, with breakdowns, and how many of its images it has seen.

    Args:
        run: A run directory, or an opened run.
        data: The data directory that holds the questions.
        split: The split of `data` to evaluate on.
        details: A CSV, TSV, JSON or JSON Lines file to write one row per question to.
        device: The torch device, or `auto`.
    """
    require_details_path(details)
    data_split = Dataset(data)[split]
    run = open_run(run)
    require_answers(data_split)
    require_matching_world(run, data_split.data)
    seen_images = load_seen_images(run, [data_split.data])
    predictor = run.load_predictor(device)
    labels = data_split.question_table["answer"].drop_null().unique().to_pylist()
    if unknown_answers := sorted(set(labels).difference(predictor.vocabulary.answers)):
        logger.warning(
            f"Answers of {data_split} that the model cannot give: {', '.join(unknown_answers[:20])}"
        )
    answers = _align_answers(data_split, list(generate_predictions(predictor, data_split)))
    scores = compute_scores(data_split, answers)
    if details is not None:
        write_details(details, data_split, answers, answers)
    seen_counts = count_seen_images(
        seen_images, data_split, LabeledSampler.from_split(data_split).rows
    )
    return EvaluationResult(**vars(scores), **vars(seen_counts))


@translate_memory_errors()
def predict(
    run: PathLike | Run, *, data: PathLike, split: str = "test", out: PathLike, device: str = "auto"
) -> PredictResult:
    """Write one row per question, with the run's answer and its entropy in nats.

    Args:
        run: A run directory, or an opened run.
        data: The data directory that holds the questions.
        split: The split of `data` to answer.
        out: The output file. Its extension selects the format: `.jsonl`, `.json`, `.csv` or `.tsv`.
        device: The torch device, or `auto`.
    """
    out = Path(out)
    require_output_path(out, PredictionRow)
    data_split = Dataset(data)[split]
    run = open_run(run)
    require_matching_world(run, data_split.data)
    ids = data_split.question_table["id"]
    texts = data_split.question_table["text"]
    filenames = data_split.example_table["filename"].to_pylist()

    def create_row(prediction: Prediction) -> PredictionRow:
        row, answer, answer_entropy = prediction
        image = filenames[data_split.example_rows[row]]
        text = texts[row].as_py()
        return PredictionRow(ids[row].as_py(), image, text, answer, answer_entropy, data_split.name)

    write_rows(
        out,
        PredictionRow,
        map(create_row, generate_predictions(run.load_predictor(device), data_split)),
    )
    row_count = int(data_split.has_image[data_split.example_rows].sum())
    return PredictResult(out, row_count, len(ids) - row_count)


@translate_memory_errors()
def ask(
    run: PathLike | Run,
    image: PathLike | Pixels,
    question: str,
    *,
    picture: PathLike | None = None,
    device: str = "auto",
) -> AskResult:
    """Answer one question about one image.

    A model that executes programs also returns a trace. If the trace has no single object for a
    description, the answer is `no such object`.

    Args:
        run: A run directory, or an opened run.
        image: An image file, or an array [height, width, RGB].
        question: The text of the question.
        picture: A new PNG file to render the trace to.
        device: The torch device, or `auto`.
    """
    if picture and (Path(picture).exists() or Path(picture).suffix.lower() != ".png"):
        raise RedcubeError(f"picture (--picture) must name a new .png file, got {picture}.")
    predictor = open_run(run).load_predictor(device)
    if unknown_words := _find_unknown_words(predictor, question):
        raise RedcubeError(
            f"The question has words outside the model's vocabulary: {', '.join(unknown_words)}. "
            f"Known words: {' '.join(predictor.vocabulary.words[2:200])}."
        )
    pixels = image if isinstance(image, np.ndarray) else read_image(Path(image))
    require_pixels(pixels, "height, width")
    result = predict_with_trace(predictor, pixels, question)
    if result.trace:
        _require_trained_answer(result.trace.steps[-1], predictor.vocabulary.answers)
    if picture:
        if not result.trace:
            raise RedcubeError(
                f"Cannot write picture={picture}: the model's output has no steps to draw. "
                "Only tbd and nscl return a trace."
            )
        write_bytes(Path(picture), encode_png(render_trace_grid(pixels, result.trace)))
    if result.trace and (reason := result.trace.describe_missing_referent()):
        return replace(result, answer=NO_SUCH_OBJECT, probability=None, reason=reason)
    return result


@torch.no_grad()
def predict_with_trace(predictor: TorchPredictor, pixels: Pixels, question: str) -> AskResult:
    output = predictor.forward(
        predictor.preprocess_images(pixels[None]), [0], [Question(question)], explain=True
    )
    (log_probs,) = output.logits.log_softmax(dim=1)
    answer_id = int(log_probs.argmax())
    # A user-defined model may return any type as `trace`.
    traces = output.trace if isinstance(output.trace, Sequence) else []
    return AskResult(
        predictor.vocabulary.answers[answer_id],
        float(log_probs[answer_id].exp()),
        float(compute_entropy(log_probs)),
        next((trace for trace in traces if isinstance(trace, Trace)), None),
    )


def generate_predictions(
    predictor: TorchPredictor, split: Split, max_images: int | None = None
) -> Iterator[Prediction]:
    """Yield a prediction per question about the first `max_images` images (None: all images)."""
    is_included = split.has_image & (np.cumsum(split.has_image) <= (max_images or len(split)))
    rows = np.flatnonzero(is_included[split.example_rows])
    if not len(rows):
        raise RedcubeError(f"{split} has no question with an image.")
    unknown_words: set[str] = set()
    with track_progress("Answering", len(rows)) as advance:
        for start in range(0, len(rows), QUESTION_CHUNK_SIZE):
            chunk_rows = rows[start : start + QUESTION_CHUNK_SIZE]
            questions = _load_unlabeled_questions(split, chunk_rows)
            for text in {question.text for question in questions}:
                unknown_words.update(_find_unknown_words(predictor, text))
            log_probs = predictor.predict_log_probs(
                split.images, split.example_rows[chunk_rows], questions, report_progress=advance
            )
            answers = (
                predictor.vocabulary.answers[answer_id]
                for answer_id in log_probs.argmax(dim=1).tolist()
            )
            yield from map(
                Prediction, chunk_rows.tolist(), answers, compute_entropy(log_probs).tolist()
            )
    if unknown_words:
        logger.warning(
            f"Words of {split} that are new to the model: {', '.join(sorted(unknown_words)[:20])}"
        )


def grade_predictions(split: Split, predicted: Sequence[Prediction]) -> Scores:
    return compute_scores(split, _align_answers(split, predicted))


def _align_answers(split: Split, predicted: Sequence[Prediction]) -> list[str | None]:
    answers: list[str | None] = [None] * len(split.question_table)
    for row, answer, _ in predicted:
        answers[row] = answer
    return answers


def compute_sampled_accuracy(predictor: TorchPredictor, split: Split, max_images: int) -> float:
    """Return accuracy on the first `max_images` images of `split`."""
    return grade_predictions(
        split, list(generate_predictions(predictor, split, max_images))
    ).accuracy


def _require_trained_answer(last_step: TraceStep, answers: Sequence[str]) -> None:
    """Reject answers and question types that the parser supports but training did not include."""
    if last_step.value not in (None, NO_REFERENT, *answers):
        raise RedcubeError(
            f"The program returns {last_step.value!r}, an answer that the model never learned."
        )
    answer_types = {
        Type.INTEGER
        if answer.isdecimal()
        else Type.BOOLEAN
        if answer in ("yes", "no")
        else Type.VALUE
        for answer in answers
    }
    operation = QUESTION_OPERATIONS.get(last_step.token) or QUESTION_OPERATIONS.get(
        last_step.token.partition("_")[0]
    )
    if operation and operation.output not in answer_types:
        raise RedcubeError(
            f"The model never learned to answer {operation.question_type} questions."
        )


def _find_unknown_words(predictor: TorchPredictor, question: str) -> list[str]:
    unknown_words = predictor.vocabulary.find_unknown_words(question)
    return [] if unknown_words and has_exact_parser(predictor.model) else unknown_words


def _load_unlabeled_questions(split: Split, rows: IndexArray) -> list[Question]:
    table = split.question_table.slice(rows[0], rows[-1] + 1 - rows[0]).take(rows - rows[0])
    return [
        Question(text, program=Program.parse(program) if program else None)
        for text, program in zip(
            table["text"].to_pylist(), table["program"].to_pylist(), strict=True
        )
    ]
