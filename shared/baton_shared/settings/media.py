"""Where pictures and audio may come from, and how large they may be. Preprocess reads these."""

from dataclasses import dataclass
from typing import Any

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class MediaSettings:
    """Images and audio"""

    media_timeout: float = setting(
        30.0,
        "Seconds that the download of a picture or a recording may take, with its redirects and retries.",
        minimum=0.01,
    )
    media_ca_bundle: str | None = setting(
        None,
        "A PEM file of certificate authorities that downloads trust beside the system's.",
        variables=("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    )
    allow_private_media: bool = setting(False, "Also download media from loopback, private and link-local addresses.")
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Download media only from these hosts, which may be private ones."
    )
    allowed_local_media_path: str | None = setting(None, "The folder that file: URLs may read; by default, none.")
    limit_mm_per_prompt: dict[str, int] | None = setting(  # noqa: RUF009 (it makes a field)
        None, 'The most parts of each kind in a request, as {"image": 4}; by default, 64.'
    )
    max_media_bytes: int = setting(64 << 20, "The most bytes in a picture or an audio file.", minimum=1)
    max_image_pixels: int = setting(120_000_000, "The largest picture, as width times height.", minimum=1)
    max_audio_seconds: float = setting(3600.0, "The most seconds in a recording.", minimum=0.01)
    mm_processor_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "Options of the model's picture processor under transformers' names, as {\"max_pixels\": 1003520}."
    )
