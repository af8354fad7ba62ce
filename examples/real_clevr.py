"""Train NS-CL on redcube's renders alone, and put real CLEVR questions to it.

python examples/real_clevr.py CLEVR_v1.0 out/real-clevr
"""

import json
import sys
from pathlib import Path

import redcube


def main(clevr: Path, out: Path, images: int = 10_000, steps: int | None = None) -> dict:
    ours = redcube.generate("clevr-full", out=out / "rendered", images=images, seed=1).data
    base = redcube.train(ours, out=out / "base", model="nscl", steps=steps, resume=True).run
    # The real images, and nothing else of the release.
    pool = clevr / "images"
    adapted = redcube.adapt(base, unlabeled=pool, out=out / "adapted", steps=steps, resume=True).run

    real = out / "real"
    if not real.exists():
        redcube.import_data(clevr, out=real)
    results = {}
    for run in (base, adapted):
        for split in ("train", "val"):
            scores = redcube.evaluate(run, data=real, split=split)
            results[f"{run.name}, {split}"] = {
                key: getattr(scores, key) for key in ("accuracy", "interval", "questions")
            }
    return results


if __name__ == "__main__":
    print(json.dumps(main(*map(Path, sys.argv[1:])), indent=1))
