"""An ImageNet ResNet (He et al., 2016), truncated after its third stage, as an image encoder.

A run stores the architecture and the weights, so only `load_encoder_config` and
`load_pretrained_weights` download files.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from redcube.models.layers.common import AppendCoordinates, ConvSpec, FreezableModule, build_stem
from redcube.models.layers.feature_cache import FeatureCache
from redcube.runtime.device import autocast_context, copy_to_device
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json, PathLike

INPUT_SIZE = 224  # the height and width to which images are resized
STAGE_COUNT = 3
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_ARCHITECTURE_KEYS = (
    "embedding_size",
    "layer_type",
    "hidden_act",
    "downsample_in_first_stage",
    "downsample_in_bottleneck",
)


class ResNet(FreezableModule):
    """Maps images of any size to features [images, channels, 14, 14], cached while it is frozen.

    Args:
        encoder: The config that `load_encoder_config` returns.
    """

    def __init__(self, encoder: Json) -> None:
        super().__init__()
        library = _import_transformers()
        self.body = library.ResNetModel(library.ResNetConfig(**encoder["architecture"]))
        self.out_channels: int = encoder["architecture"]["hidden_sizes"][-1]
        self.cache = FeatureCache()
        self._weights_digest = b""
        self.register_load_state_dict_post_hook(ResNet._invalidate_weights_digest)
        self.requires_grad_(encoder["finetune"]).train()

    def forward(self, images: Tensor) -> Tensor:
        if self.is_frozen:
            return self._get_cached_features(images)
        self._invalidate_weights_digest()
        return self.encode(images)

    def encode(self, images: Tensor) -> Tensor:
        """Compute the features of `images` without using the cache."""
        resized = F.interpolate(
            images, (INPUT_SIZE, INPUT_SIZE), mode="bicubic", antialias=True
        ).clamp(0, 1)
        mean, std = copy_to_device([IMAGENET_MEAN, IMAGENET_STD], images.device, images.dtype)[
            ..., None, None
        ]
        pixels = ((resized - mean) / std).contiguous(memory_format=torch.channels_last)
        with autocast_context(images.device):
            return self.body(pixels).last_hidden_state.float()

    @torch.no_grad()
    def _get_cached_features(self, images: Tensor) -> Tensor:
        keys = self._compute_cache_keys(images)
        rows = {key: row for row, key in enumerate(keys)}
        cached = {key: self.cache.get(key) for key in rows}
        features_by_key = {
            key: features for key, features in cached.items() if features is not None
        }
        missing = [key for key in rows if key not in features_by_key]
        # Rounding can depend on the batch, and a resumed run encodes images in different batches.
        batch_size = 1 if images.is_cpu else len(images)
        for start in range(0, len(missing), batch_size):
            batch_keys = missing[start : start + batch_size]
            encoded = self.encode(images[[rows[key] for key in batch_keys]]).permute(0, 2, 3, 1)
            encoded_float16 = encoded.clamp(max=torch.finfo(torch.float16).max).half().cpu()
            for key, features in zip(batch_keys, encoded_float16, strict=True):
                self.cache.put(key, features)
                features_by_key[key] = features
        stacked = torch.stack([features_by_key[key].to(images) for key in keys])
        return stacked.permute(0, 3, 1, 2)

    def _compute_cache_keys(self, images: Tensor) -> list[bytes]:
        if not self._weights_digest:
            weights = [tensor.flatten().float() for tensor in self.state_dict().values()]
            self._weights_digest = _compute_digest(torch.cat(weights))
        return [
            self._weights_digest + _compute_digest(image)
            for image in images.permute(0, 2, 3, 1).cpu()
        ]

    def _invalidate_weights_digest(self, *_: object) -> None:
        self._weights_digest = b""


def build_resnet_stem(
    encoder: Json,
    layers: tuple[ConvSpec, ...],
    *,
    append_coordinates: bool = False,
    batch_norm: bool = True,
) -> nn.Sequential:
    """Build the ResNet that `encoder` describes, followed by an adapter of `layers`."""
    resnet = ResNet(encoder)
    return nn.Sequential(
        resnet,
        *build_feature_adapter(
            resnet.out_channels,
            layers,
            append_coordinates=append_coordinates,
            batch_norm=batch_norm,
        ),
    )


def build_feature_adapter(
    channels: int,
    layers: tuple[ConvSpec, ...],
    *,
    append_coordinates: bool,
    batch_norm: bool = True,
) -> nn.Sequential:
    """Build the convolutions that follow a ResNet.

    Args:
        channels: The number of ResNet output channels.
        layers: The convolutions, in order.
        append_coordinates: Whether to append x and y coordinate channels to the input.
        batch_norm: Whether to apply batch norm.
    """
    if append_coordinates:
        convolutions = build_stem(
            layers, in_channels=channels + 2, bias=True, batch_norm=batch_norm
        )
        return nn.Sequential(AppendCoordinates(), *convolutions)
    return build_stem(layers, in_channels=channels, bias=True, batch_norm=batch_norm)


def build_compact_resnet_stem(encoder: Json, channels: int) -> nn.Sequential:
    """Build a ResNet stem for a CPU: a 1×1 convolution first reduces the channels to `channels`."""
    return build_resnet_stem(
        encoder, (ConvSpec(channels, kernel_size=1, padding=0), ConvSpec(channels))
    )


def find_resnet(model: nn.Module) -> ResNet | None:
    return next((module for module in model.modules() if isinstance(module, ResNet)), None)


def load_encoder_config(name: PathLike, finetune: bool) -> Json:
    """Return the config from which `ResNet` is built.

    Args:
        name: A model ID on the Hugging Face Hub, or a local directory.
        finetune: Whether the ResNet's weights are trainable.
    """
    name = os.fspath(name)
    with _guard_encoder_loading(name) as library:
        config_dict, _ = library.ResNetConfig.get_config_dict(name)
        config = (
            library.ResNetConfig(**config_dict)
            if config_dict.get("model_type") == "resnet"
            else None
        )
    if config is None or len(config.depths) < STAGE_COUNT or config.num_channels != 3:
        raise RedcubeError(
            f"The encoder {name} is not a transformers ResNet for RGB images with at least "
            f"{STAGE_COUNT} stages, such as microsoft/resnet-50."
        )
    truncated = {
        key: list(getattr(config, key)[:STAGE_COUNT]) for key in ("hidden_sizes", "depths")
    }
    architecture = {key: getattr(config, key) for key in _ARCHITECTURE_KEYS} | truncated
    return {"name": name, "finetune": finetune, "architecture": architecture}


def load_pretrained_weights(resnet: ResNet, name: str) -> None:
    """Load into `resnet` the weights of `name`, a Hugging Face Hub model ID or a directory."""
    with _guard_encoder_loading(name) as library:
        full_model, loading_info = library.ResNetModel.from_pretrained(
            name, use_safetensors=True, output_loading_info=True
        )
    if missing := loading_info["missing_keys"]:
        raise RedcubeError(f"The encoder {name} has missing weights, such as {min(missing)}.")
    weights = full_model.state_dict()
    resnet.load_state_dict({f"body.{key}": weights[key] for key in resnet.body.state_dict()})


def _compute_digest(tensor: Tensor) -> bytes:
    content = tensor.detach().cpu().numpy().tobytes()
    return hashlib.sha256(content).digest() + str(tensor.shape).encode()


def _import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise RedcubeError(
            "A ResNet encoder requires the transformers package: pip install 'redcube[resnet]'."
        ) from None
    return transformers


@contextmanager
def _guard_encoder_loading(name: str) -> Iterator[ModuleType]:
    """Yield the transformers module, and convert errors in loading `name` to `RedcubeError`.

    Warnings are suppressed, because transformers would report the unused ImageNet classifier.
    """
    library = _import_transformers()
    verbosity = library.logging.get_verbosity()
    library.logging.set_verbosity_error()
    try:
        yield library
    except Exception as error:  # the hub, its HTTP client and safetensors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise RedcubeError(
            f"Cannot load the encoder {name}. Specify a ResNet on the Hugging Face Hub, such as "
            f"microsoft/resnet-50, or a directory with config.json and model.safetensors. {cause}"
        ) from None
    finally:
        library.logging.set_verbosity(verbosity)
