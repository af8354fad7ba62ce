"""FiLM over a graph whose nodes are an image's single-color regions. It is original to redcube.

FiLM on a grid must compute "left of" from small convolutions and absolute coordinates, and mostly
fails to. Here every pair of regions has an edge that encodes their offset and their differences,
and each node aggregates its messages by maximum, which implements the captions' existential
"some". The model receives no programs, boxes or attributes.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.config.training import CAPTION_OPTIMIZATION, TrainingDefaults
from redcube.models.base import Batch
from redcube.models.config import ModelConfig
from redcube.models.graph.segmentation import find_regions
from redcube.models.layers.common import ConvSpec, build_stem, gather_final_states
from redcube.models.layers.recurrent import Gru
from redcube.models.spec import ModelSpec
from redcube.models.stored_names import register_stored_names

MASK_VALUE = -1e4
SIMILARITY_DIM = 16  # of the shape and hue embeddings whose cosine similarities are edge features


@dataclass(frozen=True, kw_only=True)
class GraphConfig:
    stem: tuple[ConvSpec, ...]
    caption_dim: int
    node_dim: int
    message_dim: int
    layer_count: int


COMPACT = GraphConfig(
    stem=(ConvSpec(16, stride=2), ConvSpec(32, stride=2), ConvSpec(64, stride=2)),
    caption_dim=128,
    node_dim=96,
    message_dim=32,
    layer_count=3,
)
LARGE = GraphConfig(
    stem=(ConvSpec(64, stride=2), ConvSpec(128, stride=2), ConvSpec(128, stride=2)),
    caption_dim=512,
    node_dim=256,
    message_dim=128,
    layer_count=4,
)


class GraphFilm(nn.Module):
    SUPPORTS_AUTOCAST = True
    SUPPORTS_ANY_IMAGE_SIZE = True  # resizing would blur the region boundaries

    def __init__(self, model_config: ModelConfig, config: GraphConfig) -> None:
        super().__init__()
        vocabulary = model_config.vocabulary
        node_dim = config.node_dim
        caption_dim = config.caption_dim
        self.caption_encoder = CaptionEncoder(len(vocabulary.words), caption_dim)
        self.shape_encoder = nn.Sequential(
            build_stem(config.stem, in_channels=1),
            nn.Flatten(),
            nn.Linear(9 * config.stem[-1].channels, node_dim // 2),
        )
        self.color_encoder = _build_mlp(3, node_dim, node_dim // 2)
        self.ordinal_projection = nn.Linear(4, node_dim)
        self.concept_projection = nn.Linear(node_dim, CaptionEncoder.EMBEDDING_DIM)
        self.similarity_encoder = _build_mlp(2 * CaptionEncoder.PHRASE_COUNT, node_dim, node_dim)
        self.similarity_projections = nn.ModuleList(
            nn.Linear(node_dim // 2, SIMILARITY_DIM) for _ in range(2)
        )
        self.edge_encoder = _build_mlp(7, 2 * config.message_dim, config.message_dim)
        self.layers = nn.ModuleList(
            MessagePassingLayer(node_dim, config.message_dim, caption_dim)
            for _ in range(config.layer_count)
        )
        self.node_output = FilmLinear(node_dim, node_dim, caption_dim)
        self.readout = nn.ModuleList(
            FilmLinear(in_features, caption_dim, caption_dim)
            for in_features in (3 * node_dim, caption_dim)
        )
        self.classifier = nn.Linear(caption_dim, len(vocabulary.answers))
        register_stored_names(
            self,
            caption_encoder="caption",
            shape_encoder="outline",
            color_encoder="color",
            ordinal_projection="place",
            concept_projection="concepts",
            similarity_encoder="matched",
            similarity_projections="compared",
            edge_encoder="edges",
            node_output="read",
            readout="judge",
            classifier="classify",
        )

    def forward(self, batch: Batch) -> Tensor:
        caption, phrases = self.caption_encoder(batch.tokens)
        *per_image, edges = self._build_graph(batch.images)
        present, nodes, concepts, distances = (
            tensor.index_select(0, batch.image_index) for tensor in per_image
        )
        # A word's similarity to a region does not depend on the word's position in the caption.
        similarities = concepts @ phrases.mT / 2
        # Each node also receives its distance to the regions that best match each phrase.
        region_attention = similarities.masked_fill(~present[..., None], MASK_VALUE).softmax(dim=1)
        nodes = nodes + self.similarity_encoder(
            torch.cat([similarities, distances @ region_attention - 1.5], dim=2)
        )
        for layer in self.layers:
            nodes = nodes + layer(nodes, edges, present, batch.image_index, caption)
        node_outputs = self.node_output(nodes, caption).float() * present[..., None]
        # Maxima represent "some", sums represent counts, and differences of log sums are ratios.
        totals = torch.tanh(node_outputs).sum(dim=1)
        pooled = torch.cat([node_outputs.amax(dim=1), totals / 2, (totals + 0.2).log()], dim=1)
        for layer in self.readout:
            pooled = layer(pooled, caption)
        return self.classifier(pooled)

    def _build_graph(self, images: Tensor) -> tuple[Tensor, ...]:
        """Build the graph of each image.

        Returns:
            The presence mask [images, slots], node features [images, slots, node_dim], concept
            embeddings [images, slots, EMBEDDING_DIM], distances [images, slots, slots] and edge
            features [images, slots, slots, message_dim].
        """
        present, silhouettes, properties = find_regions(images)
        hues, lightness = _compute_hue_and_lightness(properties[:, :3])
        # The ordinal features (x, y, size and lightness), each scaled to about [-2, 2].
        ordinal_features = torch.cat(
            [4 * properties[:, 3:5] - 2, 20 * properties[:, 5:] - 3, 8 * lightness - 4], dim=1
        )
        embeddings = [
            F.layer_norm(embedding, embedding.shape[1:])
            for embedding in (self.shape_encoder(silhouettes), self.color_encoder(4 * hues - 2))
        ]
        appearance = torch.cat(embeddings, dim=1)

        def scatter_to_slots(rows: Tensor) -> Tensor:
            return rows.new_zeros(*present.shape, rows.shape[1]).index_put((present,), rows)

        padded_features = scatter_to_slots(ordinal_features)
        offsets = padded_features[:, :, None] - padded_features[:, None]
        distances = offsets[..., :2].norm(dim=3)
        unit_embeddings = (
            scatter_to_slots(F.normalize(projection(embedding), dim=1))
            for projection, embedding in zip(self.similarity_projections, embeddings, strict=True)
        )
        pair_features = torch.stack(
            [distances, *(2 * vectors @ vectors.mT for vectors in unit_embeddings)], dim=3
        )
        edges = self.edge_encoder(torch.cat([offsets, pair_features], dim=3))
        nodes = scatter_to_slots(appearance + self.ordinal_projection(ordinal_features))
        concepts = scatter_to_slots(self.concept_projection(appearance))
        return present, nodes, concepts, distances, edges


class CaptionEncoder(nn.Module):
    """Encodes a caption as a GRU's final state and `PHRASE_COUNT` weighted sums of its words.

    The attention heads are learned. They converge early on the phrases that simple captions need,
    and would never attend to a third phrase, so there are also Gaussian windows at fixed positions.
    """

    HEAD_COUNT = 10
    WINDOW_COUNT = 8
    PHRASE_COUNT = HEAD_COUNT + WINDOW_COUNT
    EMBEDDING_DIM = 32
    POSITION_BIAS_SCALE = 12
    WINDOW_WIDTH = 0.11  # as a fraction of the caption length

    def __init__(self, vocabulary_size: int, caption_dim: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, self.EMBEDDING_DIM)
        self.gru = Gru(self.EMBEDDING_DIM, caption_dim, batch_first=True)
        self.attention = nn.Linear(caption_dim, self.HEAD_COUNT)
        # The heads start at different positions; otherwise all would converge on one clause.
        self.head_centers = nn.Parameter(torch.linspace(0, 1, self.HEAD_COUNT))
        self.word_gates = nn.Embedding(vocabulary_size, 1, _weight=torch.zeros(vocabulary_size, 1))
        self.fusion = nn.Linear(caption_dim + self.PHRASE_COUNT * self.EMBEDDING_DIM, caption_dim)
        register_stored_names(
            self,
            embedding="embed",
            attention="attend",
            head_centers="homes",
            word_gates="salience",
            fusion="join",
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `tokens` [captions, words], which are padded with 0.

        Returns:
            Caption embeddings [captions, caption_dim], and phrase embeddings
            [captions, PHRASE_COUNT, EMBEDDING_DIM].
        """
        word_embeddings = self.embedding(tokens)
        states, _ = self.gru(word_embeddings)
        lengths = tokens.count_nonzero(dim=1)
        final_states = gather_final_states(states, lengths)
        positions = torch.arange(1, tokens.shape[1] + 1, device=tokens.device) / lengths[:, None]
        scores = (
            2 * self.attention(states)
            - self.POSITION_BIAS_SCALE * (positions[..., None] - self.head_centers) ** 2
        )
        weights = scores.masked_fill(tokens[..., None] == 0, MASK_VALUE).softmax(dim=1)
        window_centers = torch.linspace(0.1, 0.95, self.WINDOW_COUNT, device=tokens.device)
        windows = (-(((positions[..., None] - window_centers) / self.WINDOW_WIDTH) ** 2)).exp()
        windows = windows * (5 * self.word_gates(tokens)).sigmoid() * (tokens[..., None] != 0)
        phrases = torch.cat([weights, windows], dim=2).mT @ word_embeddings
        fused = self.fusion(torch.cat([final_states, phrases.flatten(1)], dim=1))
        return F.gelu(F.layer_norm(fused, fused.shape[1:])), phrases


class FilmLinear(nn.Module):
    """A linear layer, then a scale and shift computed from the caption embedding, then ReLU."""

    def __init__(self, in_features: int, out_features: int, caption_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.film_generator = nn.Linear(caption_dim, 2 * out_features)
        register_stored_names(self, film_generator="modulate")

    def forward(self, x: Tensor, caption: Tensor) -> Tensor:
        modulation = self.film_generator(caption)
        scale, shift = (modulation[:, None] if x.ndim == 3 else modulation).chunk(2, dim=-1)
        return torch.addcmul(shift, self.linear(x), 1 + scale).relu_()


class MessagePassingLayer(nn.Module):
    """Message passing that takes the channel-wise maximum of message plus weighted edge feature."""

    def __init__(self, node_dim: int, message_dim: int, caption_dim: int) -> None:
        super().__init__()
        self.node_transform = FilmLinear(node_dim, node_dim, caption_dim)
        self.message_projection = nn.Linear(node_dim, message_dim)
        self.edge_gate = nn.Linear(caption_dim, message_dim)
        self.combine = FilmLinear(node_dim + message_dim, node_dim, caption_dim)
        self.output_projection = nn.Linear(node_dim, node_dim)
        register_stored_names(
            self,
            node_transform="think",
            message_projection="send",
            edge_gate="weigh",
            combine="hear",
            output_projection="update",
        )

    def forward(
        self, nodes: Tensor, edges: Tensor, present: Tensor, image_index: Tensor, caption: Tensor
    ) -> Tensor:
        transformed = self.node_transform(nodes, caption)
        aggregated = aggregate_max_messages(
            self.message_projection(transformed),
            self.edge_gate(caption),
            edges,
            present,
            image_index,
        )
        return self.output_projection(
            self.combine(torch.cat([transformed, aggregated], dim=2), caption)
        )


def aggregate_max_messages(
    messages: Tensor, weights: Tensor, edges: Tensor, present: Tensor, image_index: Tensor
) -> Tensor:
    """For question q and node i, compute `max_j(messages[q, j] + weights[q] * edges[image, i, j])`.

    The maximum is channel-wise, over all present nodes j, including i.

    Args:
        messages: [questions, slots, message_dim]. The result has the same shape.
        weights: [questions, message_dim].
        edges: [images, slots, slots, message_dim].
        present: Bool [questions, slots].
        image_index: The image of each question, [questions].
    """
    messages = messages.masked_fill(~present[..., None], MASK_VALUE)
    slot_count, message_dim = messages.shape[1:]
    # Only the maxima receive gradients: find the argmax without autograd, then recompute the sums.
    with torch.no_grad():
        candidates = edges.index_select(0, image_index).mul_(weights[:, None, None])
        candidates = candidates.add_(messages[:, None]).permute(0, 3, 1, 2)
        # On a CPU, `max_pool2d` is several times as fast as `max`.
        pair_indices = F.max_pool2d(candidates, (1, slot_count), return_indices=True)[1][..., 0].mT
    edge_indices = (pair_indices + slot_count * slot_count * image_index[:, None, None]).flatten(
        0, 1
    )
    selected_edges = edges.reshape(-1, message_dim).gather(0, edge_indices).view_as(messages)
    return torch.addcmul(
        messages.gather(1, pair_indices % slot_count), weights[:, None], selected_edges
    )


def _compute_hue_and_lightness(colors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the HSL hue and lightness. The hue is the saturated RGB color, or black for gray."""
    low, high = colors.aminmax(dim=1, keepdim=True)
    return (colors - low) / (high - low + 0.02), (low + high) / 2


def _build_mlp(in_features: int, hidden_dim: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, out_features)
    )


DEFAULTS = TrainingDefaults(
    replace(CAPTION_OPTIMIZATION, learning_rate=5e-3, batch_size=48),
    (1_000, 2_500, 4_000),
    max_training_steps=12_000,
    reweight_by_error=True,
)
SPEC = ModelSpec(
    name="graph",
    build=lambda config, size: GraphFilm(config, COMPACT if size == "compact" else LARGE),
    defaults={("captions", "compact"): DEFAULTS, ("captions", "paper"): DEFAULTS},
)
