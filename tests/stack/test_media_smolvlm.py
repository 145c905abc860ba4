"""The real SmolVLM, through all four services and the official client. A tile takes seconds, so there are few."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.media_files import asking, image_part, saved
from tests.support.media_servers import NO_PROXIES, Origin
from tests.support.processor_folders import SMOLVLM
from tests.support.stack import Stack

QUESTION = "What colour is the circle? Answer with one word."
FLAGS = ["--allowed-media-domains", "127.0.0.1", "--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}']

pytestmark = pytest.mark.full  # test_media_pictures.py covers the same promises with tiny models.


@pytest.fixture(scope="module")
def stack():
    with Stack(SMOLVLM, *FLAGS, env=NO_PROXIES) as stack:
        yield stack


def circle(colour):
    picture = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(picture).ellipse((120, 20, 280, 180), colour)
    return picture


def ask(stack, messages, **fields):
    return stack.client().chat.completions.create(
        model=SMOLVLM, messages=messages, temperature=0, max_tokens=8, **fields
    )


def test_it_names_the_colour_of_whatever_a_url_serves_now(stack):
    with Origin() as origin:
        for colour in ("red", "blue"):
            url = origin.serve("circle.png", saved(circle(colour)))
            assert colour in ask(stack, asking(image_part(url, "low"), QUESTION)).choices[0].message.content.lower()


def test_a_later_turn_reads_none_of_the_pictures_tokens_again(stack):
    messages = asking(image_part(saved(circle("red")), "low"), QUESTION)
    first = ask(stack, messages)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *asking("And the background?")]
    second = ask(stack, messages)
    assert second.usage.prompt_tokens_details.cached_tokens > max(64, first.usage.prompt_tokens - 16)


@pytest.mark.parametrize("detail", ["low", pytest.param("high", marks=pytest.mark.full)])
def test_its_logprobs_match_transformers(stack, detail):
    answer = ask(stack, asking(image_part(saved(circle("red")), detail), QUESTION), logprobs=True, top_logprobs=5)
    processor = AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024}, do_image_splitting=detail != "low")
    text = processor.apply_chat_template(asking({"type": "image"}, QUESTION), add_generation_prompt=True)
    inputs = processor(text=text, images=[circle("red")], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    expected = model.generate(
        **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
    found = [[each.logprob for each in token.top_logprobs] for token in answer.choices[0].logprobs.content]
    assert (torch.tensor(found) - torch.cat(expected.logits).log_softmax(1).topk(5).values).abs().max() < 0.1
