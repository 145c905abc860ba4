"""The web page, in a real Chromium against a real server with a key and two engines."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.checkpoints import SMOL
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import image_part, recorded, square, tone
from tests.support.stack import Stack, clean_environment, wait_for

KEY = "open-sesame"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def stack(browser):
    with Stack(SMOL, "--engines", 2, env={"BATON_API_KEY": KEY}) as stack:
        yield stack


@pytest.fixture
def visitor(visit, stack):
    visitor = visit(stack.url)
    visitor.give_key(KEY)
    expect(visitor.page.get_by_label("Model or adapter")).to_have_value(SMOL)
    return visitor


def replicas(stack, service):
    return [each for each in stack.request("/status", None, WITH_KEY)[1]["replicas"] if each["service"] == service]


def tokens_shown(visitor):
    return int(re.match(r"\d*", visitor.turn.locator(".speed").text_content())[0] or 0)


def wait_for_tokens(visitor, count):
    wait_for(lambda: tokens_shown(visitor) >= count, f"{count} tokens on the page")


def test_a_wrong_key_is_refused_and_the_right_one_outlasts_a_reload(visit, stack):
    visitor = visit(stack.url)
    page = visitor.page
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.get_by_text("refused that key")).to_be_hidden()
    visitor.give_key("wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    visitor.give_key(KEY)
    expect(page.locator("#health")).to_contain_text(re.compile("Ready|of 4 ready"))
    page.reload()
    expect(page.get_by_label("Model or adapter")).to_have_value(SMOL)
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_chat_remembers_its_turns_and_its_curl_gives_the_same_answer(visitor):
    visitor.set(temperature=0, max_tokens=12, system="Be brief.")
    visitor.ask("What's the capital of France? $HOME `id`")
    expect(visitor.answer).to_contain_text("Paris")
    first = visitor.copied_by("Copy")
    visitor.ask("And of Italy?")
    expect(visitor.turn.locator(".speed")).to_contain_text(re.compile(r"\d+ tokens · .*first in \d+ ms"))
    said = ["Be brief.", "What's the capital of France? $HOME `id`", first, "And of Italy?"]
    assert [message["content"] for message in visitor.bodies[-1]["messages"]] == said

    command = visitor.copied_by("Copy as curl")
    assert KEY not in command
    if not shutil.which("curl"):
        pytest.skip("there is no curl to run the copied command")
    environment = clean_environment(BATON_API_KEY=KEY, no_proxy="127.0.0.1")
    reply = json.loads(subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"] == visitor.copied_by("Copy")


def test_an_answer_shows_as_it_streams_and_stopping_it_frees_the_engine(visitor, stack):
    visitor.extra_fields = ENDLESS
    visitor.set(temperature=0)
    visitor.send("Tell a long story.")
    wait_for_tokens(visitor, 3)
    assert visitor.answer.text_content() and visitor.turn.get_attribute("aria-busy") == "true"
    visitor.page.get_by_role("button", name="Stop").click()
    expect(visitor.turn.locator(".speed")).to_contain_text("stopped")
    expect(visitor.page.get_by_label("Message")).to_be_focused()
    wait_for(lambda: not any(engine["running"] for engine in replicas(stack, "engine")), "the engines to be idle")


def test_markup_in_an_answer_stays_text(visitor):
    tags = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
    text = f"{tags} **bold** [a](javascript:document.title=1) ![b](https://example.invalid/b.png)"
    visitor.extra_fields = {"structured_outputs": {"choice": [text]}}
    visitor.ask(tags)
    expect(visitor.answer).to_have_text(f"{tags} bold [a](javascript:document.title=1) Image: b")
    expect(visitor.turn.locator(".question")).to_have_text(tags)
    assert visitor.answer.locator("*").evaluate_all("all => all.map(each => each.localName)") == ["p", "strong", "a"]
    assert visitor.page.title() == "Baton"


def test_what_the_model_cannot_take_is_explained_and_spoils_no_later_turn(visitor):
    visitor.set(max_tokens=2)
    visitor.hand_over("drop", "notes.pdf", "application/pdf", b"%PDF")
    expect(visitor.page.locator("#composer-problem")).to_have_text("notes.pdf is not a picture or a recording.")
    visitor.hand_over("drop", "tone.wav", "audio/wav", recorded(tone(0.1)))
    visitor.hand_over("paste", "red.png", "image/png", square("red"))
    expect(visitor.page.locator("#attachments li")).to_have_count(2)
    visitor.ask("What is this?")
    assert {part["type"] for part in visitor.bodies[0]["messages"][0]["content"]} == {"audio_url", "image_url", "text"}
    assert base64.b64encode(square("red")).decode() in json.dumps(visitor.bodies[0])
    expect(visitor.turn.get_by_role("alert")).to_contain_text("tone.wav: ")
    visitor.ask("Hello")
    assert visitor.bodies[1]["messages"] == [{"role": "user", "content": "Hello"}] and tokens_shown(visitor)
    visitor.page.get_by_role("button", name="Try again").click()
    visitor.wait_for_the_end()
    visitor.page.get_by_role("button", name="New chat").click()
    visitor.ask("Hello")
    assert [body["messages"] for body in visitor.bodies[1:]] == [visitor.bodies[1]["messages"]] * 3
    assert visitor.page.locator(".turn").count() == 1


@pytest.mark.full  # The test above shows what the page sends, and tests/stack what a model makes of it.
def test_a_pasted_picture_reaches_the_model(visit, tmp_path):
    with Stack(tiny_media_checkpoint(tmp_path, "idefics3")) as stack:

        def answer(colour):
            content = [image_part(square(colour)), {"type": "text", "text": "Colour?"}]
            body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 24}
            return stack.request("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]

        visitor = visit(stack.url)
        visitor.set(temperature=0, max_tokens=24)
        visitor.hand_over("paste", "red.png", "image/png", square("red"))
        expect(visitor.page.get_by_alt_text("red.png")).to_be_visible()
        visitor.ask("Colour?")
        expect(visitor.turn.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 64)
        assert visitor.copied_by("Copy") == answer("red") != answer("blue")


def test_a_phone_needs_no_sideways_scrolling_and_the_tabs_work_by_keyboard(visit, stack):
    visitor = visit(stack.url, viewport={"width": 340, "height": 640}, color_scheme="dark")
    visitor.give_key(KEY)
    page = visitor.page
    overflow = "[document.documentElement, scroller, pipeline].map(each => each.scrollWidth - each.clientWidth)"
    page.get_by_role("button", name="Settings").click()
    visitor.set(max_tokens=2)
    visitor.ask("w" * 80)
    assert page.evaluate(overflow) == [0, 0, 0]
    page.get_by_role("tab", name="Chat").press("ArrowRight")
    expect(page.locator(".replica:visible")).to_have_count(5)
    assert page.evaluate(overflow) == [0, 0, 0]


@pytest.mark.full
def test_an_answer_goes_on_after_the_apis_death_with_nothing_missing_or_doubled(visitor, stack):
    visitor.extra_fields = ENDLESS | {"max_tokens": 80}
    visitor.send("Tell a long story.")
    wait_for_tokens(visitor, 3)
    os.kill(replicas(stack, "api")[0]["pid"], signal.SIGKILL)
    visitor.wait_for_the_end()
    first, again = visitor.bodies
    body = first | visitor.extra_fields | {"stream": False, "stream_options": None}
    undisturbed = stack.request("/v1/chat/completions", body, WITH_KEY)[1]["choices"][0]["message"]["content"]
    assert first == again and tokens_shown(visitor) == 80 and visitor.copied_by("Copy") == undisturbed


def test_a_killed_engine_shows_in_the_pipeline_while_the_answer_goes_on(visitor, stack):
    page = visitor.page
    expect(page.locator("#health")).to_have_text("Ready")
    visitor.extra_fields = ENDLESS
    visitor.set(temperature=0)
    visitor.send("Tell a long story.")
    page.get_by_role("tab", name="Pipeline").click()
    wait_for_tokens(visitor, 3)
    (victim,) = wait_for(lambda: [each for each in replicas(stack, "engine") if each["running"]], "a busy engine")
    os.kill(victim["pid"], signal.SIGKILL)

    expect(page.locator("#events")).to_contain_text(f"engine {victim['name']} went down")
    expect(page.locator(".plot", has_text="Resumes").locator(".value")).to_have_text("1in all")
    expect(page.locator(".plot", has_text="first token").locator(".value")).to_have_text(re.compile(r"\dms"))
    wait_for_tokens(visitor, tokens_shown(visitor) + 5)
    page.keyboard.press("Escape")
    visitor.wait_for_the_end()
    body = visitor.bodies[0] | ENDLESS | {"stream": False, "stream_options": None, "max_tokens": tokens_shown(visitor)}
    undisturbed = stack.request("/v1/chat/completions", body, WITH_KEY)[1]["choices"][0]["message"]["content"]
    page.get_by_role("tab", name="Chat").click()
    assert visitor.copied_by("Copy") == undisturbed
