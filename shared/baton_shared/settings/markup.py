"""How tool calls and reasoning are written by the model. Preprocess reads these, and tells detok with each request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from baton_shared.markup_formats import REASONING_FORMATS, TOOL_FORMATS
from baton_shared.settings.declare import setting

if TYPE_CHECKING:  # A type checker cannot read choices from a table.
    ToolCallParser = str
    ReasoningParser = str
else:
    ToolCallParser = Literal[("auto", *sorted(TOOL_FORMATS))]
    ReasoningParser = Literal[("auto", "none", *sorted(REASONING_FORMATS))]


@dataclass(frozen=True)
class MarkupSettings:
    """Tools and reasoning"""

    tool_call_parser: ToolCallParser = setting(  # noqa: RUF009 (it makes a field)
        "auto", "The model's format for tool calls; by default, recognised from its chat template."
    )
    reasoning_parser: ReasoningParser = setting(  # noqa: RUF009 (it makes a field)
        "auto", "The model's format for reasoning; by default, recognised from its chat template and tokenizer."
    )
    exclude_tools_when_tool_choice_none: bool = setting(
        False, "Leave the tools out of the prompt when tool_choice is none, at the cost of its cached prefix."
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009 (it makes a field)
        None, 'Variables for the chat template where a request sets none, such as {"enable_thinking": false}.'
    )
