"""A temporary-file cache of a frozen encoder's feature maps, so that each image is encoded once."""

import shutil
import tempfile
import weakref
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import IO, Self

import torch
from torch import Tensor

from redcube.storage.atomic import translate_disk_full_error

MAX_BYTES = 8 << 30


class FeatureCache:
    """An LRU cache of float16 tensors of one shape.

    Its capacity is `MAX_BYTES`, or half of the free disk space if that is smaller.
    """

    def __init__(self) -> None:
        self._offsets: OrderedDict[bytes, int] = OrderedDict()
        self._shape = torch.Size()

    def __deepcopy__(self, memo: object) -> Self:
        """Return `self`: model copies share the cache, whose keys include a weights digest."""
        return self

    def get(self, key: bytes) -> Tensor | None:
        if key not in self._offsets:
            return None
        self._offsets.move_to_end(key)
        self._file.seek(self._offsets[key])
        buffer = bytearray(self._file.read(2 * self._shape.numel()))
        return torch.frombuffer(buffer, dtype=torch.float16).view(self._shape)

    def put(self, key: bytes, features: Tensor) -> None:
        """Store `features`, a float16 CPU tensor, under a `key` that is not yet in the cache."""
        offset = len(self._offsets) * features.nbytes
        self._shape = features.shape
        if offset + features.nbytes > self._capacity_bytes:
            if not self._offsets:
                return
            _, offset = self._offsets.popitem(last=False)
        self._file.seek(offset)
        with translate_disk_full_error(Path(tempfile.gettempdir())):
            self._file.write(features.numpy().tobytes())
        self._offsets[key] = offset

    @cached_property
    def _capacity_bytes(self) -> int:
        return min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
