"""The options that every picture processor has, under transformers' names."""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct
from PIL.Image import Image, Resampling

Side: TypeAlias = Annotated[int, Meta(ge=1, le=16384)]
Positive: TypeAlias = Annotated[float, Meta(gt=0)]

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Edge(Struct, frozen=True):
    longest_edge: Side


class PictureOptions(Struct, kw_only=True):
    resample: Resampling = Resampling.BILINEAR
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    def resize(self, picture: Image, width: int, height: int) -> Image:
        return picture.resize((width, height), self.resample)

    @property
    def normalisation(self) -> dict[str, Any]:
        """A unit's options `mean` and `std`, for each channel: the tower reads (uint8 pixels - mean) / std."""
        scale = self.rescale_factor if self.do_rescale else 1.0
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0.0,) * 3, (1.0,) * 3)
        return {"mean": [each / scale for each in mean], "std": [each / scale for each in std]}
