"""A sequence-to-sequence model that generates a question's program.

The published model (Johnson et al., 2017) is a pair of two-layer LSTMs. The compact one is smaller,
has a bidirectional encoder and attends to the words, which makes it much faster to train.

Programs are decoded in prefix order, so the required type of each token is known. Decoding is
constrained by these types: unlike the published decoder, it always produces a well-formed program
whose output is an answer.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from redcube.logic import Program, Schema
from redcube.logic.operations import QUESTION_OPERATIONS, Type
from redcube.models.layers.common import FreezableModule, gather_final_states
from redcube.models.layers.recurrent import Lstm
from redcube.models.stored_names import register_stored_names
from redcube.models.vocabulary import Vocabulary
from redcube.runtime.device import copy_to_device

MAX_TOKENS = 60  # CLEVR's longest program has 25
DECODE_BATCH_SIZE = 256
NO_TOKEN = -1
# The minimum token count for each output type: `scene`, `unique scene`, `query unique scene`.
MIN_TOKENS_BY_TYPE = {Type.SET: 1, Type.OBJECT: 2, Type.INTEGER: 2, Type.BOOLEAN: 2, Type.VALUE: 3}

LstmState = tuple[Tensor, Tensor] | None


class ProgramGenerator(FreezableModule):
    """Maps question text to programs. It is frozen on construction.

    Args:
        vocabulary: Encodes the questions.
        schema: Determines the program tokens.
        published: Whether to use `LstmSeq2Seq` rather than the compact `AttentionSeq2Seq`.
    """

    def __init__(self, vocabulary: Vocabulary, schema: Schema, published: bool) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.published = published
        self.grammar = Grammar(schema)
        network_class = LstmSeq2Seq if published else AttentionSeq2Seq
        self.network = network_class(len(vocabulary.words), len(self.grammar.nodes))
        # Maps a question to its program string, which uses far less memory than a `Program`.
        self._program_cache: dict[str, str] = {}
        self.register_load_state_dict_post_hook(ProgramGenerator._clear_cache)
        self.requires_grad_(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._clear_cache()
        return super().requires_grad_(requires_grad)

    def forward(self, questions: Sequence[str]) -> list[Program]:
        """Decode each question's program greedily. While frozen, the results are cached."""
        cache = self._program_cache if self.is_frozen else {}
        uncached = sorted((text for text in dict.fromkeys(questions) if text not in cache), key=len)
        for start in range(0, len(uncached), DECODE_BATCH_SIZE):
            chunk = uncached[start : start + DECODE_BATCH_SIZE]
            cache.update(zip(chunk, map(str, self._decode_programs(chunk)), strict=True))
        return [Program.parse(cache[question]) for question in questions]

    def compute_loss(self, questions: Sequence[str], programs: Sequence[Program]) -> Tensor:
        """Return the mean token cross-entropy of `programs`, with teacher forcing."""
        word_ids = self._encode_questions(questions)
        sequences = [torch.tensor(self.grammar.encode_program(program)) for program in programs]
        tokens = copy_to_device(
            pad_sequence(sequences, batch_first=True, padding_value=NO_TOKEN), word_ids.device
        )
        previous_tokens = F.pad(tokens[:, :-1], (1, 0), value=NO_TOKEN)
        logits, _ = self.network.decode(previous_tokens, *self.network.encode(word_ids))
        return F.cross_entropy(
            logits.flatten(0, 1).float(), tokens.flatten(), ignore_index=NO_TOKEN
        )

    @torch.no_grad()
    def _decode_programs(self, questions: Sequence[str]) -> list[Program]:
        word_ids = self._encode_questions(questions)
        decoder_states = [DecoderState(self.grammar) for _ in questions]
        previous_tokens = torch.full_like(word_ids[:, :1], NO_TOKEN)
        # Disable autocast, so that a program does not depend on the rest of its batch.
        with torch.autocast(word_ids.device.type, enabled=False):
            memory, word_mask, state = self.network.encode(word_ids)
            while any(decoder_state.open_types for decoder_state in decoder_states):
                logits, state = self.network.decode(previous_tokens, memory, word_mask, state)
                rows = logits[:, 0].tolist()
                next_tokens = [
                    decoder_state.append_best_token(row)
                    for decoder_state, row in zip(decoder_states, rows, strict=True)
                ]
                previous_tokens = word_ids.new_tensor(next_tokens)[:, None]
        return [
            self.grammar.decode_program(iter(decoder_state.tokens))
            for decoder_state in decoder_states
        ]

    def _encode_questions(self, questions: Sequence[str]) -> Tensor:
        device = next(self.parameters()).device
        return copy_to_device(self.vocabulary.encode(questions), device)

    def _clear_cache(self, *_: Any) -> None:
        self._program_cache.clear()


class Grammar:
    """Assigns a token ID to every node that a schema allows, and indexes the IDs by output type."""

    def __init__(self, schema: Schema) -> None:
        self.nodes = [
            Program(op, (), attribute, value)
            for op, operation in QUESTION_OPERATIONS.items()
            for attribute in (schema.attributes if operation.takes_attribute else [""])
            for value in (
                schema.attributes.get(attribute, schema.relations)
                if operation.takes_value
                else [""]
            )
        ]
        self._token_ids = {node.token: token for token, node in enumerate(self.nodes)}
        operations = [QUESTION_OPERATIONS[node.op] for node in self.nodes]
        self.inputs = [operation.inputs for operation in operations]
        self.min_descendant_counts = [
            sum(MIN_TOKENS_BY_TYPE[input_type] for input_type in input_types)
            for input_types in self.inputs
        ]
        self.tokens_by_type: dict[Type | None, list[int]] = {
            output_type: [
                token
                for token, operation in enumerate(operations)
                if operation.output == output_type
            ]
            for output_type in Type
        }
        self.tokens_by_type[None] = [
            token for token, operation in enumerate(operations) if operation.question_type
        ]

    def encode_program(self, program: Program) -> list[int]:
        """Return the token IDs of `program` in prefix order."""
        descendants = (token for branch in program.inputs for token in self.encode_program(branch))
        return [self._token_ids[program.token], *descendants]

    def decode_program(self, tokens: Iterator[int]) -> Program:
        """Consume one program's IDs from `tokens`. This is the inverse of `encode_program`."""
        token = next(tokens)
        return self.nodes[token]._replace(
            inputs=tuple(self.decode_program(tokens) for _ in self.inputs[token])
        )


class DecoderState:
    """The state of the constrained decoding of one program."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.tokens: list[int] = []
        self.open_types: list[Type | None] = [None]
        """The stack of types that remain to be generated. None stands for any answer type."""

    def append_best_token(self, scores: Sequence[float]) -> int:
        """Append and return the highest-scoring valid token, or `NO_TOKEN` if decoding is done.

        A token is valid if it has the next open type and the program can still be completed within
        `MAX_TOKENS`. `scores` is indexed by token ID.
        """
        if not self.open_types:
            return NO_TOKEN
        candidates = self.grammar.tokens_by_type[self.open_types.pop()]
        reserved_count = sum(
            MIN_TOKENS_BY_TYPE[open_type] for open_type in self.open_types if open_type
        )
        token_budget = MAX_TOKENS - len(self.tokens) - reserved_count
        best_token = max(
            (
                token
                for token in candidates
                if self.grammar.min_descendant_counts[token] < token_budget
            ),
            key=scores.__getitem__,
        )
        self.tokens.append(best_token)
        self.open_types += reversed(self.grammar.inputs[best_token])
        return best_token


class LstmSeq2Seq(nn.Module):
    """The decoder's input is the encoder's final output concatenated with the previous token."""

    def __init__(
        self,
        vocabulary_size: int,
        token_count: int,
        embedding_dim: int = 300,
        hidden_dim: int = 256,
    ) -> None:
        super().__init__()
        self.word_embedding = nn.Embedding(vocabulary_size, embedding_dim)
        self.token_embedding = nn.Embedding(token_count + 1, embedding_dim)
        self.encoder = Lstm(embedding_dim, hidden_dim, 2, batch_first=True)
        self.decoder = Lstm(hidden_dim + embedding_dim, hidden_dim, 2, batch_first=True)
        self.output_head = nn.Linear(hidden_dim, token_count)
        register_stored_names(
            self, word_embedding="embed_word", token_embedding="embed_token", output_head="choose"
        )

    def encode(self, word_ids: Tensor) -> tuple[Tensor, Tensor, LstmState]:
        """Encode `word_ids` [questions, words].

        Returns:
            The last three arguments of `decode`: the encoder memory [questions, length,
            hidden_dim], the non-padding mask [questions, words] and the initial decoder state.
        """
        word_mask = word_ids != 0
        states, _ = self.encoder(self.word_embedding(word_ids))
        return gather_final_states(states, word_mask.sum(dim=1))[:, None], word_mask, None

    def decode(
        self, previous_tokens: Tensor, memory: Tensor, word_mask: Tensor, state: LstmState
    ) -> tuple[Tensor, LstmState]:
        """Return next-token logits [questions, steps, tokens] and the new decoder state.

        `previous_tokens` is [questions, steps]. `NO_TOKEN` serves as the start token.
        """
        tokens = self.token_embedding(previous_tokens - NO_TOKEN)
        question = memory.expand(-1, tokens.shape[1], -1)
        outputs, state = self.decoder(torch.cat([question, tokens], dim=2), state)
        return self.output_head(outputs), state


class AttentionSeq2Seq(nn.Module):
    """The decoder attends to the encoded words at each step. The interface is `LstmSeq2Seq`'s."""

    def __init__(
        self, vocabulary_size: int, token_count: int, embedding_dim: int = 32, hidden_dim: int = 128
    ) -> None:
        super().__init__()
        self.word_embedding = nn.Embedding(vocabulary_size, embedding_dim)
        self.token_embedding = nn.Embedding(token_count + 1, embedding_dim)
        # A bidirectional LSTM would process the padding first, or require slow packed sequences.
        self.forward_encoder = Lstm(embedding_dim, hidden_dim // 2, batch_first=True)
        self.backward_encoder = Lstm(embedding_dim, hidden_dim // 2, batch_first=True)
        self.decoder = Lstm(embedding_dim, hidden_dim, batch_first=True)
        self.query_projection = nn.Linear(hidden_dim, hidden_dim)
        self.output_head = nn.Sequential(
            nn.Linear(2 * hidden_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, token_count)
        )
        register_stored_names(
            self,
            word_embedding="embed_word",
            token_embedding="embed_token",
            forward_encoder="onward",
            backward_encoder="backward",
            query_projection="query",
            output_head="choose",
        )

    def encode(self, word_ids: Tensor) -> tuple[Tensor, Tensor, LstmState]:
        word_mask = word_ids != 0
        positions = torch.arange(word_ids.shape[1], device=word_ids.device)
        reversed_positions = (word_mask.sum(dim=1, keepdim=True) - 1 - positions).clamp(min=0)
        forward_states, _ = self.forward_encoder(self.word_embedding(word_ids))
        backward_states, _ = self.backward_encoder(
            self.word_embedding(word_ids.gather(1, reversed_positions))
        )
        memory = torch.cat(
            [forward_states, backward_states.take_along_dim(reversed_positions[..., None], dim=1)],
            dim=2,
        )
        initial_state = torch.cat(
            [
                gather_final_states(states, word_mask.sum(dim=1))
                for states in (forward_states, backward_states)
            ],
            dim=1,
        )[None]
        return memory, word_mask, (initial_state, initial_state)

    def decode(
        self, previous_tokens: Tensor, memory: Tensor, word_mask: Tensor, state: LstmState
    ) -> tuple[Tensor, LstmState]:
        outputs, state = self.decoder(self.token_embedding(previous_tokens - NO_TOKEN), state)
        scores = (self.query_projection(outputs) @ memory.mT).masked_fill(
            ~word_mask[:, None], -torch.inf
        )
        return self.output_head(torch.cat([outputs, scores.softmax(dim=2) @ memory], dim=2)), state
