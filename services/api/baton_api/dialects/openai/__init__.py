"""OpenAI's chat and completions, with the fields and routes that vLLM and llama.cpp add to them."""

from baton_api.access import Level
from baton_api.dialects.openai import chat, completions, models, tokens
from baton_api.dialects.openai.errors import error_response
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/v1/chat/completions", chat.create, chat.ChatBody),
        Route("POST", "/v1/chat/completions/batch", chat.create_batch, chat.ChatBatchBody),
        Route("POST", "/v1/chat/completions/input_tokens", chat.count_tokens, chat.ChatBody),
        Route("POST", "/v1/completions", completions.create, completions.CompletionBody),
        Route("GET", "/v1/models", models.list_all),
        Route("GET", "/v1/models/{name:.+}", models.retrieve),
        Route("POST", "/v1/load_lora_adapter", models.load_adapter, models.LoadAdapterBody, level=Level.ADMIN),
        Route("POST", "/v1/unload_lora_adapter", models.unload_adapter, models.UnloadAdapterBody, level=Level.ADMIN),
        Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody),
        Route("POST", "/tokenize", tokens.tokenize_content, tokens.LlamaCppTokenizeBody, if_body_has="content"),
        Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody),
        Route("GET", "/tokenizer_info", tokens.tokenizer_info),
    ],
    error_response,
)
