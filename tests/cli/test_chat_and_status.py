"""`baton chat` and `baton status`, against a real server."""

import asyncio
import json
import os
import pty
import select
import signal
import subprocess

import pytest

from baton_cli.chat import ConnectionLost, Conversation
from baton_cli.client import first_model, printable
from baton_shared.settings.client import ChatSettings, ClientSettings
from tests.support.media_files import square
from tests.support.ports import free_port
from tests.support.stack import BATON, clean_environment, wait_for


def baton(command, url, *flags, typed=""):
    arguments = [*BATON, command, "--url", url, *map(str, flags)]
    return subprocess.run(arguments, input=typed, env=clean_environment(), capture_output=True, text=True)


def test_chat_remembers_its_turns_until_they_are_cleared(tiny_stack):
    def answer(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        body = {"messages": messages, "temperature": 0, "max_tokens": 20}
        return tiny_stack.request("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]

    flags = ["--temperature", 0, "--max-tokens", 20, "--system-prompt", "s"]
    ended = baton("chat", tiny_stack.url, *flags, typed="a\n\nb\n/clear\nb\n/exit\nc\n")
    answers = [answer("s", "a"), answer("s", "a", answer("s", "a"), "b"), answer("s", "b")]
    assert (ended.returncode, ended.stdout) == (0, "".join(f"{printable(each)}\n" for each in answers))
    assert baton("chat", tiny_stack.url, *flags, "-q", "a").stdout == f"{printable(answers[0])}\n"


@pytest.mark.parametrize("words", [["status", "--json"], ["chat", "-q", "a", "--max-tokens", "9"], ["chat", "--help"]])
def test_a_reader_that_has_left_causes_no_traceback(tiny_stack, words):
    reading, writing = os.pipe()
    os.close(reading)
    environment = clean_environment(BATON_URL=tiny_stack.url)
    ended = subprocess.run([*BATON, *words], env=environment, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert ended.stderr == ""


def test_reasoning_does_not_run_into_the_answer(tiny_stack, monkeypatch, capsys):
    async def stream(*_):
        for delta in ({"reasoning": "Hm."}, {"content": "Yes"}, {"content": "."}):
            yield {"delta": delta, "finish_reason": None}

    monkeypatch.setattr(Conversation, "_stream", stream)
    asyncio.run(Conversation(ClientSettings(tiny_stack.url), ChatSettings()).ask("Is it?"))
    assert tuple(capsys.readouterr()) == ("Yes.\n", "Hm.\n\n")


def test_an_answer_that_comes_out_differently_after_a_lost_connection_starts_again(tiny_stack, monkeypatch, capsys):
    tries, seeds = iter(["ab", "", "a", "acd."]), set()

    async def stream_once(_, body, is_first):
        seeds.add(body["seed"])
        for letter in (text := next(tries)):
            yield {"delta": {"content": letter}, "finish_reason": None}
        if not text.endswith("."):
            raise ConnectionLost

    monkeypatch.setattr(Conversation, "_stream_once", stream_once)
    monkeypatch.setattr("baton_cli.chat.RETRY_SECONDS", 0)
    asyncio.run(Conversation(ClientSettings(tiny_stack.url), ChatSettings()).ask("Is it?"))
    printed, noted = capsys.readouterr()
    assert printed == "ab\nacd.\n" and "answers differently" in noted and len(seeds) == 1


async def test_the_default_model_is_the_first_that_generates(monkeypatch):
    async def listing(*_):
        return {"data": [{"id": "embedder", "task": "embed"}, {"id": "writer", "task": "generate"}]}

    monkeypatch.setattr("baton_cli.client.get_json", listing)
    assert await first_model(None, "") == "writer"


def test_an_answer_cannot_command_the_terminal():
    assert printable("a\x1b]0;title\x07\x9b2J\r\n\tb é") == "a]0;title2J\n\tb é"


def test_ctrl_c_stops_an_answer_and_not_the_chat(smol_stack):
    ours, theirs = pty.openpty()
    command = [*BATON, "chat", "--url", smol_stack.url, "--temperature", "1000"]  # It will hardly come to an end.
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=clean_environment())
    screen = bytearray()

    def shows(text, times=1):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return screen.count(text) >= times

    try:
        wait_for(lambda: shows(b"\n> "), "the prompt")
        os.write(ours, b"Hello\n")
        wait_for(lambda: smol_stack.replicas("api")[0]["sequences"], "the answer to start")
        process.send_signal(signal.SIGINT)
        wait_for(lambda: shows(b"Stopped.") and shows(b"\n> ", 2), "the next prompt")
        wait_for(lambda: not smol_stack.replicas("api")[0]["sequences"], "the request to end")
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_what_stops_a_chat_is_said_in_a_sentence(tiny_stack, tmp_path):
    (tmp_path / "a b.png").write_bytes(square("red"))
    ended = baton("chat", tiny_stack.url, typed=f"/attach '{tmp_path}/a b.png'\nWhat is it?\n")
    assert ended.returncode == 1 and "HTTP 400: messages[0].content[0]" in ended.stderr
    assert "HTTP 404" in baton("chat", tiny_stack.url, "--model-name", "other", "-q", "a").stderr
    assert "Is the server running?" in baton("chat", f"127.0.0.1:{free_port()}").stderr


def test_status_lists_every_replica(tiny_stack):
    replicas = json.loads(baton("status", tiny_stack.url, "--json").stdout)["replicas"]
    ended = baton("status", f"{tiny_stack.url}/v1")
    assert ended.returncode == 0 and len(replicas) == 4
    for replica in replicas:
        (row,) = [each for each in ended.stdout.splitlines() if each.startswith(f"{replica['service']} ")]
        assert {"ready", str(replica["pid"])} <= set(row.split())
