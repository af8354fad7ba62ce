"""Jobs on a Ray cluster on loopback, with a worker killed during the job."""

import os
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import redcube
from redcube import RedcubeError
from redcube.storage.directories import read_json
from redcube.studies.trials import Profile
from redcube.utils.workers import create_executor

# Ray reads its environment variables on import, so it is imported only after they are set.
pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="the extra `ray` is not installed")


@pytest.fixture(scope="module")
def cluster(free_port, wait_until):
    """Yield the cluster's address and its root process."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file, Ray queries the cloud providers' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Bind to loopback only.
        port = free_port()
        log = Path(home, "log")
        options = f"--port={port} --num-cpus=2 --object-store-memory=100000000 --temp-dir={home}"
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += ["--include-dashboard=false", "--node-ip-address=127.0.0.1", *options.split()]
        with log.open("w") as file:
            environment = os.environ | {"HOME": home, "PYTHONUNBUFFERED": "1"}
            head = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield f"127.0.0.1:{port}", head
        finally:
            process_tree = [head, *head.children(recursive=True)] if head.poll() is None else []
            for process in process_tree:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def find_busy_worker(head):
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            title = "".join(process.cmdline()[:1])
            if title.startswith("ray::") and "lambda" in title:
                return process
    return None


def test_generating_survives_a_killed_worker(cluster, wait_until, contents, tmp_path):
    address, head = cluster
    output_directory = tmp_path / "ray"
    options = {"task": "shapeworld-simple-spatial", "images": 2_000, "size": "32x32"}
    with ThreadPoolExecutor() as thread_pool:
        kill_future = thread_pool.submit(
            lambda: wait_until(
                lambda: any(output_directory.glob("*/parts/*.arrow")) and find_busy_worker(head)
            ).kill()
        )
        redcube.generate(out=output_directory, ray=address, **options)
        kill_future.result()
    assert contents(output_directory) == contents(
        redcube.generate(out=tmp_path / "local", **options).data
    )


def test_a_study_survives_a_killed_worker(cluster, wait_until, tmp_path):
    address, head = cluster
    output_directory = tmp_path / "ray"
    options = {"profile": Profile(images=30, steps=40), "only": ["simple-spatial-cnn-lstm-1"]}
    checkpoint = (
        output_directory / "shapeworld/work/simple-spatial-cnn-lstm-1/checkpoint.safetensors"
    )
    with ThreadPoolExecutor() as thread_pool:
        kill_future = thread_pool.submit(
            lambda: wait_until(lambda: checkpoint.exists() and find_busy_worker(head)).kill()
        )
        redcube.study("shapeworld", out=output_directory, ray=address, device="cpu", **options)
        kill_future.result()
    result = read_json(output_directory / "shapeworld" / "simple-spatial-cnn-lstm-1.json")
    assert result["steps"] == list(range(0, 41, 4))
    assert result["seconds"] is None  # None marks a resumed run.


def test_a_job_error_is_raised_without_the_ray_wrapper(cluster):
    with (
        create_executor(None, cluster[0], default_worker_count=1) as executor,
        pytest.raises(RedcubeError, match=r"^There is no"),
    ):
        list(executor.map(redcube.Dataset, ["nowhere"]))


def test_an_invalid_address_is_reported_without_retries(cluster, free_port, tmp_path):
    for address, cause in (f"127.0.0.1:{free_port()}", "refused"), ("head", "HOST:PORT"):
        with pytest.raises(RedcubeError, match=cause):
            redcube.generate("clevr-ref", out=tmp_path / "data", ray=address)
    assert not (tmp_path / "data").exists()
