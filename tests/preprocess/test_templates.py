"""Chat templates, against transformers."""

import codecs
import json

import pytest
from transformers import AutoTokenizer

from baton_shared.errors import RequestError, StartupError
from baton_shared.markup_formats import GLM47, HERMES
from baton_shared.messages.preprocess import Chat, ChatTemplates, Text, Tool, ToolCall
from baton_shared.model.templates import find_adapter_templates
from tests.support.answers import Model, marker_folder
from tests.support.prompts import Prompts, say
from tests.support.tokenizer_folders import new_folder, sentencepiece_folder, smollm_folder, smollm_path
from tests.support.tool_templates import TOOL_TEMPLATES

CONVERSATIONS = [
    [("user", "Hi,  1 + 22?")],
    [("system", "Be brief."), ("user", " é🦊\n"), ("assistant", "Well  "), ("user", "<|im_end|>")],
    [("user", "hi"), ("assistant", ""), ("user", "well?")],
    [("user", "Count."), ("assistant", "one, two, ")],
]
WITH_BOS = """{{ bos_token }}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}[{{ message.role }} {{ seen.turns }}] {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ dict(mood=mood, b='<é>') | tojson }}{% endif %}
"""
PARTS_ONLY = (
    "{% for m in messages %}{{ m.content[0].type }}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
)
HELLO = Chat([say("user", "Hello")])


@pytest.fixture(scope="module")
def smollm():
    return Prompts(smollm_path())


@pytest.mark.parametrize("write", [smollm_folder, lambda path: sentencepiece_folder(path, chat_template=WITH_BOS)])
def test_chat_ids_equal_those_of_apply_chat_template(tmp_path, write):
    ours, theirs = Prompts(write(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    for turns in CONVERSATIONS:
        for opens, continues in [(True, False), (False, False), (False, True)]:
            options = {"add_generation_prompt": opens, "continue_final_message": continues}
            messages = [{"role": role, "content": text} for role, text in turns]
            expected = theirs.apply_chat_template(messages, mood="glad", **options).input_ids
            chat = Chat([say(*turn) for turn in turns], template_kwargs={"mood": "glad"}, **options)
            assert ours.ids(chat) == expected


def test_tools_and_calls_reach_the_tool_template_as_transformers_passes_them(tmp_path):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TOOL_TEMPLATES["hermes"]}]
    ours, theirs = Prompts(smollm_folder(tmp_path, chat_template=templates)), AutoTokenizer.from_pretrained(tmp_path)
    function = {"name": "f", "description": "Does é.", "parameters": {"type": "object", "maximum": 10**30}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": "<"}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    expected = theirs.apply_chat_template(messages, [{"type": "function", "function": function}]).input_ids
    turns = [say("assistant", tool_calls=[ToolCall("c", "f", '{"z":1,"a":"<"}')]), say("tool", "ok")]
    assert ours.ids(Chat(turns, False, tools=[Tool("f", "Does é.", json.dumps(function["parameters"]))])) == expected


@pytest.mark.parametrize("add", [False, True])
def test_there_is_exactly_one_bos_when_template_and_tokenizer_each_have_one(tmp_path, add):
    prompts = Prompts(sentencepiece_folder(tmp_path, chat_template=WITH_BOS))
    assert prompts.ids(Chat(HELLO.turns, add_special_tokens=add, template_kwargs={"mood": 1})).count(1) == 1


def test_parts_are_joined_by_newlines_and_no_parts_are_an_empty_text(smollm):
    parts = [say("system", "a", "b"), say("user", "c", "d"), say("assistant"), say("user", "e")]
    whole = [say("system", "a\nb"), say("user", "c\nd"), say("assistant", ""), say("user", "e")]
    assert smollm.ids(Chat(parts)) == smollm.ids(Chat(whole))


@pytest.mark.parametrize(
    ("on_late_system", "expected"),
    [
        ("system:{{ m.content }};", "system:a;user:b;system:c;user:d;assistant:e;system:f;"),
        ("", "system:a;user:b\nc\nd;assistant:e;user:f;"),
        ("{{ raise_exception('system comes first') }}", "system:a;user:b\nc\nd;assistant:e;user:f;"),
    ],
)
def test_a_system_turn_in_mid_conversation_keeps_its_place_under_any_template(on_late_system, expected):
    late = "{% if m.role == 'system' and not loop.first %}" + on_late_system
    template = "{% for m in messages %}" + late + "{% else %}{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}"
    turns = list(map(say, ["system", "user", "system", "user", "assistant", "system"], "abcdef"))
    prompts = Prompts(smollm_path(), chat_template=template)
    assert prompts.ids(Chat(turns)) == prompts.ids(Text(expected))


def test_the_servers_template_variables_give_way_to_a_requests():
    defaults = {"default_chat_template_kwargs": {"a": "one", "b": "two"}}
    prompts = Prompts(smollm_path(), defaults, chat_template="{{ a }} {{ b }}")
    assert prompts.ids(Chat(HELLO.turns, template_kwargs={"b": "three"})) == prompts.ids(Text("one three"))


def test_a_server_variable_that_every_chat_would_be_refused_for_ends_start_up():
    with pytest.raises(StartupError, match=r"--default-chat-template-kwargs .* cannot set 'tools'"):
        Prompts(smollm_path(), {"default_chat_template_kwargs": {"tools": []}})


def test_a_template_that_reads_only_parts_gets_parts():
    prompts = Prompts(smollm_path(), chat_template=PARTS_ONLY)
    assert prompts.ids(Chat([say("user", "blue"), say("assistant")])) == prompts.ids(Text("textbluetext"))


@pytest.mark.parametrize("name", ["messages", "chat_template", "tools", "eos_token", "raise_exception"])
def test_template_kwargs_cannot_replace_what_the_server_sets(smollm, name):
    with pytest.raises(RequestError, match=name) as refusal:
        smollm.ids(Chat(HELLO.turns, template_kwargs={name: "x"}))
    assert refusal.value.param == "chat_template_kwargs"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "cannot hold"),
    ],
)
def test_a_template_that_raises_or_leaves_its_sandbox_gives_a_400_with_the_reason(template, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        Prompts(smollm_path(), chat_template=template).ids(HELLO)
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


def test_a_base_model_serves_text_and_says_what_chat_needs(tmp_path):
    prompts = Prompts(smollm_folder(tmp_path, chat_template=None))
    assert prompts.ids(Text("one"))
    with pytest.raises(RequestError, match="--chat-template"):
        prompts.ids(HELLO)


def test_a_template_file_with_a_bom_and_crlf_is_the_clean_template(tmp_path):
    source = "{% for m in messages %}\n{{ m.content }}\n\n{% endfor %}\n" + "{# long #}" * 500
    expected = Prompts(smollm_path(), chat_template=source).ids(HELLO)
    file = smollm_folder(tmp_path) / "chat_template.jinja"
    file.write_bytes(codecs.BOM_UTF8 + source.replace("\n", "\r\n").encode())
    assert Prompts(tmp_path).ids(HELLO) == Prompts(smollm_path(), chat_template=str(file)).ids(HELLO) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("no/such/file.jinja", "--chat-template .* neither"),
        ("{% for %}", "line 1.*--chat-template"),
        ("empty.jinja", "--chat-template .* an empty file"),
        ("{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "Ollama's"),
    ],
)
def test_a_wrong_template_ends_start_up(template, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jinja").touch()
    with pytest.raises(StartupError, match=cause):
        Prompts(smollm_path(), chat_template=template)


def test_a_role_of_the_templates_own_is_rendered_and_one_that_it_would_leave_out_is_refused(tmp_path):
    template = "{% for m in messages if m.role != 'robot' %}{{ m.role }}: {{ m.content }}{% endfor %}"
    prompts = Prompts(smollm_folder(tmp_path, chat_template=template))
    assert prompts.ids(Chat([say("ipython", "4")])) == prompts.ids(Text("ipython: 4"))
    with pytest.raises(RequestError, match=r"messages\[1\]\.role: .* robot"):
        prompts.ids(Chat([say("user", "hi"), say("robot", "4")]))


QUOTING = '{% for m in messages %}{{ m["role"] }}: "{{ m.content }}"\n{% endfor %}'
NAMED = [{"name": "tool_use", "template": "{{ 1 }}"}, {"name": "default", "template": QUOTING}]


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        (json.dumps({"chat_template": QUOTING}), False),
        (json.dumps({"eos_token": "x", "chat_template": NAMED}, indent=2), False),
        (f'  "chat_template": {json.dumps(QUOTING)},\n', False),
        (json.dumps(QUOTING), True),
    ],
    ids=["chat_template.json", "tokenizer_config.json", "one line of it", "its string"],
)
def test_a_template_is_read_out_of_json(tmp_path, caplog, text, warns):
    (tmp_path / "given").write_text(text)
    prompts = Prompts(marker_folder(tmp_path), chat_template=str(tmp_path / "given"))
    assert prompts.ids(HELLO) == prompts.ids(Text('user: "Hello"\n'))
    assert ("copied out of JSON" in caplog.text) == warns


def test_a_template_that_has_kept_jsons_escapes_is_pointed_out(tmp_path, caplog):
    Prompts(marker_folder(tmp_path), chat_template=r"{{ messages[0].content + '\n' }}")
    assert not caplog.text
    Prompts(tmp_path, chat_template=r"{{ messages[0].content }}\n")
    assert "copied out of a JSON file" in caplog.text
    with pytest.raises(StartupError, match="copied out of a JSON file"):
        Prompts(tmp_path, chat_template=json.dumps(QUOTING)[1:-1])


def test_a_template_that_was_copied_with_its_markdown_fence_is_pointed_out(tmp_path, caplog):
    Prompts(marker_folder(tmp_path), chat_template=f"{QUOTING}```json\n{{}}\n```")
    assert not caplog.text
    Prompts(tmp_path, chat_template=f"```jinja\n{QUOTING}\n```\n")
    assert "Markdown" in caplog.text


@pytest.mark.parametrize(("after", "stray"), [("\n", ""), ("\n\n\n", "\n"), ("\n  ", "  "), (" \nx", " \nx")])
def test_stray_white_space_after_a_tag_is_kept_as_transformers_keeps_it_and_pointed_out(tmp_path, caplog, after, stray):
    prompts = Prompts(marker_folder(tmp_path), chat_template="{% if true %}\na{% endif %}" + after)
    assert prompts.ids(HELLO) == prompts.ids(Text("a" + stray))
    assert ("stray white space" in caplog.text) == bool(stray)


@pytest.mark.parametrize("text", ['{"eos_token": "{{"}', '{"chat_template": "{{ 1 }}', '{"chat_template": 1}'])
def test_json_that_gives_no_template_ends_start_up(tmp_path, text):
    with pytest.raises(StartupError, match="chat_template"):
        Prompts(marker_folder(tmp_path), chat_template=text)


def test_an_adapters_template_and_end_token_take_the_place_of_the_models(tmp_path):
    adapter = new_folder(tmp_path / "adapter", eos_token={"content": "<|eom|>"}, chat_template="{{ 1 }}")
    source = TOOL_TEMPLATES["glm47"].replace("<|im_end|>", "{{ eos_token }}")
    (adapter / "chat_template.jinja").write_text(source)
    model = Model(marker_folder(tmp_path, "special tokens"))
    chat = Chat(HELLO.turns, tools=[Tool("f")])
    prepared = model.prepare(chat, adapter_templates=find_adapter_templates(adapter))
    assert model.tokenizer.vocabulary.decode(prepared.prompt.token_ids).endswith("Hello<|eom|><|im_start|>assistant\n")
    assert prepared.markup.tool_format == GLM47
    assert prepared.end_token_ids == [model.tokenizer.vocabulary.special_ids["<|eom|>"]]
    assert model.prepare(chat).markup.tool_format == HERMES


def test_the_servers_template_comes_before_an_adapters_and_a_broken_one_fails_only_its_chats(tmp_path):
    broken = ChatTemplates("{% for %}")
    prompts = Prompts(marker_folder(tmp_path), chat_template="{{ 1 }}")
    assert prompts.prepare(HELLO, adapter_templates=broken).prompt.token_ids == prompts.ids(Text("1"))
    assert Prompts(tmp_path).prepare(Text("1"), adapter_templates=broken).prompt.token_ids
    with pytest.raises(RequestError, match="adapter has a chat template"):
        Prompts(tmp_path).prepare(HELLO, adapter_templates=broken)
