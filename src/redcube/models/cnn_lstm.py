"""CNN-LSTM and CNN-LSTM-SA (Johnson et al., 2017): the baselines for FiLM.

The `paper` configs are the published ones for each world. The ShapeWorld study does not state its
LSTM size, so `SHAPEWORLD_PAPER` uses the size that the study's launch script implies.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from redcube.config.training import FILM_DEFAULTS
from redcube.models.base import Batch
from redcube.models.config import ModelConfig
from redcube.models.layers import stems
from redcube.models.layers.common import QuestionEncoder
from redcube.models.layers.recurrent import Lstm
from redcube.models.spec import ModelSpec
from redcube.models.stored_names import register_stored_names

HOP_COUNT = 2


@dataclass(frozen=True, kw_only=True)
class BaselineConfig:
    stem: stems.StemConfig
    embedding_dim: int
    lstm_dim: int
    lstm_layers: int = 1
    projection_dim: int
    """Channels before pooling in CNN-LSTM; the attention's hidden size in CNN-LSTM-SA."""
    pooled_size: int
    """The height and width to which CNN-LSTM max-pools its feature maps."""
    classifier_dim: int
    batch_norm: bool = True


COMPACT = BaselineConfig(
    stem=stems.CLEVR_COMPACT,
    embedding_dim=64,
    lstm_dim=128,
    projection_dim=96,
    pooled_size=3,
    classifier_dim=256,
)
PAPER = BaselineConfig(
    stem=stems.CLEVR_PAPER,
    embedding_dim=300,
    lstm_dim=256,
    lstm_layers=2,
    projection_dim=512,
    pooled_size=7,
    classifier_dim=1024,
    batch_norm=False,
)
SHAPEWORLD_COMPACT = replace(
    COMPACT, stem=stems.SHAPEWORLD_COMPACT, projection_dim=128, pooled_size=1
)
SHAPEWORLD_PAPER = BaselineConfig(
    stem=stems.SHAPEWORLD_PAPER,
    embedding_dim=200,
    lstm_dim=4096,
    projection_dim=512,
    pooled_size=1,
    classifier_dim=1024,
)


class _Baseline(nn.Module):
    SUPPORTS_AUTOCAST = True

    def __init__(self, model_config: ModelConfig, config: BaselineConfig, fused_dim: int) -> None:
        super().__init__()
        vocabulary = model_config.vocabulary
        norm_layer = nn.BatchNorm1d if config.batch_norm else nn.Identity
        self.stem = config.stem.build(model_config)
        self.question_encoder = QuestionEncoder(
            len(vocabulary.words), config.embedding_dim, config.lstm_dim, Lstm, config.lstm_layers
        )
        self.classifier = nn.Sequential(
            norm_layer(fused_dim),
            nn.Linear(fused_dim, config.classifier_dim),
            norm_layer(config.classifier_dim),
            nn.ReLU(),
            nn.Linear(config.classifier_dim, len(vocabulary.answers)),
        )
        register_stored_names(self, question_encoder="question", classifier="classify")


class CnnLstm(_Baseline):
    def __init__(self, model_config: ModelConfig, config: BaselineConfig) -> None:
        super().__init__(
            model_config, config, config.projection_dim * config.pooled_size**2 + config.lstm_dim
        )
        self.projection = nn.Sequential(
            nn.Conv2d(config.stem.out_channels, config.projection_dim, 1),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(config.pooled_size),
            nn.Flatten(),
        )
        register_stored_names(self, projection="project")

    def forward(self, batch: Batch) -> Tensor:
        image_features = self.projection(self.stem(batch.images)).index_select(0, batch.image_index)
        return self.classifier(torch.cat([image_features, self.question_encoder(batch)], dim=1))


class CnnLstmSa(_Baseline):
    """Stacked attention: each of `HOP_COUNT` hops adds the attended features to the query."""

    def __init__(self, model_config: ModelConfig, config: BaselineConfig) -> None:
        super().__init__(model_config, config, config.lstm_dim)
        self.projection = nn.Conv2d(config.stem.out_channels, config.lstm_dim, 1)
        self.hops = nn.ModuleList(
            _AttentionHop(config.lstm_dim, config.projection_dim) for _ in range(HOP_COUNT)
        )
        for submodule in (self.projection, self.hops, self.classifier):
            for module in submodule.modules():
                if isinstance(module, nn.Conv2d | nn.Linear):
                    nn.init.kaiming_normal_(module.weight)
        register_stored_names(self, projection="project")

    def forward(self, batch: Batch) -> Tensor:
        features = self.projection(self.stem(batch.images)).flatten(2).mT
        query = self.question_encoder(batch)
        for hop in self.hops:
            query = query + hop(features, query, batch.image_index)
        return self.classifier(query)


class _AttentionHop(nn.Module):
    """One layer of additive attention over the spatial positions."""

    def __init__(self, feature_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.key_projection = nn.Linear(feature_dim, hidden_dim)
        self.query = nn.Linear(feature_dim, hidden_dim)
        self.score = nn.Linear(hidden_dim, 1, bias=False)
        register_stored_names(self, key_projection="image")

    def forward(self, features: Tensor, query: Tensor, image_index: Tensor) -> Tensor:
        """Pool `features` [images, positions, dim] with `query` [questions, dim], per question."""
        keys = self.key_projection(features).index_select(0, image_index)
        weights = self.score(torch.tanh(keys + self.query(query)[:, None])).softmax(dim=1)
        return (weights.mT @ features.index_select(0, image_index))[:, 0]


PRESETS = {
    ("questions", "compact"): COMPACT,
    ("questions", "paper"): PAPER,
    ("captions", "compact"): SHAPEWORLD_COMPACT,
    ("captions", "paper"): SHAPEWORLD_PAPER,
}
CNN_LSTM_SPEC = ModelSpec(
    name="cnn-lstm",
    build=lambda config, size: CnnLstm(config, PRESETS[config.preset_family, size]),
    defaults=FILM_DEFAULTS,
    supports_encoder=True,
)
CNN_LSTM_SA_SPEC = ModelSpec(
    name="cnn-lstm-sa",
    build=lambda config, size: CnnLstmSa(config, PRESETS[config.preset_family, size]),
    defaults=FILM_DEFAULTS,
    supports_encoder=True,
)
