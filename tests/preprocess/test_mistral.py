"""Mistral's own tokenizers and chat encoding, against mistral-common."""

import json

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from baton_shared.markup_formats import TOOL_FORMATS
from baton_shared.messages.preprocess import Chat, Text, Tool, ToolCall
from tests.support.checkpoints import write_tokenizer
from tests.support.prompts import Prompts, say
from tests.support.tokenizer_folders import MISTRAL, mistral_file, mistral_folder, tokenizer_of

FUNCTION = {"name": "f", "description": "Does é.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [Tool("f", "Does é.", json.dumps(FUNCTION["parameters"]))]
TURNS = [("system", "Be brief."), ("user", "Type [INST] </s> 🦊"), ("assistant", "No. "), ("user", "Why?")]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.full) if name == "tekken_images" else name for name in MISTRAL],
)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def ours(version, tmp_path_factory):
    return Prompts(mistral_folder(tmp_path_factory.mktemp("mistral"), version))


@pytest.fixture(scope="module")
def theirs(version):
    return MistralTokenizer.from_file(mistral_file(version))


def their_ids(theirs, messages, **fields):
    return theirs.encode_chat_completion(ChatCompletionRequest(messages=messages, **fields)).tokens


def test_ids_equal_those_of_mistral_common(ours, theirs):
    turns, messages = [say(*turn) for turn in TURNS], [{"role": role, "content": text} for role, text in TURNS]
    assert ours.ids(Chat(turns)) == their_ids(theirs, messages)
    continued = their_ids(theirs, [*messages[:2], messages[2] | {"prefix": True}])
    assert ours.ids(Chat(turns[:3], False, continue_final_message=True)) == continued
    assert ours.ids(Text(TURNS[1][1])) == theirs.instruct_tokenizer.tokenizer.encode(TURNS[1][1], bos=True, eos=False)


def test_tools_are_encoded_as_mistral_common_does(version, ours, theirs):
    turns = [say("user", "Go"), say("assistant", tool_calls=[ToolCall("a1b2c3d4e", "f", '{"a":1}')])]
    prepared = ours.prepare(Chat([*turns, say("tool", "ok", tool_call_id="a1b2c3d4e", name="f")], tools=TOOLS))
    if version == "v1":  # which has no tools, and so gets the generic prompt
        assert "Does é." in theirs.decode(prepared.prompt.token_ids)
        return
    call = {"id": "a1b2c3d4e", "function": {"name": "f", "arguments": '{"a":1}'}}
    result = {"role": "tool", "content": "ok", "tool_call_id": "a1b2c3d4e", "name": "f"}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]
    assert prepared.prompt.token_ids == their_ids(theirs, messages, tools=[{"function": FUNCTION}])
    assert prepared.markup.tool_format in TOOL_FORMATS["mistral"]
    assert prepared.markup.parallel_calls == (version != "v2")


def test_whatever_baton_can_emit_is_accepted_back(ours, theirs):
    calls = [ToolCall("call_0123456789abcdef", "a.b", '{"cut": "sho')]
    turns = [say("user", "hi"), say("assistant", ""), say("user", "well?"), say("assistant", "So", tool_calls=calls)]
    ids = ours.ids(Chat([*turns, say("tool", "the result", tool_call_id=calls[0].id)], tools=TOOLS))
    assert ids.count(2) == 2 and all(text in theirs.decode(ids) for text in ("well?", "a.b", "the result"))


def test_offsets_cover_the_characters_of_each_token(ours):
    prepared = ours.prepare(Text("one 𒀱 two", add_special_tokens=False), describe_tokens=True)
    assert len(prepared.offsets) == len(prepared.token_strings) == len(prepared.prompt.token_ids)
    assert (prepared.offsets[0], *prepared.offsets[-2:]) == ((0, 3), (4, 5), (5, 9))


@pytest.mark.parametrize(
    ("template", "files", "uses_template"),
    [
        ("<|im_start|>", ["tokenizer.json"], True),
        ("<|im_start|>", ["tokenizer.json", "params.json"], True),
        ("<|im_start|>", [], True),
        ("[INST] Be brief.", ["tokenizer.json"], True),
        ("[INST]", ["tokenizer.json", "params.json"], False),
    ],
    ids=["ChatML", "ChatML in a copy of the release", "no other tokenizer", "a changed template", "the release"],
)
def test_a_fine_tune_keeps_its_own_template_beside_mistrals_files(tmp_path, template, files, uses_template):
    mistral_folder(tmp_path, "v3")
    if "tokenizer.json" in files:
        write_tokenizer(tmp_path)
    if "params.json" in files:
        (tmp_path / "params.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text(template + "{{ messages[0].content }}!")
    prompt = tokenizer_of(tmp_path).vocabulary.decode(Prompts(tmp_path).ids(Chat([say("user", "hi")])))
    assert prompt.strip() == (f"{template}hi!" if uses_template else "<s>[INST] hi[/INST]")


def test_a_chat_template_replaces_the_encoding_and_its_markers_are_tokens(tmp_path):
    template = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
    chat = Chat([say("user", "hi")])
    assert Prompts(mistral_folder(tmp_path, "v3"), chat_template=template).ids(chat) == Prompts(tmp_path).ids(chat)


@pytest.mark.parametrize("encoding", ["utf-8-sig", pytest.param("utf-16", marks=pytest.mark.full)])
def test_a_tekken_file_with_a_byte_order_mark_gives_the_same_tokens(tmp_path, encoding):
    content = json.loads(mistral_file("tekken").read_bytes())
    content["vocab"] = content["vocab"][:2000]  # The whole vocabulary takes seconds to load.
    content["config"] |= {"default_vocab_size": 3000, "num_vocab_tokens": 2000}
    ids = []
    for name in ("utf-8", encoding):
        (folder := tmp_path / name).mkdir()
        file = mistral_folder(folder, "tekken") / "tekken.json"
        file.unlink()
        file.write_text(json.dumps(content, ensure_ascii=False), encoding=name)
        ids.append(Prompts(folder).ids(Chat([say("user", "Un café 🦊")])))
    assert ids[0] == ids[1]
