"""Small chat templates that write calls and reasoning as each family's own does, with the same quirks."""

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
ARGUMENTS = "{{ f.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
THINK = "{{ '<think>' ~ m.reasoning_content ~ '</think>' }}"


def chatml(call, opening="", between="", closing="", think=THINK, prelude=TOOLS):
    """`call` is the Jinja that writes one call, `c`, whose function is `f`."""
    source = (
        prelude + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + think + "{% endif %}{{ m.content or '' }}"
        "{% if m.tool_calls %}" + opening + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if not loop.first %}" + between + "{% endif %}" + call + "{% endfor %}" + closing + "{% endif %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja drops a line break that follows a block


def each_argument(text, between=""):
    return (
        "{% for k, v in f.arguments.items() %}{% if not loop.first %}" + between + "{% endif %}" + text + "{% endfor %}"
    )


def messages(think, call, content, prelude=""):
    """An answer as a series of messages, each with a header."""
    return (
        prelude + TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|im_end|>"
        "{% else %}<|start|>assistant{% if m.thinking %}" + think + "<|start|>assistant{% endif %}"
        "{% if m.tool_calls %}" + call + "{% else %}" + content + "{% endif %}<|im_end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )


def dsml(section):
    parameter = (
        """<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">"""
        + VALUE
        + "</｜DSML｜parameter>\n"
    )
    call = '<｜DSML｜invoke name="{{ f.name }}">\n' + each_argument(parameter) + "</｜DSML｜invoke>\n"
    return chatml(call, f"<｜DSML｜{section}>\n", "", f"</｜DSML｜{section}>")


GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
PYTHON_VALUE = "{{ v | tojson if v is mapping else ([v] | string)[1:-1] }}"
MISTRAL_ID = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
MISTRAL_THINK = "[THINK]{{ m.reasoning_content }}[/THINK]"
CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

TOOL_TEMPLATES = {
    "hermes": chatml("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n"),
    "qwen xml": chatml(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "llama3": chatml(
        '{"name": "{{ f.name }}", "parameters": ' + ARGUMENTS + "}",
        between="{{ raise_exception('one call at a time') }}",
    ),
    "mistral": chatml(MISTRAL_ID + "{{ f | tojson }}", "[TOOL_CALLS][", ", ", "]", MISTRAL_THINK),
    "mistral named": chatml(MISTRAL_ID + "[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS, think=MISTRAL_THINK),
    "gemma4": chatml(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        think="<|channel>thought\n{{ m.reasoning }}<channel|>",
        prelude=GEMMA_VALUE + TOOLS,
    ),
    # It renders only a turn's first call, and puts the recipient before the channel.
    "harmony": messages(
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|>",
        "{% if m.content and m.thinking %}{{ raise_exception('content or thinking') }}{% endif %}"
        "{% set f = m.tool_calls[0].function %}{{ ' ' }}to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + ARGUMENTS,
        "<|channel|>final<|message|>{{ m.content }}",
        "Reasoning: {{ reasoning_effort or 'medium' }}. {% for tool in tools or [] %}"
        "{% for p in (tool.function.parameters.properties or {}).values() if p.enum and p.default is defined %}"
        "{{ 'default: ' + p.default }}{% endfor %}{% endfor %}",
    ),
    "glm45": chatml(
        "<tool_call>{{ f.name }}\n"
        + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "glm47": chatml(
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
        + "</tool_call>"
    ),
    # These two describe no tools and want the arguments as text. The first renders calls only beside null content.
    "deepseek v3": chatml(
        "{% if m.content is none %}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>{% endif %}",
        *(CALLS_BEGIN, "\n", CALLS_END),
        prelude="",
    ),
    "deepseek v31": chatml(
        "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>",
        *(CALLS_BEGIN, "", CALLS_END),
        prelude="",
    ),
    "deepseek v32": dsml("function_calls"),
    "deepseek v4": dsml("tool_calls"),
    "kimi": chatml(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + ARGUMENTS + "<|tool_call_end|>",
        *("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
    "minimax": chatml(
        '<invoke name="{{ f.name }}">\n'
        + each_argument('<parameter name="{{ k }}">' + VALUE + "</parameter>\n")
        + "</invoke>\n",
        *("<minimax:tool_call>\n", "", "</minimax:tool_call>"),
    ),
    "lfm2": chatml(
        "{{ f.name }}(" + each_argument("{{ k }}=" + PYTHON_VALUE, ", ") + ")",
        *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "glimmer": messages(
        "{{ ' to=' ~ 'self' }}<|message|>{{ m.reasoning_content }}<|eom|>",
        "{% for c in m.tool_calls %}{% set f = c.function %}{{ '<|eom|><|start|>assistant' if not loop.first }}"
        """ to={{ f.name }}<|message|><atem:function_calls>\n<atem:invoke name="{{ f.name }}">\n"""
        + each_argument('<atem:parameter name="{{ k }}">' + VALUE + "</atem:parameter>\n")
        + "</atem:invoke>\n</atem:function_calls>{% endfor %}",
        "{{ ' to=user' }}<|message|>{{ m.content }}",
    ),
}

# The markers that these families' tokenizers have as tokens.
MARKER_TOKENS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
    *("[THINK]", "[/THINK]", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<turn|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>", "<|eom|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "｜DSML｜", CALLS_BEGIN, CALLS_END),
    *("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<|tool_call_begin|>", "<|tool_call_end|>"),
    *("<|tool_call_argument_begin|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "<|tool_call_start|>"),
]
