"""A memory mapping that exceeds the address space limit is not reported as a damaged file."""

import sys
from contextlib import contextmanager, nullcontext

import numpy as np
import psutil
import pytest

from redcube import RedcubeError
from redcube.data.integrity import map_array
from redcube.data.store import map_table
from redcube.data.writer import SplitWriter
from redcube.storage.staging import stage_directory
from redcube.utils.errors import translate_memory_errors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses RLIMIT_AS and sparse files")

GIBIBYTE = 1 << 30


@contextmanager
def limit_address_space():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    soft_limit = psutil.Process().memory_info().vms + GIBIBYTE
    resource.setrlimit(resource.RLIMIT_AS, (soft_limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("map_file", [map_array, map_table])
def test_a_failed_mapping_raises_memory_error(map_file, tmp_path):
    path = tmp_path / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (2 * GIBIBYTE,))
    with limit_address_space(), pytest.raises(MemoryError):
        map_file(path)
    path.unlink()


@pytest.mark.parametrize("is_staged", [False, True])
def test_a_failed_allocation_of_a_split_is_reported_as_out_of_memory(is_staged, tmp_path):
    with (
        pytest.raises(RedcubeError, match=r"^Out of memory"),
        translate_memory_errors(),
        stage_directory(tmp_path / "data") if is_staged else nullcontext(tmp_path) as directory,
        limit_address_space(),
    ):
        SplitWriter(directory, 200, (2048, 2048), has_masks=False).allocate_parts()
