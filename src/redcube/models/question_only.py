"""A question-only baseline. Its accuracy above chance measures the bias of the questions."""

from torch import Tensor, nn

from redcube.config.training import FILM_DEFAULTS
from redcube.models.base import Batch
from redcube.models.layers.common import QuestionEncoder
from redcube.models.spec import ModelSpec
from redcube.models.stored_names import register_stored_names
from redcube.models.vocabulary import Vocabulary


class QuestionOnlyModel(nn.Module):
    """A GRU question encoder and an MLP classifier. It ignores `batch.images`."""

    SUPPORTS_AUTOCAST = True

    def __init__(self, vocabulary: Vocabulary, embedding_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.question_encoder = QuestionEncoder(len(vocabulary.words), embedding_dim, hidden_dim)
        self.classifier = nn.Sequential(
            nn.Linear(hidden_dim, 2 * hidden_dim),
            nn.ReLU(),
            nn.Linear(2 * hidden_dim, len(vocabulary.answers)),
        )
        register_stored_names(self, question_encoder="question", classifier="classify")

    def forward(self, batch: Batch) -> Tensor:
        return self.classifier(self.question_encoder(batch))


EMBEDDING_AND_HIDDEN_DIMS = {"compact": (64, 128), "paper": (300, 512)}
SPEC = ModelSpec(
    name="blind",
    build=lambda config, size: QuestionOnlyModel(
        config.vocabulary, *EMBEDDING_AND_HIDDEN_DIMS[size]
    ),
    defaults=FILM_DEFAULTS,
)
