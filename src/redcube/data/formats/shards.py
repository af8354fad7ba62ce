"""Join the shards of one `generate` command into the directory that a single run writes."""

from collections.abc import Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

from redcube.data.store import Dataset
from redcube.data.writer import DataSummary, SplitWriter, finish_dataset
from redcube.storage.directories import get_artifact_type, lock_output_directory
from redcube.storage.staging import stage_directory
from redcube.utils.errors import RedcubeError
from redcube.utils.progress import track_progress


def find_shards(directory: Path) -> list[Dataset]:
    """Return the shards directly inside `directory`, sorted by shard number."""
    datasets = (
        Dataset(path) for path in directory.glob("[!.]*/") if get_artifact_type(path) == "data"
    )
    shards = (data for data in datasets if data.manifest.get("shard", [1, 1])[1] > 1)
    return sorted(shards, key=lambda data: data.manifest["shard"])


def join_shards(shards: Sequence[Dataset], out: Path) -> DataSummary:
    """Write the examples of all `shards`, in order, to the new data directory `out`."""
    first = shards[0]
    last = shards[-1]
    _require_complete_run(shards)
    ids = {name: [0, stop] for name, (_, stop) in last.manifest["config"]["ids"].items()}
    config = first.manifest["config"] | {"ids": ids}
    sizes = {}
    with (
        stage_directory(out) as stage,
        lock_output_directory(stage, "data", config, resume=False),
        track_progress("Joining", sum(stop for _, stop in ids.values())) as advance,
    ):
        for name, (_, count) in ids.items():
            writer = SplitWriter(stage / name, count, first.image_size, has_masks=True)
            examples = chain.from_iterable(shard[name] for shard in shards)
            for rows in writer.allocate_parts():
                writer.write_part(rows, list(islice(examples, len(rows))))
                advance(len(rows))
            sizes[name] = writer.finish_split()
        finish_dataset(
            stage,
            sizes,
            image_size=first.image_size,
            schema=first.schema,
            held_out=first.held_out,
            world=first.world,
        )
    return DataSummary(out, sizes)


def _require_complete_run(shards: Sequence[Dataset]) -> None:
    numbers = [shard.manifest["shard"] for shard in shards]
    total = numbers[0][1]
    if numbers != [[number, total] for number in range(1, total + 1)]:
        listing = ", ".join(f"{number}/{count}" for number, count in numbers)
        raise RedcubeError(f"Joining needs each of the {total} shards once, but found {listing}.")
    for previous, current in pairwise(shards):
        old = previous.manifest["config"]
        new = current.manifest["config"]
        is_contiguous = all(new["ids"][name][0] == stop for name, (_, stop) in old["ids"].items())
        if not is_contiguous or old | {"ids": None} != new | {"ids": None}:
            raise RedcubeError(
                f"{previous.path} and {current.path} were made with different settings."
            )
