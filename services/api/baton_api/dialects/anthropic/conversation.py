"""Translates a Messages request's system prompt, turns and tools to the conversation that preprocess takes."""

import re

from baton_api.dialects.anthropic import fields
from baton_api.dialects.json_text import json_text
from baton_api.dialects.notices import note_skipped
from baton_api.dialects.openai.tools import add_thinking
from baton_api.dialects.turns import append_turn
from baton_api.generation.request import require_sendable
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, Tool, ToolCall, Turn

# Claude Code opens its system prompt with this line. It differs in each request, so it would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
OWNERS: dict[type, str] = {fields.ToolResultBlock: "user", fields.ToolUseBlock: "assistant"}


def to_chat(body: fields.CountBody) -> Chat:
    texts = [body.system] if isinstance(body.system, str) else [block.text for block in body.system]
    system: list[TextPart | MediaPart] = [TextPart(kept) for text in texts if (kept := BILLING_LINE.sub("", text))]
    turns = [Turn("system", system)] if system else []
    for index, message in enumerate(body.messages):
        for turn in _turns(message, f"messages[{index}]"):
            append_turn(turns, turn)
    # A last turn by the assistant is the start of its answer.
    begun = turns[-1].role == "assistant" and not turns[-1].tool_calls
    require_sendable(body.chat_template_kwargs, "chat_template_kwargs")
    chat = Chat(turns, not begun, begun, template_kwargs=body.chat_template_kwargs, tools=_tools(body.tools))
    if policy := body.tool_choice:
        if policy.type == "tool" and policy.name is None:
            raise RequestError("tool_choice.name is required.", param="tool_choice.name")
        chat.tool_choice = "required" if policy.type == "any" else "none" if policy.type == "none" else "auto"
        chat.named_tool = policy.name if policy.type == "tool" else None
        chat.parallel_tool_calls = not policy.disable_parallel_tool_use
    thinks = body.thinking is not None and body.thinking.type != "disabled"
    add_thinking(chat, body.output_config.effort if body.output_config else None, thinks)
    if body.thinking and body.thinking.budget_tokens:
        note_skipped("thinking.budget_tokens", "only max_tokens limits thinking")
    if body.context_management:
        note_skipped("context_management", "the model sees the whole conversation")
    return chat


def _turns(message: fields.InputMessage, where: str) -> list[Turn]:
    """Each tool result is a turn of its own, before the rest of its message."""
    if isinstance(message.content, str):
        return [Turn(message.role, [TextPart(message.content)])]
    results, turn = [], Turn(message.role, [])
    for index, block in enumerate(message.content):
        place = f"{where}.content[{index}]"
        owner = OWNERS.get(type(block), message.role)
        if owner != message.role:
            raise RequestError(f"{place} belongs in a message with the role {owner}.", param=place)
        match block:
            case fields.ToolResultBlock():
                results.append(_result(block, place))
            case fields.ToolUseBlock():
                turn.tool_calls.append(ToolCall(block.id, block.name, json_text(block.input)))
            case fields.ThinkingBlock(thinking):
                turn.reasoning = (turn.reasoning or "") + thinking
            case fields.RedactedThinkingBlock():
                note_skipped("redacted_thinking", "only Anthropic can read it")
            case _:
                turn.parts.append(_part(block, place))
    return results if results and not turn.parts else [*results, turn]


def _result(block: fields.ToolResultBlock, where: str) -> Turn:
    content = [fields.TextBlock(block.content)] if isinstance(block.content, str) else block.content or []
    parts = [_part(each, f"{where}.content[{index}]") for index, each in enumerate(content)]
    return Turn("tool", [TextPart("Error:"), *parts] if block.is_error else parts, tool_call_id=block.tool_use_id)


def _part(block: fields.Shown, where: str) -> TextPart | MediaPart:
    match block:
        case fields.TextBlock(text) | fields.ToolReferenceBlock(text):
            return TextPart(text)
        case fields.ImageBlock(fields.LinkedSource(url)):
            return MediaPart("image", url, where)
        case fields.ImageBlock(fields.EncodedSource(data)):
            return MediaPart("image", f"data:;base64,{data}", where)
        case fields.DocumentBlock(fields.PlainSource(data), title, context):
            return TextPart("\n".join(filter(None, (title, context, data))))
    raise RequestError(f"{where}: PDF documents are not supported. Send the text, or images of the pages.", param=where)


def _tools(definitions: list[fields.ToolDefinition]) -> list[Tool]:
    tools = []
    for tool in definitions:
        if tool.type not in (None, "custom"):
            note_skipped(f"the tool {tool.type}", "Anthropic defines or runs it")
            continue
        examples = [f"Example input: {json_text(example)}" for example in tool.input_examples or ()]
        description = "\n".join(filter(None, [tool.description, *examples])) or None
        schema = json_text(tool.input_schema) if tool.input_schema else None
        tools.append(Tool(tool.name, description, schema, bool(tool.strict)))
    return tools
