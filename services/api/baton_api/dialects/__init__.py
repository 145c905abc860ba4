"""The HTTP dialects. Each is a thin translation to `Request` and from events; a new one is a folder and a line here."""

from baton_api.dialects import (
    anthropic,
    audio,
    library,
    ollama,
    openai,
    operations,
    page,
    pooling,
    responses,
    tgi,
    training,
)

DIALECTS = [
    openai.DIALECT,  # The first also words the error for a route that does not exist.
    audio.DIALECT,
    responses.DIALECT,
    anthropic.DIALECT,
    ollama.DIALECT,
    pooling.DIALECT,
    pooling.TEI_DIALECT,
    operations.DIALECT,
    tgi.DIALECT,
    page.DIALECT,
    library.DIALECT,
    training.DIALECT,
]
