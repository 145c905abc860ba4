"""Ollama's API, by which most desktop tools find and use a local model."""

from baton_api.access import Level
from baton_api.dialects.ollama import answers, embed, models
from baton_api.dialects.ollama.fields import OllamaChatBody, OllamaGenerateBody
from baton_api.dialects.ollama.reply import error_response
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/api/chat", answers.chat, OllamaChatBody),
        Route("POST", "/api/generate", answers.generate, OllamaGenerateBody),
        Route("POST", "/api/embed", embed.embed, embed.OllamaEmbedBody),
        Route("POST", "/api/embeddings", embed.embed_one, embed.OllamaEmbeddingsBody),
        Route("GET", "/api/version", models.version, level=Level.PUBLIC, is_polled=True),
        Route("GET", "/api/tags", models.tags, is_polled=True),
        Route("GET", "/api/ps", models.loaded, is_polled=True),
        Route("POST", "/api/show", models.show, models.ShowBody),
        Route("POST", "/api/pull", models.pull, models.PullBody),
        *(Route("POST", f"/api/{verb}", models.refuse_change) for verb in ("create", "copy", "push")),
        Route("DELETE", "/api/delete", models.refuse_change),
    ],
    error_response,
)
