"""Adapt a model that is not redcube's: `python examples/own_model.py OUT`."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import redcube


class GatedNet(nn.Module):
    """A bag of words gates a small convolutional net. Any module from batch to logits will do."""

    def __init__(self, words: int, answers: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.see = nn.Sequential(*layers, nn.MaxPool2d(2))
        self.read = nn.EmbeddingBag(words, 64, mode="sum", padding_idx=0)
        self.join = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        self.answer = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, answers))

    def forward(self, batch: redcube.Batch) -> Tensor:
        places = self.see(batch.images).flatten(2).mT[batch.image_index]
        question = self.read(batch.tokens)
        found = self.join(places * question[:, None].sigmoid()).amax(dim=1)
        return self.answer(torch.cat([found, question], dim=1))


def to_gray(images: Tensor, rng: np.random.Generator) -> Tensor:
    return images.mean(dim=1, keepdim=True).expand_as(images)


def main(out: Path, images: int = 4_000, steps: int = 1_000) -> None:
    data = redcube.generate("clevr-ref", out=out / "data", images=images).data
    vocabulary = redcube.vocabulary_of(data)
    torch.manual_seed(0)
    model = GatedNet(len(vocabulary.words), len(vocabulary.answers))
    # Or use your own loop. Omit from_scratch if the model has pre-trained weights.
    base = redcube.train(data, out=out / "base", model=model, from_scratch=True, steps=steps)

    gray = redcube.View("gray", to_gray, destroys=["color"])
    adapted = redcube.adapt(
        model,
        labeled=data,
        unlabeled=f"{data}:test",  # or any folder of images
        views=["shift", "mirror", "recolor", gray],
        out=out / "adapted",
        steps=3 * steps,
        rate=0.006,  # the default is gentle, and this small net has shape still to learn
    )
    for run in (base.run, adapted.run):
        scores = redcube.evaluate(redcube.Run(run, model), data=data, split="unseen")
        print(f"{run.name}: {scores.accuracy:.3f} on new combinations")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
