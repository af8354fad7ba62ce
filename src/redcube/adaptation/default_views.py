"""The default views of an adaptation run, which depend on the correlations in its data."""

from torch import nn

from redcube.adaptation.base import AdaptationMethod
from redcube.adaptation.crosscheck.caption_estimator import CAPTION_CORRELATED_PAIRS
from redcube.adaptation.crosscheck.correlations import CorrelatedPair, find_correlated_attributes
from redcube.loaders.augmentations import VIEWS, View
from redcube.loaders.labeled import TrainingData
from redcube.training.context import get_default_views

CORRELATION_SAMPLE_IMAGES = 2_000


def find_training_correlations(training_data: TrainingData) -> set[CorrelatedPair]:
    """Return the pairs of attributes that are correlated in `training_data`."""
    if training_data.world.preset_family == "captions":
        return CAPTION_CORRELATED_PAIRS
    train = training_data.train
    rows = train.rows[:CORRELATION_SAMPLE_IMAGES].tolist()
    return find_correlated_attributes(
        question for row in rows for question in train.get_questions(row)
    )


def get_adaptation_views(
    method_type: type[AdaptationMethod], training_data: TrainingData, model: nn.Module
) -> list[View]:
    """Return the views of `train` and, if the method uses any, those that destroy a correlate."""
    views = get_default_views(training_data, model)
    if not (method_type.DESTROYING_VIEWS and training_data.schema):
        return views
    # A small dataset may not reveal a correlation, so color is always included.
    attributes = {"color"}.union(*find_training_correlations(training_data))
    attributes.intersection_update(training_data.schema.attributes)
    return [*views, *(view for view in VIEWS.values() if attributes.intersection(view.destroys))]
