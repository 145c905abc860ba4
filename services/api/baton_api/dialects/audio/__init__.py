"""OpenAI's routes that write down speech."""

from baton_api.dialects.audio import routes
from baton_api.dialects.openai.errors import error_response
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/v1/audio/transcriptions", routes.transcribe),
        Route("POST", "/v1/audio/translations", routes.translate),
    ],
    error_response,
)
