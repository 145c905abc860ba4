"""The ways in which models write tool calls and reasoning, and how each is recognised."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from baton_shared.messages.detok import CallSyntax


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: opening, (before, name, middle, arguments, after) joined by separator, closing."""

    syntax: CallSyntax
    before: str
    middle: str
    after: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    unquoted_values: bool = False  # so the parser needs the parameters' types

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From each call's name and its arguments as JSON."""
        texts = [self.before + name + self.middle + arguments + self.after for name, arguments in calls]
        return self.opening + self.separator.join(texts) + self.closing


HERMES = CallFormat("hermes", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", separator="\n")
# Left to themselves, these models write XML within the tags. An enforced call has JSON there, which a schema can check.
QWEN_XML = replace(HERMES, unquoted_values=True)
LLAMA3 = CallFormat("llama3", '{"name": "', '", "parameters": ', "}", separator="; ")
MISTRAL = CallFormat("mistral", '{"name": "', '", "arguments": ', "}", "[TOOL_CALLS][", ", ", "]")
MISTRAL_NAMED = CallFormat("mistral", "[TOOL_CALLS]", "[ARGS]", "")  # from tokenizer version 11 on

# By the names that --tool-call-parser and --reasoning-parser take.
CALL_FORMATS = {
    "hermes": HERMES,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "llama3_json": LLAMA3,
    "mistral": MISTRAL,
}
REASONING_TAGS = {
    "deepseek_r1": ("<think>", "</think>"),
    "qwen3": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
}

# The first row whose signs are all in a template is its format.
SIGNS = [
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL_NAMED),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<tool_call>", "<function="), QWEN_XML),
    (("<tool_call>",), HERMES),
    (("ipython", '"parameters"'), LLAMA3),
]


def recognise_calls(template: str) -> CallFormat | None:
    return next((found for signs, found in SIGNS if all(sign in template for sign in signs)), None)


def recognise_reasoning(knows: Callable[[str], bool]) -> tuple[str, str] | None:
    """`knows` says whether a text is in the model's template or is one of its tokens."""
    return next((tags for tags in REASONING_TAGS.values() if knows(tags[1])), None)
