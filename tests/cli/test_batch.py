"""`baton batch` gives each line exactly one result, however the file was saved and whenever a run is killed."""

import asyncio
import codecs
import errno
import gzip
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from baton_cli.batch import main, server
from baton_cli.batch.requests import open_batch, read_requests
from baton_cli.batch.results import LineError, Result, Results
from baton_shared.errors import StartupError
from tests.support.ports import free_port
from tests.support.rewrites import edit_json
from tests.support.stack import BATON, Stack, clean_environment, wait_for


def line(custom_id, seed=0, tokens=4, **fields):
    body = {"prompt": "café 🦊\u2028", "seed": seed, "max_tokens": tokens, "ignore_eos": True}
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body} | fields
    return json.dumps({name: value for name, value in request.items() if value is not None}, ensure_ascii=False)


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def start(self, *flags):
        command = [*BATON, "batch", self.input, "-o", self.output, *map(str, flags)]
        return subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE, text=True)

    def run(self, *flags, code=0):
        with self.start(*flags) as process:
            said = process.communicate()[1]
        assert process.returncode == code and "Traceback" not in said, said
        return said

    @property
    def results(self):
        whole_lines = self.output.read_bytes().split(b"\n")[:-1] if self.output.exists() else []
        return [json.loads(each) for each in whole_lines]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]


def requests_in(path):
    with open_batch(path) as file:
        return [(each.id, each.custom_id, each.route, each.body, each.problem) for each in read_requests(file)]


CLEAN = "".join(f"{line(name, seed)}\n" for seed, name in enumerate("abc"))
SAVED = {
    "a BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": CLEAN.strip().encode(),
    "joined files": b"".join(f"{each}\n".encode("utf-8-sig") for each in CLEAN.strip().split("\n")),
    "UTF-16 from PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_holds_the_clean_files_requests(batch, form):
    batch.input.write_bytes(CLEAN.encode())
    clean = requests_in(batch.input)
    batch.input.write_bytes(SAVED[form])
    assert requests_in(batch.input) == clean and [each[-1] for each in clean] == [None] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[\n{line('a')}\n]".encode(), "is a JSON array"),
        (json.dumps(json.loads(line("a")), indent=2).encode(), "over several lines"),
        (gzip.compress(CLEAN.encode(), mtime=0), "is compressed"),
        (CLEAN.encode("utf-16")[:-1], r"is not UTF-16-LE text \(truncated data"),
    ],
    ids=["array", "indented", "gzip", "cut short"],
)
def test_a_file_in_another_format_is_refused_by_name(batch, content, cause):
    batch.input.write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        requests_in(batch.input)


def test_a_number_that_json_lacks_is_named(batch):
    batch.write([line("a", tokens=float("nan"))])
    assert "it has NaN" in requests_in(batch.input)[0][-1]


def test_a_line_in_a_legacy_encoding_is_not_guessed_at(batch):
    batch.input.write_bytes(line("a").encode("cp1252", "ignore"))
    assert "not UTF-8" in requests_in(batch.input)[0][-1]


@pytest.mark.parametrize(
    "changes",
    [
        {"url": "/completions"},
        {"url": "https://example.org/v1/completions/"},
        {"url": None, "method": None},
        {"url": " /v1/completions ", "method": "post "},
        {"body": {"prompt": "a", "max_tokens": 3.0}},
    ],
)
def test_a_line_as_other_tools_write_it_is_the_same_request(batch, changes):
    usual = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 3}}
    batch.write([json.dumps(usual), json.dumps(usual | changes)])
    first, second = requests_in(batch.input)
    assert second[1:] == first[1:]


def test_bad_lines_and_unclear_ids_stop_nothing_and_a_mended_line_runs_next_time(batch, tiny_stack):
    chat = line(
        "chat", url="/v1/chat/completions", body={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    )
    good = [line("a", 1), line("a", 2), line("a", 2), line(None, 3), chat]
    bad = {
        '{"custom_id": "cut': "Line 6: it is not JSON",
        "[1]": "must be an object",
        '{"a":' * 100_000: "it is not JSON",
        line("b", url="/v1/load_lora_adapter"): "url must be one of",
        line("c", method="GET"): "method must be POST",
        line("d", body={"prompt": "x", "stream": True}): "stream cannot be true",
        line("e", tokens=-2): "Line 12: max_tokens",
        line("f", url="/v1/responses", body={"input": "x", "background": True}): "background cannot be true",
    }
    batch.write([*good, *bad])
    said = batch.run("--url", tiny_stack.url)
    assert "5 answered and 8 failed" in said and "4 requests have no custom_id of their own" in said
    assert "5 of the answers were cut short" in said
    first = batch.results
    assert [each["custom_id"] for each in first] == ["a", "a", "a", None, "chat", None, None, None, *"bcdef"]
    assert all(each["error"] is None and each["response"]["status_code"] == 200 for each in first[:5])
    assert all(cause in each["error"]["message"] for cause, each in zip(bad.values(), first[5:], strict=True))
    alone = tiny_stack.request("/v1/completions", json.loads(good[1])["body"])[1]["choices"][0]["text"]
    assert text_of(first[0]) != text_of(first[1]) == text_of(first[2]) == alone

    assert "8 of them failed in an earlier run; --retry-failed" in batch.run("--url", tiny_stack.url)

    batch.write([line("c"), *good, line("e", tokens=-2)])
    batch.run("--url", tiny_stack.url, "--retry-failed")
    mended, *same, again = batch.results
    assert same == first[:5] and (mended["custom_id"], mended["error"]) == ("c", None)
    assert again["response"]["request_id"] != first[-2]["response"]["request_id"]


def test_a_killed_batch_takes_its_server_along_and_a_rerun_loses_and_doubles_nothing(batch, tiny_model, tiny_stack):
    batch.write(line(index, index, tokens=100) for index in range(100))
    with batch.start("--model", tiny_model, "--concurrency", 1) as process:
        wait_for(lambda: batch.results or process.poll() is not None, "a first result")
        process.send_signal(signal.SIGSTOP)
        server = psutil.Process(process.pid).children(recursive=True)
        assert "Another `baton batch` is writing" in batch.run("--url", tiny_stack.url, code=78)
        process.kill()
        process.communicate()  # It ends once every process that shares this standard error has.
    assert len(server) == 4
    before = batch.results
    assert 0 < len(before) < 100
    with batch.output.open("ab") as file:
        file.write(b'{"id":"batch_req_0123","custom_id":"caf\xc3')

    batch.run("--url", tiny_stack.url)
    after = batch.results
    assert [each["custom_id"] for each in after] == list(range(100)) and after[: len(before)] == before
    assert not any(each["error"] for each in after)
    said = batch.run("--model", tiny_model)
    assert "100 of 100 lines are already done" in said and "Starting" not in said and batch.results == after


def test_a_rerun_takes_the_same_model_under_another_name_and_refuses_any_other(batch, tiny_model, tiny_stack, tmp_path):
    batch.write([line("a")])
    batch.run("--url", tiny_stack.url)
    before = batch.results
    assert before[0]["model"]["name"] == str(tiny_model)
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert "1 of 1 lines are already done" in batch.run("--model", moved)
    edit_json(moved / "config.json", rms_norm_eps=0.5)
    batch.write([line("a"), line("b")])
    assert f"holds answers by {tiny_model}" in batch.run("--model", moved, code=78)
    assert batch.results == before


def test_an_output_cut_at_any_byte_keeps_exactly_its_whole_lines(batch):
    with Results(batch.output) as results:
        for index in range(2):
            results.add(Result(f"batch_req_{index}", "é\n", None, LineError("bad_line", "x")))
    whole = batch.output.read_bytes()
    for size in range(len(whole) + 1):
        batch.output.write_bytes(whole[:size])
        with Results(batch.output) as results:
            assert len(results.entries) == whole[: size + 1].count(b"\n")
        assert batch.output.read_bytes() == whole[: whole.rfind(b"\n", 0, size + 1) + 1]


def test_a_file_that_is_not_this_batchs_output_is_left_alone(batch, tiny_stack):
    batch.write([line("a")])
    batch.output.write_text("my notes")
    assert "is not a batch's result" in batch.run("--url", tiny_stack.url, code=78)
    assert batch.output.read_text() == "my notes"
    batch.output.unlink()
    batch.run("--url", tiny_stack.url)
    before = batch.results
    batch.write([line("a", seed=1)])
    assert "answers to requests that are not in" in batch.run("--url", tiny_stack.url, code=78)
    assert batch.results == before


def test_a_server_that_cannot_be_had_is_one_sentence_and_no_failed_line(batch, tiny_model, tmp_path):
    batch.write([line("a")])
    assert "Give one of --model" in batch.run(code=78)
    assert "Is the server running?" in batch.run("--url", f"127.0.0.1:{free_port()}", code=78)
    (tmp_path / "empty").mkdir()
    assert "has no config.json" in batch.run("--model", tmp_path / "empty", code=78)
    assert "takes NAME=PATH" in batch.run("--model", tiny_model, "--lora-modules", "unnamed", code=78)
    assert batch.results == []


@pytest.mark.full
def test_a_busy_or_lost_server_fails_no_line_and_a_batch_stops_its_own(batch, tiny_model):
    batch.write(line(index, index, tokens=100) for index in range(200))
    with (
        Stack(tiny_model, "--max-concurrent-requests", 2) as stack,
        batch.start("--url", stack.url, "--retry-timeout", 0) as process,
    ):
        wait_for(lambda: len(batch.results) > 4, "results of requests that had to wait")
        stack.process.kill()
        assert "The same command goes on from here" in process.communicate()[1]
    assert "200 answered and 0 failed" in batch.run("--model", tiny_model)
    assert [each["custom_id"] for each in batch.results] == list(range(200))


class ScriptedServer:
    """Answers each line with its fingerprint of the moment. The batch runs in this process, one line at a time."""

    def __init__(self, batch, url, monkeypatch):
        self.fingerprint, self.asked, self.is_frozen = "first", [], False
        self.on_third_request = lambda: None
        self.refusals = {}  # statuses, by a line's seed
        self.more_cards = []
        self._monkeypatch = monkeypatch
        self._settings = {"input_file": batch.input, "output_file": batch.output, "url": url, "concurrency": 1}

    async def run_batch(self, **settings):
        self.asked.clear()
        for name, value in (self._settings | settings).items():
            self._monkeypatch.setenv(f"BATON_{name.upper()}", str(value))
        await asyncio.to_thread(main.run)

    async def handle(self, request):
        if request.method == "POST":
            self.asked.append((await request.json())["seed"])
            if len(self.asked) == 3:
                self.on_third_request()
            if status := self.refusals.get(self.asked[-1]):
                return web.json_response({"error": {"message": "Refused."}}, status=status)
        if self.is_frozen:
            await asyncio.Event().wait()
        cards = [{"id": "m", "fingerprint": self.fingerprint, "fingerprint_aliases": ["older"]}, *self.more_cards]
        return web.json_response({"data": cards} if request.method == "GET" else {"by": self.fingerprint})


@pytest.fixture
async def scripted(batch, monkeypatch):
    batch.write(line(index, index) for index in range(5))
    port = free_port()
    scripted = ScriptedServer(batch, f"127.0.0.1:{port}", monkeypatch)
    runner = web.ServerRunner(web.Server(scripted.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    yield scripted
    await runner.cleanup()


@pytest.mark.parametrize("new_lines", [range(8), range(10, 15)], ids=["appended", "overwritten"])
async def test_an_input_that_changes_during_a_run_is_reported_and_costs_no_answer(batch, scripted, new_lines):
    scripted.on_third_request = lambda: batch.write(line(index, index) for index in new_lines)
    with pytest.raises(StartupError, match="changed during the run"):
        await scripted.run_batch()
    assert [each["custom_id"] for each in batch.results] == scripted.asked == list(range(5))


async def test_a_server_that_changes_its_model_stops_the_batch_with_none_of_its_answers(batch, scripted):
    scripted.on_third_request = lambda: setattr(scripted, "fingerprint", "second")
    with pytest.raises(StartupError, match=r"changed from m \(first\) to m \(second\)"):
        await scripted.run_batch()
    assert [each["response"]["body"] for each in batch.results] == [{"by": "first"}] * 2


async def test_among_several_models_each_line_records_and_guards_the_one_that_it_names(batch, scripted):
    other = {"id": "other", "fingerprint": "one"}
    scripted.more_cards = [other, {"id": "tuned", "root": "./adapter", "parent": "other"}]
    names = ["other", "tuned", "other", "m"]
    batch.write(line(seed, body={"seed": seed, "model": name}) for seed, name in enumerate(names))
    scripted.on_third_request = lambda: other.update(fingerprint="two")
    with pytest.raises(StartupError, match=r"changed from other \(one\) to other \(two\)"):
        await scripted.run_batch()
    with pytest.raises(StartupError, match=r"holds answers by other \(one\), and this run's model is other \(two\)"):
        await scripted.run_batch()
    other["fingerprint"], scripted.fingerprint = "one", "not asked so far"
    await scripted.run_batch()
    assert [each["model"]["fingerprint"] for each in batch.results] == ["one", "one", "one", "not asked so far"]


async def test_a_line_that_its_key_may_not_ask_fails_alone_and_a_revoked_key_stops_the_batch(batch, scripted):
    scripted.refusals = {1: 403, 3: 401}
    with pytest.raises(StartupError, match=r"is not serving \(HTTP 401"):
        await scripted.run_batch()
    assert [each["response"]["status_code"] for each in batch.results] == [200, 403, 200]


async def test_a_frozen_server_stops_the_batch(batch, scripted, monkeypatch):
    def freeze():
        monkeypatch.setattr(server, "PROBE_SECONDS", 0.01)
        scripted.is_frozen = True

    monkeypatch.setattr(server, "RETRY_SECONDS", 0.01)
    scripted.on_third_request = freeze
    with pytest.raises(StartupError, match=r"is not serving \(timed out\)"):
        await scripted.run_batch(retry_timeout=0)
    assert len(batch.results) == 2


@pytest.mark.parametrize(
    ("resave", "sent_again"),
    [
        (lambda lines: "\n".join(json.dumps(json.loads(each)) for each in lines[:3]).encode(), [3, 4]),
        (lambda lines: codecs.BOM_UTF8 + b"\r\n".join(lines[:4]) + b"\r\n", [4]),
        (lambda lines: b"\n".join([lines[0], lines[1][:9] + bytes(4096) + lines[2][-9:], *lines[3:]]), [1, 2]),
        (lambda lines: b"\n".join([bytes(4096) + lines[0][-9:], *lines[1:], bytes(4096)]), [0]),
        (lambda lines: b"\n".join([lines[0] + lines[1], *lines[2:]]), [0, 1]),
        (lambda lines: b"\n".join(lines[:4]).replace(b'"fingerprint":"first"', b'"fingerprint":"older"'), [4]),
    ],
    ids=["no last line end", "a BOM", "zeros inside", "zeros at the ends", "two on one line", "an alias"],
)
async def test_an_output_that_was_saved_again_or_damaged_is_completed(batch, scripted, resave, sent_again):
    await scripted.run_batch()
    batch.output.write_bytes(resave(batch.output.read_bytes().splitlines()))
    await scripted.run_batch()
    assert scripted.asked == sent_again and [each["custom_id"] for each in batch.results] == list(range(5))


@pytest.mark.parametrize(("place", "call", "code"), [(os, "fsync", errno.ENOSPC), (Path, "replace", errno.EBUSY)])
async def test_an_output_that_cannot_be_sorted_keeps_its_results_and_leaves_no_draft(
    batch, scripted, monkeypatch, caplog, place, call, code
):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    batch.write([line("a"), "not JSON"])
    monkeypatch.setattr(place, call, fail)
    await scripted.run_batch()
    assert "not in the input's order" in caplog.text and os.strerror(code) in caplog.text
    assert len(batch.results) == 2 and set(batch.output.parent.iterdir()) == {batch.input, batch.output}


def test_a_dash_is_standard_input_or_output(batch, tiny_stack, tmp_path):
    command = [*BATON, "batch", "-", "-o", "-", "--url", tiny_stack.url]
    ended = subprocess.run(command, input=CLEAN.encode(), env=clean_environment(), cwd=tmp_path, capture_output=True)
    assert [json.loads(each)["custom_id"] for each in ended.stdout.splitlines()] == list("abc")
    assert not list(tmp_path.iterdir())
