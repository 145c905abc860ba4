"""Prepares prompts in the test's own process, and chat templates in the styles of the well-known families."""

import asyncio

from baton_preprocess.preparer import Preparer
from baton_shared.messages.preprocess import Prepare, TextPart, Turn
from baton_shared.settings.markup import MarkupSettings
from tests.support.tokenizer_folders import open_folder


def tool_template(call, prelude=""):
    """`call` is the Jinja that writes one call, whose function is `f`."""
    return (
        prelude + "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
    )


TOOL_TEMPLATES = {
    "hermes": tool_template("<tool_call>{{ f | tojson }}</tool_call>", "{# </think> #}"),
    "qwen xml": tool_template("<tool_call><function={{ f.name }}>{{ f.arguments | items | list }}</tool_call>"),
    "llama3": tool_template(
        "{% if loop.length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        "{# ipython #}",
    ),
    "mistral": tool_template(
        "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}[TOOL_CALLS]{{ f | tojson }}"
    ),
    "mistral named": tool_template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
}


def say(role, *texts, **more):
    return Turn(role, [TextPart(text) for text in texts], **more)


class Prompts:
    def __init__(self, path, markup=None, **settings):
        self._preparer = Preparer(open_folder(path, **settings), MarkupSettings(**markup or {}))

    def prepare(self, given, **fields):
        async def run(step, size):
            return step()

        return asyncio.run(self._preparer.prepare(Prepare(0, given, **fields), run))[0]

    def ids(self, given):
        return self.prepare(given).prompt.token_ids
