"""Text Generation Inference's routes, on which its conventions win over OpenAI's."""

from baton_api.dialects.openai.chat import ChatBody
from baton_api.dialects.tgi import describe, generate
from baton_api.dialects.tgi.parameters import GenerateBody
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/", generate.either, GenerateBody),
        Route("POST", "/invocations", generate.either, GenerateBody, if_body_has="inputs"),
        Route("POST", "/generate", generate.whole, GenerateBody),
        Route("POST", "/generate_stream", generate.streamed, GenerateBody),
        Route("POST", "/tokenize", describe.tokenize, GenerateBody, if_body_has="inputs"),
        Route("POST", "/chat_tokenize", describe.tokenize_chat, ChatBody),
        Route("GET", "/info", describe.info),
    ],
    generate.error_response,
)
