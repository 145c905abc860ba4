"""Pictures through all four services, with default flags and a proxy, on tiny random models.

Two requests are the same if their prompts have the same length and their answers the same logprobs.
"""

import asyncio
import base64
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image, ImageDraw

from tests.support.families import case_params
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import asking, image_part, photo, saved, square
from tests.support.media_servers import NO_PROXIES, Origin, Proxy, without_test_names
from tests.support.stack import Stack, wait_for
from tests.support.streams import Streams

FAR = "http://pictures.test"  # Only the proxy knows this name.
PNG = saved(photo(96, 48))
FAMILIES = ["qwen2_vl", "mllama", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "mistral3"]


@pytest.fixture(scope="module")
def origin():
    with Origin() as origin:
        origin.serve("a.png", PNG)
        origin.serve("page.png", b"<html>Sign in</html>")
        origin.serve("half.png", PNG[: len(PNG) // 2])
        yield origin


@pytest.fixture(scope="module")
def proxy(origin):
    with Proxy(origin) as proxy:
        yield proxy


@pytest.fixture(scope="module", params=case_params(FAMILIES, quick=["qwen2_vl"]))
def stack(request, tmp_path_factory, proxy):
    model = tiny_media_checkpoint(tmp_path_factory.mktemp("model"), request.param)
    variables = NO_PROXIES | without_test_names(tmp_path_factory.mktemp("site"))
    with Stack(model, env=variables | {"HTTP_PROXY": f"127.0.0.1:{proxy.port}"}) as stack:
        yield stack


def reading(stack, *pictures, **more):
    messages = asking(*map(image_part, pictures), "What is this, and what is it for?")
    answer = stack.client().chat.completions.create(
        model=stack.model,
        messages=messages,
        max_tokens=2,
        temperature=0,
        logprobs=True,
        top_logprobs=3,
        extra_body=more,
    )
    logprobs = [each.logprob for token in answer.choices[0].logprobs.content for each in token.top_logprobs]
    return answer.usage.prompt_tokens, logprobs


def test_a_2560_pixel_photo_arrives_through_the_proxy(stack, origin, proxy):
    origin.serve("photo.jpg", content := saved(photo(2560, 1707), "JPEG"))
    assert reading(stack, f"{FAR}/photo.jpg") == reading(stack, content) != reading(stack, PNG)
    assert proxy.requests[-1][1] == f"{FAR}/photo.jpg"


def test_a_picture_is_read_as_a_viewer_shows_it(stack):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(photo(96, 48), "JPEG", exif=exif)
    disc, on_white = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    for picture in (disc, on_white):
        ImageDraw.Draw(picture).ellipse((8, 8, 56, 56), "black")
    frames = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")]
    for given, plain in (
        (sideways, saved(Image.open(io.BytesIO(sideways)).transpose(Image.Transpose.ROTATE_270))),
        (saved(disc), saved(on_white)),
        (saved(Image.new("I;16", (64, 64), 32896)), square((128, 128, 128))),
        (saved(photo(96, 48), "WEBP", lossless=True), PNG),
        (saved(frames[0], "GIF", save_all=True, append_images=frames[1:]), square("red")),
    ):
        assert reading(stack, given) == reading(stack, plain)


def test_other_ways_to_the_same_bytes_give_the_same_answer(stack):
    wrapped = base64.encodebytes(PNG).decode().rstrip("=\n")
    urls = [f"data:image/jpg;name=a;BASE64,{wrapped}", wrapped, f"{FAR}/b?to=/a.png", f"{FAR}/a.png?fault=503&times=1"]
    assert [reading(stack, url) for url in urls] == [reading(stack, PNG)] * len(urls)


def test_what_cannot_be_had_is_a_400_that_names_the_part(stack, origin):
    for url, words in (
        (f"{FAR}/missing.png", r"pictures.test while waiting for an answer \(through the proxy .*HTTP 404"),
        (f"{FAR}/page.png", "web page"),
        (f"{FAR}/half.png", "cut short"),
        (f"{FAR}/a.png?fault=loop", "redirects more than"),
        (f"{origin.url}/a.png", "--allow-private-media"),
        ("data:image/png;base64", "no comma"),
        (f"file://{stack.model}/config.json", "--allowed-local-media-path"),
    ):
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            reading(stack, PNG, url)
        assert caught.value.param == "messages[0].content[1]"


def test_the_cache_tells_pictures_apart_by_their_content(stack, origin):
    readings = []
    for colour in ("red", "blue"):
        origin.serve("changing.png", square(colour))
        readings.append(reading(stack, f"{FAR}/changing.png"))
        assert readings[-1] == reading(stack, square(colour), cache_salt=colour)
    assert readings[0] != readings[1]


def test_a_typed_placeholder_is_text_with_or_without_a_picture(stack):
    for parts in (["<|image|><|image_pad|>"], ["<|image|><|image_pad|>", image_part(PNG)]):
        answer = stack.client().chat.completions.create(model=stack.model, messages=asking(*parts), max_tokens=1)
        assert answer.usage.completion_tokens == 1


@pytest.mark.parametrize("stack", ["qwen2_vl"], indirect=True)  # TGI's prompt is written in its template.
def test_every_dialect_gives_chats_answer(stack):
    def post(path, key, *content):
        body = {key: [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
        status, answer = stack.request(path, body)
        assert status == 200, answer
        return answer

    data = base64.b64encode(PNG).decode()
    url, words = f"data:image/png;base64,{data}", {"type": "text", "text": "What?"}
    chat = post("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}, words)
    response = post("/v1/responses", "input", {"type": "input_image", "image_url": url}, words)
    message = post("/v1/messages", "messages", {"type": "image", "source": {"type": "base64", "data": data}}, words)
    inputs = f"<|im_start|>user\n![]({url})What?<|im_end|>\nassistant\n"
    _, generated = stack.request("/generate", {"inputs": inputs, "parameters": {"max_new_tokens": 8}})

    texts = [response["output"][0]["content"][0]["text"], message["content"][0]["text"], generated["generated_text"]]
    assert texts == [chat["choices"][0]["message"]["content"]] * 3
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


@pytest.mark.full
@pytest.mark.parametrize("stack", ["gemma4"], indirect=True)
def test_media_that_only_the_checkpoint_could_read_is_refused_with_the_reason(stack):
    assert "Baton reads no audio or video with Gemma 4" in stack.log
    sound = {"type": "audio_url", "audio_url": {"url": f"{FAR}/a.wav"}}
    video = {"type": "video_url", "video_url": {"url": f"{FAR}/a.mp4"}}
    for part, words in ((sound, "a tower for audio input, which Baton does not implement"), (video, "no video")):
        with pytest.raises(openai.BadRequestError, match=words):
            stack.client().chat.completions.create(model=stack.model, messages=asking(part, "What is it?"))


def test_killing_preprocess_during_a_download_changes_nothing(stack, origin):
    target = f"/a.png?fault=stall&times=1&for={stack.port}"
    with ThreadPoolExecutor() as threads:
        disturbed = threads.submit(reading, stack, FAR + target)
        wait_for(lambda: origin.asked[target], "the download")
        os.kill(stack.replicas("preprocess")[0]["pid"], signal.SIGKILL)
    assert disturbed.result() == reading(stack, PNG) and origin.asked[target] == 2


async def test_killing_the_engine_in_mid_answer_changes_nothing_though_the_url_has_moved_on(stack, origin):
    def about(picture):
        messages = asking(image_part(picture), "and", image_part(square("red")), "differ how?")
        fields = {"max_tokens": 600, "seed": 7, "logprobs": True, "extra_body": {"ignore_eos": True}}
        return [{"messages": messages} | fields]

    origin.serve("once.png", PNG)
    victim, resumes = stack.replicas("engine")[0]["pid"], stack.replicas("api")[0]["resumes"]
    streams = Streams(stack, about(f"{FAR}/once.png"))
    await streams.flow(chunks=3)
    origin.serve("once.png", square("blue"))
    os.kill(victim, signal.SIGKILL)
    disturbed = await streams
    assert disturbed == await Streams(stack, about(PNG)) and disturbed[0].usage[1] == 600
    assert (await asyncio.to_thread(stack.replicas, "api"))[0]["resumes"] > resumes
