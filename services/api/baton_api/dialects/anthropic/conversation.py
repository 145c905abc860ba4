"""Translates a Messages request's system prompt, turns and tools to the conversation that preprocess takes."""

import re

from baton_api.dialects.anthropic.fields import (
    BlockSource,
    ContentBlock,
    CountBody,
    InputMessage,
    ToolDefinition,
    ToolPolicy,
)
from baton_api.dialects.conversation import append_turn, json_text, unpack_reasoning
from baton_api.http.fields import log_skipped
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, Tool, ToolCall, Turn, unreadable

# Claude Code opens its system prompt with this line. It differs in each request, so it would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
ROLE_BY_BLOCK_TYPE = {"tool_result": "user", "tool_use": "assistant"}


def to_chat(body: CountBody) -> Chat:
    texts = [body.system] if isinstance(body.system, str) else [block.text for block in body.system]
    system: list[TextPart | MediaPart] = [TextPart(kept) for text in texts if (kept := BILLING_LINE.sub("", text))]
    turns = [Turn("system", system)] if system else []
    for index, message in enumerate(body.messages):
        for turn in _turns(message, f"messages[{index}]"):
            append_turn(turns, turn)
    is_prefilled = turns[-1].role == "assistant" and not turns[-1].tool_calls
    chat = Chat(
        turns,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
        template_kwargs=body.template_kwargs(),
        tools=_tools(body.tools),
    )
    if body.tool_choice:
        _apply_tool_policy(chat, body.tool_choice)
    if body.context_management:
        log_skipped("context_management", "the model sees the whole conversation")
    return chat


def _turns(message: InputMessage, where: str) -> list[Turn]:
    """Each tool result is a turn of its own, before the rest of its message."""
    if isinstance(message.content, str):
        return [Turn(message.role, [TextPart(message.content)])]
    results, turn = [], Turn(message.role, [])
    for index, block in enumerate(message.content):
        place = f"{where}.content[{index}]"
        if (role := ROLE_BY_BLOCK_TYPE.get(block.type, message.role)) != message.role:
            raise RequestError(f"{place} belongs in a message with the role {role}.", param=place)
        if block.type == "tool_result":
            parts = _nested_parts(block.content, f"{place}.content", from_tool=True)
            if block.is_error:
                parts.insert(0, TextPart("Error:"))
            results.append(Turn("tool", parts, tool_call_id=block.tool_use_id))
        elif block.type == "tool_use":
            turn.tool_calls.append(ToolCall(block.id or "", block.name or "", json_text(block.input)))
        elif block.type == "thinking":
            turn.reasoning = (turn.reasoning or "") + (block.thinking or unpack_reasoning(block.signature))
        elif _is_anthropics_own(block, message.role):
            log_skipped(f"{block.type} blocks", "only Anthropic's servers can read them")
        else:  # Claude Code puts a PDF that it has read beside the tool's result, not in it.
            turn.parts += _parts(block, place, from_tool=bool(results))
    return results if results and not turn.parts else [*results, turn]


def _is_anthropics_own(block: ContentBlock, role: str) -> bool:
    """Whether it is a trace that Anthropic's servers left in the history, such as a web search, and not content."""
    if block.type in ContentBlock.READ_TYPES:
        return False
    return role != "user" or block.type == "redacted_thinking" or block.type.endswith(("_tool_use", "_tool_result"))


def _parts(block: ContentBlock, where: str, from_tool: bool) -> list[TextPart | MediaPart]:
    match block:
        case ContentBlock(type="text", text=str(text)) | ContentBlock(type="tool_reference", tool_name=str(text)):
            return [TextPart(text)]
        case ContentBlock(type="image", source=BlockSource(type="url", url=url)):
            return [MediaPart("image", url, where)]
        case ContentBlock(type="image", source=BlockSource(type="base64", data=data)):
            return [MediaPart("image", f"data:;base64,{data}", where)]
        case ContentBlock(type="document", source=BlockSource(type="text" | "content") as source):
            content = _nested_parts(source.data or source.content, f"{where}.source.content", from_tool)
            return [*(TextPart(text) for text in (block.title, block.context) if text), *content]
        case ContentBlock(type="search_result" | "compaction"):
            heading = [TextPart(text) for text in (block.title, block.source) if isinstance(text, str)]
            return [*heading, *_nested_parts(block.content, f"{where}.content", from_tool)]
    if from_tool:
        return [unreadable("a PDF" if block.type == "document" else f"content of the type {shorten(block.type)}")]
    if block.type == "document":
        problem = "PDF documents are not supported. Send the text, or images of the pages"
    else:
        problem = f"this block, of the type {shorten(block.type)}, is not supported"
    raise RequestError(f"{where}: {problem}.", param=where)


def _nested_parts(content: str | list[ContentBlock], where: str, from_tool: bool) -> list[TextPart | MediaPart]:
    if isinstance(content, str):
        return [TextPart(content)]
    return [part for index, block in enumerate(content) for part in _parts(block, f"{where}[{index}]", from_tool)]


def _tools(definitions: list[ToolDefinition]) -> list[Tool]:
    tools = []
    for tool in definitions:
        if tool.type != "custom":
            log_skipped(f"the tool {tool.type}", "Anthropic defines or runs it")
            continue
        examples = [f"Example input: {json_text(example)}" for example in tool.input_examples]
        description = "\n".join(filter(None, [tool.description, *examples])) or None
        schema = json_text(tool.input_schema) if tool.input_schema else None
        tools.append(Tool(tool.name, description, schema, tool.strict))
    return tools


def _apply_tool_policy(chat: Chat, policy: ToolPolicy) -> None:
    chat.parallel_tool_calls = not policy.disable_parallel_tool_use
    if policy.type != "tool":
        chat.tool_choice = "required" if policy.type == "any" else policy.type
    elif policy.name is None:
        raise RequestError("tool_choice.name is required.", param="tool_choice.name")
    else:
        chat.named_tool = policy.name
