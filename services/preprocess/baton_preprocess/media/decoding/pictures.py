"""Decodes a picture into upright 8-bit RGB, as a viewer would show it on a white page."""

import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from baton_preprocess.media.decoding.unknown import describe_unknown
from baton_shared.errors import RequestError

# Pillow reads many more, some of them by running other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")  # from a file's fifth byte
MAX_SIDE = 65_535  # resizing takes memory by the side, however thin the picture is
MAX_TILE_PIXELS = 4096 * 4096
MAX_SCANS = 200  # of a progressive JPEG, which usually has ten: each is a pass over the picture, for a few bytes
WHITES = (1, 255, 65_535)  # that a picture of floats or 32-bit integers may have been scaled to

with suppress(ImportError):  # Its wheels bundle a GPL codec, so an installation may leave it out.
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
    FORMATS.append("HEIF")

warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about clients' files.


class PictureDecoder:
    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        # Pillow also checks the sizes that it meets further into a file, and the tiles that processors cut.
        Image.MAX_IMAGE_PIXELS = max(max_pixels, MAX_TILE_PIXELS)

    def decode(self, content: bytes) -> Image.Image:
        """Of an animation, the first frame."""
        try:
            picture = Image.open(io.BytesIO(content), formats=FORMATS)
            if picture.width * picture.height > self._max_pixels or max(picture.size) > MAX_SIDE:
                raise self._too_large(f"is {picture.width} x {picture.height}")
            if picture.info.get("progressive") and content.count(b"\xff\xda") > MAX_SCANS:
                raise RequestError(f"the JPEG has more than {MAX_SCANS} scans.", status=413)
            picture.load()
            with suppress(Exception):  # Broken EXIF is common, and the pixels are good without it.
                ImageOps.exif_transpose(picture, in_place=True)
            return _to_rgb(picture)
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise self._too_large("is too large") from None
        except UnidentifiedImageError:
            raise _unreadable(content) from None
        except Exception as error:  # Each decoder has exceptions of its own.
            raise RequestError(f"the picture is damaged or cut short ({error}).", code="media_invalid") from None

    def _too_large(self, problem: str) -> RequestError:
        return RequestError(
            f"the picture {problem}: the limit is {self._max_pixels} pixels (--max-image-pixels), {MAX_SIDE} a side.",
            status=413,
        )


def _unreadable(content: bytes) -> RequestError:
    if "HEIF" not in FORMATS and content.startswith(HEIC_BRANDS, 4):
        return RequestError(
            "this server cannot decode HEIC, because pillow-heif is not installed there. Send JPEG or PNG.",
            code="media_unsupported",
        )
    return RequestError(
        f"{describe_unknown(content)} Send JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC.", code="media_invalid"
    )


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    page = Image.new("RGB", picture.size, "white")
    page.paste(layer, mask=layer)
    return page


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit picture white."""
    values = np.nan_to_num(np.array(grey, np.float32), copy=False, posinf=0, neginf=0)
    brightest = float(values.max())
    white = 65_535 if grey.mode.startswith("I;16") else next((it for it in WHITES if brightest <= it), brightest)
    if (clear := grey.info.get("transparency")) is not None:
        values[values == clear] = white
    values *= 255 / white
    return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
