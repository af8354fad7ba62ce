"""A user's script, which `test_ranks.py` runs both in one process and under torchrun."""

import hashlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import redcube
from redcube.adaptation import base as adaptation_base
from redcube.inference.run import serialize_tensors
from redcube.runtime import device
from redcube.training import trainer

DATA, FILM_RUN, OUTPUT_DIRECTORY = map(Path, sys.argv[1:])
RANK = int(os.environ.get("RANK", 0))


class MixtureOfExperts(nn.Module):
    """Has an auxiliary loss and rarely used weights. Without batch norm, sharding is exact."""

    def __init__(self, vocabulary):
        super().__init__()
        self.image_encoder = nn.Conv2d(3, 8, 8, 8)
        self.question_encoder = nn.EmbeddingBag(len(vocabulary.words), 8, padding_idx=0)
        self.experts = nn.ModuleList(nn.Linear(8, len(vocabulary.answers)) for _ in range(60))
        self.question_count = 0

    def forward(self, batch):
        self.question_count += len(batch.questions)
        hidden = self.image_encoder(batch.images).amax((2, 3))[
            batch.image_index
        ] + self.question_encoder(batch.tokens)
        experts = (self.experts[sum(text.encode()) % 60] for text in batch.questions)
        logits = torch.stack([expert(row) for expert, row in zip(experts, hidden, strict=True)])
        return redcube.Output(logits, {"size": hidden.square().mean()})


device.has_bfloat16 = lambda _: False
adaptation_base.COVERAGE_IMAGES = 41
trainer.EVALUATION_COUNT = 2
torch.manual_seed(RANK)
model = MixtureOfExperts(redcube.vocabulary_of(DATA))
redcube.train(DATA, out=OUTPUT_DIRECTORY / "train", model=model, steps=4)
observations = {"questions": model.question_count}
adapt_options = {"unlabeled": f"{DATA}:test", "steps": 4}
for name, percentile in ("disco", 30), ("no_pseudo_labels", 0):
    run = redcube.Run(OUTPUT_DIRECTORY / "train", model)
    redcube.adapt(
        run, out=OUTPUT_DIRECTORY / name, method="disco", percentile=percentile, **adapt_options
    )
if "RANK" in os.environ:
    original_train_step = trainer.train_step
    observations["states"] = []

    def record_train_step(objective, seed, step):
        loss = original_train_step(objective, seed, step)
        observations["states"].append(
            hashlib.sha256(serialize_tensors(objective.module.state_dict())).hexdigest()
        )
        if RANK == 1 and len(observations["states"]) == 1:
            signal.raise_signal(signal.SIGINT)
        return loss

    trainer.train_step = record_train_step
    with suppress(KeyboardInterrupt):
        redcube.adapt(FILM_RUN, out=OUTPUT_DIRECTORY / "resumed", **adapt_options)
    observations["steps_before_interrupt"] = len(observations["states"])
    for name in ("resumed", "uninterrupted"):
        redcube.adapt(FILM_RUN, out=OUTPUT_DIRECTORY / name, resume=True, **adapt_options)
    trainer.train_step = original_train_step
    for name, options in (
        ("existing_output_error", {"out": OUTPUT_DIRECTORY / "train"}),
        ("config_mismatch_error", {"seed": RANK}),
    ):
        try:
            redcube.train(DATA, **{"out": OUTPUT_DIRECTORY / name, "steps": 1} | options)
        except redcube.RedcubeError as error:
            observations[name] = str(error)
if RANK == 0:  # Evaluation uses no collectives, so one rank can run it.
    observations["accuracy"] = redcube.evaluate(FILM_RUN, data=DATA).accuracy
(OUTPUT_DIRECTORY / f"{RANK}.json").write_text(json.dumps(observations))
