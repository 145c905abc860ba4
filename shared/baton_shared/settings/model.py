"""Which model is served. Every service reads these."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    model: str = setting("", "A Hugging Face Hub name or a folder.", flags=("--model-id",), variables=("MODEL_ID",))
    revision: str | None = setting(None, "The Hub branch, tag or commit.")
    download_dir: str | None = setting(None, "Where downloads are kept; by default, the Hugging Face cache.")
