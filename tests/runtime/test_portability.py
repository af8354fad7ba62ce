"""Conditions of other platforms, simulated on this one."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from numba.core.caching import CacheImpl

import redcube
from redcube.runtime.distributed import select_backend
from redcube.utils.jit import compile_kernel

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.fixture
def files_in_use(monkeypatch):
    """Collect the files that are replaced, renamed or deleted while mapped or open."""
    if sys.platform != "linux":
        pytest.skip("reads /proc/self/maps")
    found = []

    def wrap_function(function, path_count):
        def wrapper(*args, **kwargs):
            mapped = [
                line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
            ]
            in_use = {*mapped, *(file.path for file in psutil.Process().open_files())}
            for target in map(os.path.abspath, args[:path_count]):
                found.extend(name for name in in_use if f"{name}/".startswith(f"{target}/"))
            return function(*args, **kwargs)

        return wrapper

    for name, path_count in (("replace", 2), ("rename", 2), ("unlink", 1)):
        monkeypatch.setattr(Path, name, wrap_function(getattr(Path, name), path_count))
    monkeypatch.setattr(shutil, "rmtree", wrap_function(shutil.rmtree, 1))
    # The code expects that a held lock file cannot be deleted.
    return lambda: [name for name in found if not name.endswith(".lock")]


def test_resuming_releases_the_checkpoint(tmp_path, files_in_use):
    run = shutil.copytree(FORMAT1 / "unfinished/train", tmp_path / "run")
    redcube.train(FORMAT1 / "data/clevr", out=run, model="blind", steps=4, resume=True)
    assert files_in_use() == []


def test_writing_data_releases_files_before_moving_them(tmp_path, files_in_use):
    data = redcube.generate("clevr-ref", out=tmp_path / "data", images=2, size="24x16").data
    redcube.export(data, format="parquet", out=tmp_path / "export")
    redcube.import_data(tmp_path / "export/val.parquet", out=tmp_path / "imported")
    assert files_in_use() == []


def test_kernel_runs_without_a_cache_directory(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    kernel = compile_kernel(lambda value: value + 1)
    assert kernel(1) == 2
    assert kernel.signatures


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_nccl_is_selected_only_if_available(monkeypatch, has_nccl, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert select_backend() == expected
