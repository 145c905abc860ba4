"""Translates a Responses request's items to the turns that preprocess takes."""

from baton_api.dialects.json_text import json_text
from baton_api.dialects.notices import note_skipped
from baton_api.dialects.responses.fields import Item, ItemPart, ResponsesBody
from baton_api.dialects.responses.tools import custom_arguments, flat_name
from baton_api.dialects.turns import append_turn
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import MediaPart, TextPart, ToolCall, Turn

STATELESS = "Baton stores no responses or files, so send the whole conversation as input"


def to_turns(body: ResponsesBody) -> list[Turn]:
    turns = [Turn("system", [TextPart(body.instructions)])] if body.instructions else []
    for index, item in enumerate(
        [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    ):
        if turn := _turn(item, f"input[{index}]"):
            append_turn(turns, turn)
    return turns


def _turn(item: Item, where: str) -> Turn | None:
    match item.type:
        case "message":
            if item.role is None or item.content is None:
                raise RequestError(f"{where} needs a role and content.", param=where)
            return Turn("system" if item.role == "developer" else item.role, _parts(item.content, f"{where}.content"))
        case "reasoning":
            parts = _parts(item.content or item.summary or [], f"{where}.content")
            text = "".join(part.text for part in parts if isinstance(part, TextPart))
            return Turn("assistant", [], reasoning=text) if text else None
        case "function_call" | "custom_tool_call":
            if not item.name or not item.call_id:
                raise RequestError(f"{where} needs a name and a call_id.", param=where)
            call = ToolCall(item.call_id, flat_name(item.name, item.namespace), _arguments(item))
            return Turn("assistant", [], tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            return Turn("tool", _parts(item.output or "", f"{where}.output"), tool_call_id=item.call_id)
        case "additional_tools" | "tool_search_output":  # The toolbox takes their tools.
            return None
        case "web_search_call" | "file_search_call" | "tool_search_call" | "image_generation_call":
            note_skipped(f"{item.type} items", "they come from hosted tools")
            return None
    raise RequestError(f"{where}: items of the type {shorten(item.type)} are not supported. {STATELESS}.", param=where)


def _arguments(item: Item) -> str:
    if item.type == "custom_tool_call":
        return custom_arguments(item.input or "")
    return json_text(item.arguments or {})


def _parts(content: str | list[ItemPart], where: str) -> list[TextPart | MediaPart]:
    if isinstance(content, str):
        return [TextPart(content)]
    return [_part(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _part(part: ItemPart, where: str) -> TextPart | MediaPart:
    if part.type == "input_image":
        if part.image_url is None:
            raise RequestError(f"{where} needs an image_url. {STATELESS}.", param=where)
        return MediaPart("image", part.image_url, where, low_detail=part.detail == "low")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise RequestError(f"{where} has no text.", param=where)
    return TextPart(text)
