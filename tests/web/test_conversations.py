"""The web page with several models, across reloads, and when a conversation or the server gets into trouble."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.faulty_stack import FaultyStack
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import square
from tests.support.stack import Stack, wait_for

ENDLESS = {"ignore_eos": True}
ONE_LETTER = {"allowed_token_ids": [75]}  # ASCII, so an answer takes as many tokens when it is sent back


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


@pytest.fixture(scope="module")
def stack(browser, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    models = [
        {"model": str(tiny_model), "name": "text", "max-model-len": 512},
        {"model": str(tiny_media_checkpoint(folder / "seer", "idefics3")), "name": "seer", "keep-alive": 0},
        {"model": str(tiny_model), "name": "slow", "keep-alive": 0, "max-num-batched-tokens": 1, "max-num-seqs": 1},
        {"model": "./missing", "name": "missing"},
    ]
    (folder / "baton.yaml").write_text(json.dumps({"models": models}))
    with FaultyStack([], "--config", folder / "baton.yaml") as stack:
        yield stack


@pytest.fixture
def visitor(visit, stack):
    visitor = visit(stack.url)
    expect(visitor.picker).to_have_value("text")
    visitor.extra_fields = saying("Yes.")
    return visitor


def button(visitor, name):
    return visitor.page.get_by_role("button", name=name, exact=True)


def said(body):
    return [message["content"] for message in body["messages"]]


@pytest.mark.full
def test_the_picker_shows_each_state_and_a_wait_shows_its_progress(visitor, stack):
    options = visitor.picker.locator("option")
    expect(options).to_have_text(["text (loaded)", "seer (not loaded)", "slow (not loaded)", "missing (failed)"])
    visitor.picker.select_option("missing")
    expect(visitor.page.locator("#model-problem")).to_contain_text("./missing is not a folder")
    visitor.picker.select_option("slow")
    with stack.slowed():
        visitor.send("1234 " * 90)
        expect(visitor.turn.locator(".speed")).to_contain_text(re.compile(r"Loading the model · \d+ s"))
        expect(visitor.turn.locator(".speed")).to_contain_text(re.compile(r"Reading the prompt: .* \d+ tokens to go"))
        expect(options.nth(2)).to_have_text("slow (loaded)")
    expect(visitor.answer).to_have_text("Yes.")
    assert visitor.bodies[0]["model"] == "slow"


def test_chats_and_settings_outlast_a_reload_and_a_new_chat_starts_clean(visitor):
    page = visitor.page
    visitor.set(system="Be brief.", seed=3)
    visitor.ask("First")
    visitor.picker.select_option("seer")
    page.reload()
    expect(visitor.answer).to_have_text("Yes.")
    expect(visitor.picker).to_have_value("seer")
    visitor.picker.select_option("text")
    visitor.ask("Second")
    assert said(visitor.bodies[1]) == ["Be brief.", "First", "Yes.", "Second"] and visitor.bodies[1]["seed"] == 3

    page.get_by_role("tab", name="Pipeline").click()
    page.go_back()
    expect(page.get_by_role("tab", name="Chat")).to_have_attribute("aria-selected", "true")
    visitor.hand_over("paste", "red.png", "image/png", square("red"))
    expect(page.locator("#attachments li")).to_have_count(1)
    button(visitor, "New chat").click()
    expect(page.locator("#attachments li, .turn")).to_have_count(0)
    visitor.ask("Other")
    page.get_by_label("Saved chats").select_option(label="First")
    expect(page.locator(".question")).to_have_text(["First", "Second"])
    button(visitor, "Delete this chat").click()
    expect(page.get_by_label("Saved chats").locator("option")).to_have_text(["A new one", "Other"])


def test_a_full_conversation_offers_to_drop_its_oldest_turns_and_a_message_too_long_comes_back(visitor):
    visitor.ask("One")
    visitor.ask("1234 " * 60)
    visitor.extra_fields = ENDLESS | ONE_LETTER
    visitor.set(max_tokens=3)
    visitor.ask("Two")
    expect(visitor.turn.locator(".speed")).to_contain_text("reached Max tokens")
    visitor.set(max_tokens="")
    visitor.ask("Three")
    expect(visitor.turn.locator(".speed")).to_contain_text("context is full")
    visitor.extra_fields = saying("Yes.")
    visitor.ask("Hi")
    expect(visitor.turn.get_by_role("alert")).to_contain_text("The conversation is full")
    button(visitor, "Drop the oldest 2 turns").click()
    expect(visitor.answer).to_have_text("Yes.")
    assert said(visitor.bodies[-1])[::2] == ["Two", "Three", "Hi"]
    expect(visitor.page.get_by_text("Left out of the conversation, to make room")).to_have_count(2)

    visitor.page.get_by_label("Message").fill("1234 " * 200 + "5")
    visitor.page.keyboard.press("Enter")
    expect(visitor.page.locator("#composer-problem")).to_contain_text("This message is too long")
    expect(visitor.page.get_by_label("Message")).to_have_value("1234 " * 200 + "5")
    expect(visitor.page.locator(".turn")).to_have_count(5)


def test_a_double_click_sends_once_and_stops_once(visitor, stack):
    page, box = visitor.page, visitor.page.get_by_label("Message")
    visitor.extra_fields = ENDLESS | ONE_LETTER
    with stack.slowed():
        box.fill("Go")
        button(visitor, "Send").dblclick()
        expect(visitor.turn.locator(".speed")).to_contain_text("tokens/s")
        box.fill("A draft")
        button(visitor, "Stop").dblclick(delay=100)
        expect(visitor.turn.locator(".speed")).to_contain_text("stopped")
    expect(box).to_have_value("A draft")
    assert len(visitor.bodies) == page.locator(".turn").count() == 1


def test_a_question_that_is_stopped_before_its_first_token_is_marked_as_left_out(visitor, stack):
    visitor.picker.select_option("slow")
    visitor.send("Never mind")
    visitor.page.keyboard.press("Escape")
    expect(visitor.turn.locator(".left-out")).to_contain_text("Left out of the conversation")
    visitor.picker.select_option("text")
    visitor.ask("Hello")
    assert said(visitor.bodies[-1]) == ["Hello"]
    wait_for(lambda: stack.models()["slow"]["state"] == "unloaded", "the model that nobody waits for to go")


def test_growing_code_is_coloured_and_can_be_copied_and_a_selection_outlasts_the_load(visitor, stack):
    page = visitor.page
    visitor.extra_fields = saying("```python\n" + "if 1 < 2: print('a')\n" * 22 + "```")
    with stack.slowed():
        visitor.send("Code")
        expect(visitor.answer.locator(".hljs-keyword").first).to_have_text("if")
        visitor.answer.get_by_role("button", name="Copy").click(delay=300)  # Several draws pass while it is down.
        expect(visitor.answer.get_by_role("button", name="Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()").startswith("if 1 < 2")
    visitor.wait_for_the_end()

    page.get_by_role("tab", name="Pipeline").click()
    card = page.locator(".replica[data-service=api]")
    card.locator("p.note").select_text()
    before = card.locator("dl").text_content()
    stack.request("/v1/completions", {"prompt": "a", "max_tokens": 3} | ENDLESS)
    expect(card.locator("dl")).not_to_have_text(before)
    assert f"pid {stack.replicas('api')[0]['pid']}" in page.evaluate("getSelection().toString()")


@pytest.mark.full  # It loads a second model twice.
def test_a_file_that_a_model_cannot_take_is_named_and_can_be_left_out(visitor):
    visitor.hand_over("drop", "logo.svg", "image/svg+xml", b"<svg/>")
    expect(visitor.page.locator("#composer-problem")).to_contain_text("logo.svg is a drawing")
    visitor.set(system="Be brief.")
    visitor.picker.select_option("seer")
    visitor.hand_over("drop", "torn.png", "image/png", b"not a picture")
    visitor.hand_over("paste", "red.png", "image/png", square("red"))
    expect(visitor.page.locator("#attachments li")).to_have_count(2)
    visitor.ask("Colour?")
    button(visitor, "Go on without torn.png").click()
    expect(visitor.answer).to_have_text("Yes.")
    assert [part["type"] for part in said(visitor.bodies[-1])[1]] == ["image_url", "text"]
    visitor.page.reload()
    expect(visitor.turn.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 64)
    visitor.picker.select_option("text")
    visitor.ask("Say hi")
    expect(visitor.turn.get_by_role("alert")).to_contain_text("red.png, from an earlier message: ")
    button(visitor, "Go on without red.png").click()
    expect(visitor.answer).to_have_text("Yes.")
    assert said(visitor.bodies[-1]) == ["Be brief.", "Colour?", "Yes.", "Say hi"]


@pytest.mark.parametrize(("width", "height"), [(320, 568), (667, 320)])
def test_a_small_screen_shows_the_conversation_and_send_with_the_settings_open(visit, stack, width, height):
    visitor = visit(stack.url, viewport={"width": width, "height": height}, has_touch=True, is_mobile=True)
    button(visitor, "Settings").click()
    composer, send, turns = (visitor.page.locator(each).bounding_box() for each in ("#composer", "#send", "#scroller"))
    assert send["x"] + send["width"] <= composer["x"] + composer["width"] <= width
    assert send["y"] + send["height"] <= height and turns["height"] > 80
    assert visitor.page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.full
def test_an_outage_shows_as_a_gap_and_one_event_and_costs_no_answer(visit, tiny_model):
    def events():
        return visitor.page.locator("#events .state").all_text_contents()[::-1]

    with Stack(tiny_model) as first:
        visitor = visit(first.url)
        page, visitor.extra_fields = visitor.page, saying("Yes.")
        visitor.ask("Hello")
        expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#health")).to_have_text("Unreachable")
    button(visitor, "Try again").click()
    expect(visitor.turn.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(visitor.answer).to_have_text("Yes.")
    throughput = page.locator(".plot", has_text="Throughput")
    expect(throughput.locator(".value")).to_have_text(re.compile(r"^\D+$"))
    expect(page.locator(".replica .state")).to_have_text(["unknown"] * 4)
    assert events() == ["The server cannot be reached"]

    with Stack(tiny_model, port=first.port) as second:
        expect(page.locator("#health")).to_have_text("Ready")
        assert throughput.locator(".line").get_attribute("d").count("M") == 2
        seen = events()
        assert seen[1] == "The server is back" and len(set(seen)) == len(seen) and "went down" not in str(seen)
        os.kill(pid := second.replicas("api")[0]["pid"], signal.SIGKILL)
        expect(page.locator(".replica[data-service=api]")).not_to_contain_text(f"pid {pid}")
        expect(page.locator(".replica .state")).to_have_text(["ready"] * 4)
        assert events()[len(seen)] in ("The API was restarted", "The server cannot be reached")
        assert "went down" not in str(events())
