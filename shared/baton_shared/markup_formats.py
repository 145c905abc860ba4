"""Each format for tool calls or reasoning, as one record. The parser and the grammar are both made from it."""

import json
import re
from functools import lru_cache
from string import Template
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

MARKER = re.compile(r"<[^<>\s$]+>|\[/?[A-Z_]+\]")  # a tag or a special token


class Tags(Struct, frozen=True, tag=True):
    """Each argument stands between tags: a string as it is, and any other value as JSON."""

    parameter: str  # with $key, $value and perhaps $is_string, which stands for true or false

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(self._write_parameter(key, value) for key, value in arguments.items())

    def _write_parameter(self, key: str, value: Any) -> str:
        is_string = isinstance(value, str)
        text = value if is_string else to_json(value)
        return Template(self.parameter).substitute(key=key, value=text, is_string=to_json(is_string))


class Literals(Struct, frozen=True, tag=True):
    """The arguments are like JSON, but their keys have no quotes."""

    brackets: str
    after_key: str
    separator: str
    quote: str  # a string between markers has no escapes; one between quotation marks has Python's
    words: tuple[str, str, str] = ("true", "false", "null")

    def write(self, arguments: dict[str, Any]) -> str:
        members = [key + self.after_key + self.write_value(value) for key, value in arguments.items()]
        return self.brackets[0] + self.separator.join(members) + self.brackets[1]

    def write_value(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote if MARKER.fullmatch(self.quote) else repr(value)
        if isinstance(value, list):
            return "[" + self.separator.join(map(self.write_value, value)) + "]"
        if isinstance(value, dict) and self.brackets == "{}":
            return self.write(value)
        text = to_json(value)
        return dict(zip(("true", "false", "null"), self.words, strict=True)).get(text, text)


class ToolFormat(Struct, frozen=True, omit_defaults=True):
    """An answer's calls are written as `opening`, then each `call` with `separator` between them, then `closing`.

    The parser takes any white space, or none, beside a marker and wherever these texts have some.
    """

    call: str  # with $name and $arguments; $index is the call's number, and $any a short text that does not matter
    arguments: Tags | Literals | None = None  # None is JSON
    opening: str = ""
    separator: str = ""
    closing: str = ""
    optional_marker: str = ""  # the model may write this before `opening`
    variants: tuple["ToolFormat", ...] = ()  # other forms that the same models write; a grammar allows none of them
    ends_reasoning: bool = False  # the model may start a call without closing its reasoning first
    end_tokens: tuple[str, ...] = ()  # they end the model's turn, though a checkpoint may not list them
    call_id: str = ""  # the form that ids must have in the history, with $name, $index or $hash (nine characters)

    @property
    def before_arguments(self) -> str:
        return self.call.partition("$arguments")[0]

    @property
    def after_arguments(self) -> str:
        return self.call.partition("$arguments")[2]

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """The text of these calls, from each one's name and arguments."""
        write_arguments = self.arguments.write if self.arguments else to_json
        texts = [
            Template(self.call).substitute(name=name, index=index, arguments=write_arguments(arguments))
            for index, (name, arguments) in enumerate(calls)
        ]
        return self.opening + self.separator.join(texts) + self.closing


class ReasoningFormat(Struct, frozen=True, omit_defaults=True):
    opening: str
    closing: str
    # In gpt-oss and Muse Glimmer, an answer is a series of messages. `closing` ends each one, `next_message` starts
    # the next, and a header says what it holds: `opening`, `content_opening` or the start of a call.
    next_message: str = ""
    content_opening: str = ""


@lru_cache(64)
def format_texts(*records: Struct | None) -> str:
    """All the texts in these records, one to a line. A special token that occurs in them is one of their markers."""
    texts = []
    for record in filter(None, records):
        texts += [value for value in astuple(record) if isinstance(value, str)]
        if isinstance(record, ToolFormat):
            texts.append(format_texts(record.arguments, *record.variants))
    return "\n".join(texts)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_HERMES = ToolFormat('<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>', separator="\n")
_QWEN_XML = ToolFormat(
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    Tags("<parameter=$key>\n$value\n</parameter>\n"),
    separator="\n",
)
_QWEN_XML_UNWRAPPED = ToolFormat("<function=$name>\n$arguments</function>\n</tool_call>", _QWEN_XML.arguments)
HERMES = replace(_HERMES, variants=(_QWEN_XML,))
QWEN_XML = replace(_QWEN_XML, variants=(_HERMES, _QWEN_XML_UNWRAPPED), ends_reasoning=True)

LLAMA3 = ToolFormat('{"name": "$name", "parameters": $arguments}', separator="; ", optional_marker="<|python_tag|>")

_MISTRAL_LIST = ToolFormat('{"name": "$name", "arguments": $arguments}', None, "[TOOL_CALLS][", ", ", "]")
_MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]$name[ARGS]$arguments")  # from tokenizer version 11 on
_MISTRAL_OTHERS = (
    ToolFormat("[TOOL_CALLS]$name[CALL_ID]$any[ARGS]$arguments"),
    ToolFormat("[TOOL_CALLS]$name$arguments"),
    ToolFormat('[TOOL_CALLS]{"name": "$name", "arguments": $arguments}'),
)
MISTRAL = replace(_MISTRAL_LIST, variants=(_MISTRAL_NAMED, *_MISTRAL_OTHERS), call_id="$hash")
MISTRAL_SENTENCEPIECE = replace(MISTRAL, opening="[TOOL_CALLS] [")
MISTRAL_NAMED = replace(_MISTRAL_NAMED, variants=(_MISTRAL_LIST, *_MISTRAL_OTHERS), call_id="$hash")

GEMMA4 = ToolFormat(
    "<|tool_call>call:$name$arguments<tool_call|>",
    Literals("{}", ":", ",", '<|"|>'),
    end_tokens=("<turn|>", "<|tool_response>"),
)

HARMONY = ToolFormat(
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
    separator="<|end|><|start|>assistant",
    variants=(
        ToolFormat("<|channel|>$any to=functions.$name$any<|message|>$arguments<|call|>"),
        ToolFormat(" to=functions.$name$any<|message|>$arguments<|call|>"),
    ),
    end_tokens=("<|return|>", "<|call|>"),
)

GLM45 = ToolFormat(
    "<tool_call>$name\n$arguments</tool_call>",
    Tags("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    separator="\n",
    end_tokens=("<|observation|>", "<|user|>"),
)
GLM47 = ToolFormat(
    "<tool_call>$name$arguments</tool_call>",
    Tags("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
    end_tokens=GLM45.end_tokens,
)

DEEPSEEK_V31 = ToolFormat(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    separator="\n",
)
DEEPSEEK_V32 = ToolFormat(
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
    Tags('<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n'),
    opening="<｜DSML｜function_calls>\n",
    closing="</｜DSML｜function_calls>",
)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, opening="<｜DSML｜tool_calls>\n", closing="</｜DSML｜tool_calls>")

KIMI_K2 = ToolFormat(
    "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
    ends_reasoning=True,
    call_id="functions.$name:$index",
)

MINIMAX_M2 = ToolFormat(
    '<invoke name="$name">\n$arguments</invoke>\n',
    Tags('<parameter name="$key">$value</parameter>\n'),
    opening="<minimax:tool_call>\n",
    closing="</minimax:tool_call>",
)

LFM2 = ToolFormat(
    "$name$arguments",
    Literals("()", "=", ", ", "'", ("True", "False", "None")),
    opening="<|tool_call_start|>[",
    separator=", ",
    closing="]<|tool_call_end|>",
)

_ATEM = ToolFormat(
    '<atem:invoke name="$name">\n$arguments</atem:invoke>\n',
    Tags('<atem:parameter name="$key">$value</atem:parameter>\n'),
    opening="<atem:function_calls>\n",
    closing="</atem:function_calls>",
)
MUSE_GLIMMER = ToolFormat(
    f" to=$name<|message|>{_ATEM.opening}{_ATEM.call}{_ATEM.closing}",
    _ATEM.arguments,
    separator="<|eom|><|start|>assistant",
    variants=(_ATEM,),
    end_tokens=("<|eot|>",),
)

# By vLLM's names, which --tool-call-parser takes. Where a name has several formats, the chat template chooses.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "hermes": (HERMES,),
    "granite4": (HERMES,),
    "qwen3_xml": (QWEN_XML,),
    "qwen3_coder": (QWEN_XML,),
    "llama3_json": (LLAMA3,),
    "mistral": (MISTRAL, MISTRAL_SENTENCEPIECE, MISTRAL_NAMED),
    "gemma4": (GEMMA4,),
    "openai": (HARMONY,),
    "glm45": (GLM45, GLM47),
    "glm47": (GLM47, GLM45),
    "poolside_v1": (GLM45, GLM47),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V4,),
    "kimi_k2": (KIMI_K2,),
    "minimax_m2": (MINIMAX_M2,),
    "lfm2": (LFM2,),
    "muse_glimmer": (MUSE_GLIMMER,),
}

THINK = ReasoningFormat("<think>", "</think>")
_THINK_NAMES = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"),
    *("minimax_m2", "nemotron_v3", "olmo3", "poolside_v1", "qwen3"),
)

# By vLLM's names, which --reasoning-parser takes. The first one that a template has is its format.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        content_opening="<|channel|>final<|message|>",
    ),
    "muse_glimmer": ReasoningFormat(
        " to=self<|message|>",
        "<|eom|>",
        next_message="<|start|>assistant",
        content_opening=" to=user<|message|>",
    ),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    **dict.fromkeys(_THINK_NAMES, THINK),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}
