"""Provides programs to the models that execute them, from the exact parser or a learned generator.

Stored programs are used only in training. In evaluation mode, only the question text is used.
"""

from contextlib import suppress
from functools import lru_cache

from torch import Tensor, nn

from redcube.logic import Program, Schema
from redcube.models.base import Batch
from redcube.models.config import ModelConfig
from redcube.models.programs.generator import ProgramGenerator
from redcube.runtime.device import copy_to_device
from redcube.utils.errors import RedcubeError
from redcube.utils.logging import get_logger
from redcube.worlds.clevr.parser import parse

logger = get_logger(__name__)

PLACEHOLDER_PROGRAM = Program.parse("scene exist")

_parse_cached = lru_cache(maxsize=1 << 16)(parse)


class ProgramProvider(nn.Module):
    """`published` selects the generator's architecture, if the programs are learned."""

    def __init__(self, model_config: ModelConfig, published: bool = False) -> None:
        super().__init__()
        assert model_config.schema
        self.schema = model_config.schema
        self.generator = (
            ProgramGenerator(model_config.vocabulary, self.schema, published)
            if model_config.programs == "learned"
            else None
        )
        self._has_warned = False

    def forward(self, batch: Batch) -> tuple[list[Program], Tensor]:
        """Return one program per question, and a bool validity mask [questions, 1].

        A question without a valid program gets `PLACEHOLDER_PROGRAM`.
        """
        stored = batch.programs if self.training else [None] * len(batch.questions)
        pairs = list(zip(batch.questions, stored, strict=True))
        unparsed = [question for question, program in pairs if program is None]
        predicted = iter(
            self.generator(unparsed)
            if self.generator
            else [self._parse_question(question, strict=batch.explain) for question in unparsed]
        )
        programs = [
            self._validate_program(program) if program else next(predicted) for _, program in pairs
        ]
        is_valid = copy_to_device(
            [[program is not None] for program in programs], batch.images.device
        )
        return [program or PLACEHOLDER_PROGRAM for program in programs], is_valid

    def _parse_question(self, question: str, *, strict: bool) -> Program | None:
        try:
            return _parse_cached(question, self.schema)
        except RedcubeError as error:
            if strict:
                raise
            self._warn_once(
                f"Cannot parse questions such as {question!r}; their predictions are "
                f"uninformative. {error}"
            )
            return None

    def _validate_program(self, program: Program) -> Program | None:
        if is_executable(program, self.schema):
            return program
        self._warn_once(
            f"Training skips programs such as '{program}', which do not output an answer or use "
            "a concept that is not in the dataset's schema."
        )
        return None

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            logger.warning(message)
        self._has_warned = True


@lru_cache(maxsize=1 << 14)
def is_executable(program: Program, schema: Schema) -> bool:
    """Return whether `program` outputs an answer and uses only concepts in `schema`."""
    return program.question_type is not None and schema.supports_program(program)


def has_exact_parser(model: nn.Module) -> bool:
    """Return whether `model` parses the text, and so is not limited to its training vocabulary."""
    return any(
        isinstance(child, ProgramProvider) and not child.generator for child in model.children()
    )


def parses_to_program(question: str, program: Program, schema: Schema) -> bool:
    """Return whether the exact parser maps `question` to `program`; False on a parse error."""
    with suppress(RedcubeError):
        return parse(question, schema) == program
    return False
