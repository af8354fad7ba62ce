"""The GPU path. Tensors on the `meta` device hold no numbers, so reading one back raises."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import redcube
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.augmentations import VIEWS
from redcube.loaders.curriculum import Curriculum
from redcube.loaders.labeled import TrainingData
from redcube.models.layers.recurrent import Gru, Lstm
from redcube.runtime import device as devices
from redcube.training.model_setup import set_up_model
from redcube.training.objectives.curriculum import CurriculumObjective
from redcube.training.objectives.supervised import TrainingContext
from redcube.training.optimizers import Muon
from redcube.training.trainer import train_step

SYNC_FREE_MODELS = ["film", "cnn-lstm", "cnn-lstm-sa", "tbd", "blind"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def create_objective(device, data, model, size="compact"):
    training_data = TrainingData(data)
    setup = set_up_model(training_data, model=model, size=size, seed=0)
    predictor = TorchPredictor(
        setup.module, setup.model_config.vocabulary, (48, 32), torch.device(device)
    )
    optimization = setup.defaults.optimization
    views = list(VIEWS.values())
    context = TrainingContext(
        predictor=predictor,
        training_data=training_data,
        optimization=optimization,
        views=views,
        steps=9,
        seed=0,
    )
    return CurriculumObjective(
        context, Curriculum(training_data, 9, 0), data, reweight_by_error=False
    )


class NoBlockingCopy(TorchFunctionMode):
    """Fails on host-to-device copies that would synchronize a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.__name__
        arguments = tree_leaves([args, kwargs])
        tensors = [item for item in arguments if isinstance(item, torch.Tensor)]
        if any(item.is_meta for item in tree_leaves(result) if isinstance(item, torch.Tensor)):
            assert name not in ("tensor", "as_tensor", "new_tensor"), name
            if any(item.is_cpu and item.ndim for item in tensors):
                assert name == "to" and kwargs["non_blocking"], name
            if name == "__getitem__":
                index = args[1] if isinstance(args[1], tuple) else [args[1]]
                assert not any(isinstance(item, list | np.ndarray) for item in index)
        return result


@pytest.mark.parametrize("size", ["compact", "paper"])
@pytest.mark.parametrize("model", SYNC_FREE_MODELS)
def test_step_has_no_device_read_or_blocking_copy(model, size, tiny_ref, monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))
    objective = create_objective("meta", tiny_ref, model, size)
    # Fused Adam has no kernel for this device.
    objective.optimizers = [item for item in objective.optimizers if isinstance(item, Muon)]
    with NoBlockingCopy():
        assert train_step(objective, 0, 0).is_meta


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.delenv("REDCUBE_DEVICE")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)


def test_environment_variable_resolves_auto_device(two_gpus, monkeypatch):
    monkeypatch.setenv("REDCUBE_DEVICE", "cpu")
    assert devices.choose_device() == torch.device("cpu")
    assert devices.choose_device("cuda:1") == torch.device("cuda:1")


def test_each_rank_selects_its_local_gpu(two_gpus, monkeypatch):
    assert devices.choose_device() == torch.device("cuda")
    for name, value in {
        "WORLD_SIZE": "4",
        "LOCAL_RANK": "1",
        "RANK": "3",
        "MASTER_ADDR": "x",
    }.items():
        monkeypatch.setenv(name, value)
    assert devices.choose_device() == devices.choose_device("cuda") == torch.device("cuda:1")
    assert devices.choose_device("cpu") == torch.device("cpu")
    with pytest.raises(redcube.RedcubeError, match="cuda:1, not cuda:0"):
        devices.choose_device("cuda:0")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(redcube.RedcubeError, match="Start at most 2"):
        devices.choose_device()
    monkeypatch.delenv("RANK")  # WORLD_SIZE without RANK is ignored
    assert devices.choose_device() == torch.device("cuda")


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("model", SYNC_FREE_MODELS)
def test_cuda_detects_no_synchronization_in_a_step(model, tiny_ref):
    objective = create_objective("cuda", tiny_ref, model)
    train_step(objective, 0, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step(objective, 0, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("model", ["film", "tbd", "nscl"])
def test_gpu_run_has_similar_accuracy_on_cpu(model, tiny_ref, tmp_path):
    base = redcube.train(tiny_ref, out=tmp_path / "base", model=model, steps=60, device="cuda").run
    options = {"unlabeled": f"{tiny_ref}:test", "steps": 8, "device": "cuda"}
    for method in ("disco", "crosscheck"):
        run = redcube.adapt(base, out=tmp_path / method, method=method, **options).run
        accuracies = [
            redcube.evaluate(run, data=tiny_ref, device=d).accuracy for d in ("cpu", "cuda")
        ]
        assert accuracies[0] == pytest.approx(accuracies[1], abs=0.05)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("layer_type", [Gru, Lstm])
def test_recurrent_layers_keep_small_gradients_under_cuda_autocast(layer_type):
    layer = layer_type(16, 16).cuda()
    inputs = torch.randn(5, 4, 16, device="cuda")

    def compute_gradient(use_autocast):
        with torch.autocast("cuda", torch.bfloat16, enabled=use_autocast):
            states, _ = layer(inputs)
        return torch.autograd.grad(states.float().sum() * 1e-9, layer.weight_ih_l0)[0]

    expected = compute_gradient(False)
    assert expected.any()
    torch.testing.assert_close(compute_gradient(True), expected, rtol=1e-3, atol=1e-13)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_commands_leave_the_callers_cuda_random_state_unchanged(device, tiny_ref, tmp_path):
    torch.manual_seed(123)
    expected = torch.get_rng_state(), torch.cuda.get_rng_state()
    options = {"unlabeled": f"{tiny_ref}:test", "steps": 2, "device": device}
    base = redcube.train(tiny_ref, out=tmp_path / "base", steps=2, device=device).run
    redcube.adapt(base, out=tmp_path / "adapted", **options)
    redcube.pretrain(tiny_ref, out=tmp_path / "stem", **options)
    gan = redcube.train_gan(out=tmp_path / "gan", image_size="24x16", **options).gan
    redcube.Gan(gan).sample(2, device=device)
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), expected)
