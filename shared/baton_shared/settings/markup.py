"""How tool calls and reasoning are written by the model. Preprocess reads these, and tells detok with each request."""

from dataclasses import dataclass
from typing import Any, Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class MarkupSettings:
    """Tools and reasoning"""

    tool_call_parser: Literal["auto", "hermes", "qwen3_xml", "qwen3_coder", "llama3_json", "mistral"] = setting(
        "auto", "The model's format for tool calls; by default, recognised from its chat template."
    )
    reasoning_parser: Literal["auto", "none", "deepseek_r1", "qwen3", "mistral"] = setting(
        "auto", "The model's tags for reasoning; by default, recognised from its chat template and tokenizer."
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009 (it makes a field)
        None, 'Variables for the chat template where a request sets none, such as {"enable_thinking": false}.'
    )
