"""Translates a Responses request's items to the conversation that preprocess takes."""

from baton_api.dialects.conversation import append_turn, json_text, unpack_reasoning
from baton_api.dialects.responses.fields import InputItem, InputPart, ResponsesBody
from baton_api.dialects.responses.tools import Toolbox, custom_arguments, flat_name
from baton_api.generation.request import Request
from baton_api.http.fields import log_skipped
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, ToolCall, Turn, unreadable

TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def to_request(body: ResponsesBody, toolbox: Toolbox, num_earlier_items: int = 0) -> Request:
    # `output_messages` is made of the tokens' own bytes, which come only with logprobs.
    needs_logprobs = body.wants_logprobs or body.enable_response_messages
    request = body.to_request(
        [to_chat(body, toolbox, num_earlier_items)],
        logprobs=body.top_logprobs if needs_logprobs else None,
        echo=body.enable_response_messages,
        input_param="input",
    )
    request.stream |= body.background  # A client may ask for its stream at any time.
    return request


def to_chat(body: ResponsesBody, toolbox: Toolbox, num_earlier_items: int = 0) -> Chat:
    """The input's first `num_earlier_items` are those of `previous_response_id`."""
    if body.conversation:
        problem = "conversation is not supported. Send previous_response_id, or the whole conversation as input."
        raise RequestError(problem, param="conversation", code="unsupported_parameter")
    if body.text and body.text.verbosity:
        log_skipped("text.verbosity", "no model here has such a control")
    if body.reasoning_config.summary:
        log_skipped("reasoning.summary", "reasoning is given in full")
    turns = [Turn("system", [TextPart(body.instructions)])] if body.instructions else []
    for index, item in enumerate(body.input_items, -num_earlier_items):
        if turn := _turn(item, f"input[{index}]" if index >= 0 else "previous_response_id"):
            append_turn(turns, turn)
    chat = Chat(turns, template_kwargs=body.template_kwargs())
    toolbox.add_to(chat)
    return chat


def _turn(item: InputItem, where: str) -> Turn | None:
    match item.type:
        case "message":
            if item.role is None or item.content is None:
                raise RequestError(f"{where} needs a role and content.", param=where)
            return Turn("system" if item.role == "developer" else item.role, _parts(item.content, f"{where}.content"))
        case "agent_message":
            parts = _parts(item.content or "", f"{where}.content", from_tool=True)
            return Turn("user", [TextPart(f"Message from {item.author or 'another agent'}:"), *parts])
        case "reasoning":
            text = _reasoning(item, where)
            return Turn("assistant", [], reasoning=text) if text else None
        case "function_call" | "custom_tool_call":
            if not item.name or not item.call_id:
                raise RequestError(f"{where} needs a name and a call_id.", param=where)
            is_custom = item.type == "custom_tool_call"
            arguments = custom_arguments(item.input) if is_custom else json_text(item.arguments or {})
            call = ToolCall(item.call_id, flat_name(item.name, item.namespace), arguments)
            return Turn("assistant", [], tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            return Turn("tool", _parts(item.output, f"{where}.output", from_tool=True), tool_call_id=item.call_id)
        case "additional_tools" | "tool_search_output":  # The toolbox takes their tools.
            return None
    log_skipped(f"{item.type} items", "only OpenAI's servers can read them")
    return None


def _reasoning(item: InputItem, where: str) -> str:
    parts = _parts(item.content or item.summary, f"{where}.content")
    shown = "".join(part.text for part in parts if isinstance(part, TextPart))
    return unpack_reasoning(item.encrypted_content) or shown


def _parts(content: str | list[InputPart], where: str, from_tool: bool = False) -> list[TextPart | MediaPart]:
    if isinstance(content, str):
        return [TextPart(content)]
    return [_part(part, f"{where}[{index}]", from_tool) for index, part in enumerate(content)]


def _part(part: InputPart, where: str, from_tool: bool) -> TextPart | MediaPart:
    if part.type in (*TEXT_TYPES, "refusal"):
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise RequestError(f"{where} has no text.", param=where)
        return TextPart(text)
    if part.type == "input_image" and part.image_url is not None:
        return MediaPart("image", part.image_url, where, low_detail=part.detail == "low")
    if from_tool:
        return unreadable(f"content of the type {shorten(part.type)}")
    if part.type == "input_image":
        raise RequestError(f"{where} needs an image_url, since Baton stores no files.", param=where)
    raise RequestError(f"{where}: parts of the type {shorten(part.type)} are not supported.", param=f"{where}.type")
