"""What the API and a preprocess worker say to each other."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from baton_shared.messages.detok import Markup
from baton_shared.messages.pooling import EncodedInput, PoolingInputs
from baton_shared.messages.prompt import Prompt, ThinkingBudget
from baton_shared.messages.session import AlwaysFromWorker, AlwaysToWorker, Message
from baton_shared.messages.tenant import ANYONE, Tenant
from baton_shared.messages.transcription import Recording, Transcription


class TextPart(Struct, tag=True):
    text: str


def unreadable(what: str) -> TextPart:
    """Takes the place of something in a tool's result. A refusal would leave an agent stuck with that history."""
    return TextPart(f"[The tool returned {what}, which cannot be shown here.]")


class MediaPart(Struct, tag=True, omit_defaults=True):
    kind: Literal["image", "audio"]
    url: str  # http(s), data: or file:
    where: str  # the part's place in the client's request, for errors: "messages[0].content[1]"
    low_detail: bool = False


class ToolCall(Struct):
    id: str
    name: str
    arguments: str  # JSON


class Turn(Struct, omit_defaults=True):
    """One message of a conversation, in the one shape that every dialect is translated to."""

    role: str  # system, user, assistant, tool, or another that the chat template knows
    parts: list[TextPart | MediaPart]
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Tool(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: str | None = None  # a JSON schema, as text: msgpack has no room for JSON's largest numbers
    strict: bool = False  # enforce the schema even when the model chooses whether to call


class Chat(Struct, tag=True, omit_defaults=True):
    turns: list[Turn]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # the answer is one call of this tool, whatever `tool_choice` says
    parallel_tool_calls: bool = True
    untemplated: bool = False  # the parts are the whole prompt: a text with images in it, as TGI takes one
    has_placeholders: bool = (
        False  # with `untemplated`: the first part is the text, and marks each image's place itself
    )


class Text(Struct, tag=True, omit_defaults=True):
    text: str
    add_special_tokens: bool = True
    suffix: str = ""  # what follows the answer, for a model that can fill in the middle


class Constraint(Struct, frozen=True):
    """The form that an answer's content must have."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]
    text: str  # a schema, the choices or a structural tag as JSON; a regular expression; a Lark or GBNF grammar
    where: str  # the request's field, for errors
    any_whitespace: bool = True  # if not, JSON has none outside its strings


class ChatTemplates(Struct, frozen=True, omit_defaults=True):
    """The Jinja sources of a model or an adapter."""

    default: str
    tool_use: str | None = None  # for a chat that has tools
    eos_token: str | None = None  # an adapter's, which its training may have changed


class Prepare(Message):
    """Turn a request's input into a prompt. The answer is `Prepared` or a `Failure`."""

    id: int
    input: Chat | Text | Recording | PoolingInputs
    describe_tokens: bool = False  # fill `token_strings` and `offsets`
    isolate: bool = False  # work on it alone, and announce that with `Isolating`
    constraint: Constraint | None = None
    max_model_len: int | None = None  # a huge prompt that surely has more tokens is refused without being encoded
    bad_words: list[str] = []
    thinking_budget: int | None = None  # tokens
    adapter_templates: ChatTemplates | None = None  # they take the place of the model's own
    tenant: Tenant = ANYONE


class Prepared(Message):
    """The prompt's tensors follow as raw frames."""

    id: int
    prompt: Prompt
    token_strings: list[str] | None = None  # as the vocabulary spells them
    offsets: list[tuple[int, int]] | None = None  # each token's characters in a `Text`
    grammar: str | None = None  # for `Sampling`
    bad_words_token_ids: list[list[int]] = []  # for `Sampling`
    thinking: ThinkingBudget | None = None  # for `Sampling`
    markup: Markup | None = None  # for `TextOptions`
    end_token_ids: list[int] = []  # tokens that end a chat's turn or a filled-in middle, besides the model's own
    transcription: Transcription | None = None  # for a `Recording`, in place of the prompt
    encoded_inputs: list[EncodedInput] = []  # for `PoolingInputs`, in place of the prompt


class TokenizerInfo(Message):
    """Sent once in a session, before the worker is reported ready."""

    named_tokens: dict[str, str]  # `eos_token` and the like
    chat_template: str | None = None


ToPreprocess: TypeAlias = AlwaysToWorker | Prepare
FromPreprocess: TypeAlias = AlwaysFromWorker | TokenizerInfo | Prepared
