"""Read the rank and the world size from the environment variables that `torchrun` sets."""

import os


def get_launched_world_size() -> int:
    """Return the number of launched processes, or 1 outside a distributed launch."""
    # Cluster scripts often set WORLD_SIZE for non-distributed commands too.
    is_distributed = all(os.environ.get(name) for name in ("WORLD_SIZE", "RANK", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if is_distributed else 1


def is_rank_zero() -> bool:
    """Return whether this process is rank 0, the only one that prints."""
    return get_launched_world_size() == 1 or os.environ["RANK"] == "0"


def get_local_rank() -> int:
    """Return the rank among the processes on this machine."""
    return int(os.environ.get("LOCAL_RANK", 0))
