"""NS-CL's attribute operators and concept embeddings, which map features to probabilities."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.logic import Schema
from redcube.models.nscl.soft_executor import SceneProbabilities
from redcube.models.stored_names import register_stored_names


class ConceptEmbeddings(nn.Module):
    """Linear attribute operators, each with one embedding per concept in its output space."""

    def __init__(
        self, feature_dim: int, operator_count: int, concept_count: int, embedding_dim: int
    ) -> None:
        super().__init__()
        self.operators = nn.Linear(feature_dim, operator_count * embedding_dim)
        self.embeddings = nn.Parameter(torch.randn(operator_count, concept_count, embedding_dim))
        register_stored_names(self, embeddings="concepts")

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Project `features` [..., feature_dim] with every operator.

        Returns:
            The unit-norm projections [..., operators, embedding_dim], and their cosine
            similarities to the concept embeddings [..., operators, concepts].
        """
        projections = F.normalize(
            self.operators(features).unflatten(-1, (len(self.embeddings), -1)), dim=-1
        )
        embeddings = F.normalize(self.embeddings, dim=-1)
        return projections, torch.einsum("...as,acs->...ac", projections, embeddings)


class SoftmaxConceptHead(nn.Module):
    """A softmax over the values of each attribute, and over each pair of opposite relations.

    The groups come from `schema`, which is derived from the programs.
    """

    EMBEDDING_DIM = 16
    LOGIT_SCALE = 8.0

    def __init__(self, schema: Schema, feature_dim: int) -> None:
        super().__init__()
        self.object_embeddings = ConceptEmbeddings(
            feature_dim, len(schema.attributes), len(schema.values), self.EMBEDDING_DIM
        )
        self.pair_embeddings = ConceptEmbeddings(
            feature_dim, 1, len(schema.relations), self.EMBEDDING_DIM
        )
        value_mask = [
            [value in attribute_values for value in schema.values]
            for attribute_values in schema.attributes.values()
        ]
        self.value_mask = nn.Buffer(torch.tensor(value_mask), persistent=False)
        register_stored_names(self, object_embeddings="objects", pair_embeddings="pairs")

    def forward(self, objects: Tensor, pairs: Tensor, present: Tensor) -> SceneProbabilities:
        """Compute the concept probabilities of every object and pair.

        Args:
            objects: Object features, [images, objects, feature_dim].
            pairs: Features of ordered pairs, [images, objects, objects, feature_dim].
            present: The probability that each slot holds an object, [images, objects].
        """
        logits = (self.LOGIT_SCALE * self.object_embeddings(objects)[1]).masked_fill(
            ~self.value_mask, -torch.inf
        )
        values = logits.softmax(dim=-1).transpose(1, 2)
        relation_logits = self.LOGIT_SCALE * self.pair_embeddings(pairs)[1][..., 0, :].unflatten(
            -1, (-1, 2)
        )
        related = relation_logits.softmax(dim=-1).flatten(-2).permute(0, 3, 1, 2)
        return _build_scene_probabilities(
            present, values.sum(dim=1).mT, values, related, values @ values.mT
        )


class SigmoidConceptHead(nn.Module):
    """The published head: a sigmoid per concept, and a learned soft assignment to operators."""

    EMBEDDING_DIM = 64
    MARGIN = 0.15
    SAME_MARGIN = 0.5
    MAX_LOGIT = 4.0

    def __init__(self, schema: Schema, feature_dim: int) -> None:
        super().__init__()
        # The shapes are (operators, concepts). Objects and pairs each have one extra operator.
        object_shape = (len(schema.attributes) + 1, len(schema.values))
        pair_shape = (2, len(schema.relations))
        self.object_embeddings = ConceptEmbeddings(feature_dim, *object_shape, self.EMBEDDING_DIM)
        self.pair_embeddings = ConceptEmbeddings(feature_dim, *pair_shape, self.EMBEDDING_DIM)
        self.object_operator_logits = nn.Parameter(0.1 * torch.randn(object_shape))
        self.pair_operator_logits = nn.Parameter(0.1 * torch.randn(pair_shape))
        register_stored_names(
            self,
            object_embeddings="objects",
            pair_embeddings="pairs",
            object_operator_logits="owners",
            pair_operator_logits="pair_owners",
        )

    def forward(self, objects: Tensor, pairs: Tensor, present: Tensor) -> SceneProbabilities:
        """Compute concept probabilities, with the arguments of `SoftmaxConceptHead.forward`."""
        projections, cosines = self.object_embeddings(F.normalize(objects, dim=-1))
        scores = self._compute_logits(
            cosines, self.MARGIN
        ) + self.object_operator_logits.log_softmax(dim=0)
        pair_cosines = self.pair_embeddings(F.normalize(pairs, dim=-1))[1]
        pair_scores = self._compute_logits(
            pair_cosines, self.MARGIN
        ) + self.pair_operator_logits.log_softmax(dim=0)
        attribute_projections = projections[:, :, :-1].transpose(1, 2)
        return _build_scene_probabilities(
            present,
            has=scores.logsumexp(dim=2).sigmoid().mT,
            values=scores[:, :, :-1].softmax(dim=-1).transpose(1, 2),
            related=pair_scores.logsumexp(dim=3).sigmoid().permute(0, 3, 1, 2),
            same=self._compute_logits(
                attribute_projections @ attribute_projections.mT, self.SAME_MARGIN
            ).sigmoid(),
        )

    def _compute_logits(self, cosines: Tensor, margin: float) -> Tensor:
        return self.MAX_LOGIT * (cosines - margin) / (1 - margin)


def _build_scene_probabilities(
    present: Tensor, has: Tensor, values: Tensor, related: Tensor, same: Tensor
) -> SceneProbabilities:
    """Mask `related` and `same`, so that they exclude absent objects and the object itself."""
    pair_mask = present[:, None, None] * (1 - torch.eye(present.shape[1], device=present.device))
    return SceneProbabilities(present, has, values, related * pair_mask, same * pair_mask)
