"""The model `gated`: a bag of words gates the channels of a small convolutional network."""

from torch import Tensor, nn

import redcube

CHANNELS = 32


class GatedNet(nn.Module):
    def __init__(self, config: redcube.ModelConfig) -> None:
        super().__init__()
        self.image_encoder = nn.Sequential(
            nn.Conv2d(3, CHANNELS, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
        )
        word_count = len(config.vocabulary.words)
        self.question_encoder = nn.EmbeddingBag(word_count, CHANNELS, mode="sum", padding_idx=0)
        self.classifier = nn.Linear(CHANNELS, len(config.vocabulary.answers))

    def forward(self, batch: redcube.Batch) -> Tensor:
        features = self.image_encoder(batch.images)[batch.image_index]
        return self.classifier(features * self.question_encoder(batch.tokens).sigmoid())


OPTIMIZATION = redcube.OptimizationConfig(
    optimizer="adam",
    learning_rate=0.01,
    weight_decay=0,
    use_lr_schedule=True,
    batch_size=32,
    max_questions_per_image=4,
)
SPEC = redcube.register_model(
    redcube.ModelSpec(
        name="gated",
        build=lambda config, size: GatedNet(config),
        defaults={
            ("questions", "compact"): redcube.TrainingDefaults(
                OPTIMIZATION, steps=(150, 500, 1_000)
            )
        },
    )
)
