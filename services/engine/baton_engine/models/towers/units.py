"""Reads a media unit's tensors and options, and refuses what a tower could not take."""

from typing import Annotated, Any, TypeVar

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from baton_engine.models.towers.tower import Unit
from baton_shared.errors import RequestError

Options = TypeVar("Options")
Positive = Annotated[float, Meta(gt=0)]


class Normalisation(Struct):
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]


def malformed(fault: str) -> RequestError:
    return RequestError(f"A picture or recording reached the engine in a form that this model does not take: {fault}.")


def read_options(options: dict[str, Any], kind: type[Options]) -> Options:
    try:
        return msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        raise malformed(str(error)) from None


def read_pixels(tensors: dict[str, Tensor], options: dict[str, Any], *shape: int | None) -> Tensor:
    """Normalised, in float32, with the channels still last. None in `shape` allows any size."""
    pixels, keys = _read(tensors, "pixels", torch.uint8, (*shape, 3)).float(), read_options(options, Normalisation)
    return pixels.sub_(pixels.new_tensor(keys.mean)).div_(pixels.new_tensor(keys.std))


def read_whole_patches(tensors: dict[str, Tensor], options: dict[str, Any], step: int) -> Tensor:
    """`read_pixels` for a picture of any shape whose sides are multiples of `step`."""
    pixels = read_pixels(tensors, options, None, None)
    height, width, _ = pixels.shape
    if height % step or width % step:
        raise malformed(f"the sides of {width} x {height} are no multiples of {step}")
    return pixels


def read_features(tensors: dict[str, Tensor], bins: int, frames: int) -> Tensor:
    features = _read(tensors, "features", torch.float32, (bins, frames))
    if not features.isfinite().all():
        raise malformed("its features hold NaN or infinity")
    return features


def blank_picture(*shape: int, **options: Any) -> Unit:
    return {"pixels": torch.zeros(*shape, 3, dtype=torch.uint8)}, {"mean": [0] * 3, "std": [1] * 3, **options}


def _read(tensors: dict[str, Tensor], name: str, dtype: torch.dtype, shape: tuple[int | None, ...]) -> Tensor:
    if (tensor := tensors.get(name)) is None:
        raise malformed(f"it has no {name}")
    fits = tensor.dim() == len(shape) and all(
        size in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
    )
    if tensor.dtype != dtype or not fits or not tensor.numel():
        wanted = ", ".join(str(size or "any") for size in shape)
        raise malformed(f"its {name} are {tensor.dtype} {list(tensor.shape)}, not {dtype} [{wanted}]")
    return tensor
