"""Measures what media costs the requests around it, and a picture against transformers, on the real SmolVLM.

    python -m bench.media [hanging] [picture] [pause] [--longest-edge 2048] [--height 2560]

`hanging` compares text requests alone and beside 50 downloads that hang, in alternating rounds. `picture` asks about a
large photo, and then a second question. `pause` notes the longest pause in a stream while such a photo is encoded.
"""

import argparse
import asyncio
import json
import statistics
import time
from itertools import pairwise

import openai

from tests.support.media_files import asking, image_part, photo, saved
from tests.support.media_servers import NO_PROXIES, Origin
from tests.support.processor_folders import SMOLVLM
from tests.support.stack import Stack

DEADLINE = 3.0  # --media-timeout
DOWNLOADS = 50
ROUNDS = 5
STREAMS = 4
ANSWER_TOKENS = 16
QUESTION = "Describe this picture."


async def arrivals(client, messages, tokens, times=None):
    """The time of the request, and then that of each token."""
    times = [] if times is None else times
    times.append(time.perf_counter())
    fields = {"max_tokens": tokens, "temperature": 0, "logprobs": True, "extra_body": {"ignore_eos": True}}
    async with await client.chat.completions.create(model=SMOLVLM, messages=messages, stream=True, **fields) as stream:
        async for chunk in stream:
            if logprobs := chunk.choices[0].logprobs:
                times += [time.perf_counter()] * len(logprobs.content)
    return times


async def text_load(client, seconds):
    """(median seconds to the first token, tokens a second) of a few clients that ask one thing after another."""
    start, runs = time.perf_counter(), []

    async def keep_asking():
        while time.perf_counter() < start + seconds:
            runs.append(await arrivals(client, asking(f"{time.time_ns()}: tell me a story."), ANSWER_TOKENS))

    await asyncio.gather(*(keep_asking() for _ in range(STREAMS)))
    speed = len(runs) * ANSWER_TOKENS / (time.perf_counter() - start)
    return statistics.median(times[1] - times[0] for times in runs), speed


async def lateness(client, url):
    """How long after the deadline a download that hangs is refused."""
    start = time.perf_counter()
    try:
        await arrivals(client, asking(image_part(url), QUESTION), 1)
    except openai.BadRequestError as error:
        if error.code == "media_timeout":
            return time.perf_counter() - start - DEADLINE
    raise SystemExit("A download that hangs did not end as a timeout.")


async def hanging(client, options):
    alone, beside, late = [], [], []
    with Origin() as origin:
        url = origin.serve("a.png", b"") + "?fault=hang"
        for _ in range(ROUNDS):
            alone.append(await text_load(client, DEADLINE - 1))
            downloads = asyncio.gather(*(lateness(client, url) for _ in range(DOWNLOADS)))
            # This process is their client and their host too, so its own work on them is kept out of the timing.
            while len(origin.requests) < len(late) + DOWNLOADS and not downloads.done():
                await asyncio.sleep(0.01)
            beside.append(await text_load(client, DEADLINE - 1))
            late += await downloads
    (wait, speed), (wait_beside, speed_beside) = (
        map(statistics.median, zip(*it, strict=True)) for it in (alone, beside)
    )
    return {
        "first_token_s": wait,
        "first_token_ratio": wait_beside / wait,
        "tokens_per_s": speed,
        "throughput_ratio": speed_beside / speed,
        "latest_refusal_s": max(late),
    }


def about(image, detail="auto"):
    return asking(image_part(saved(image, "JPEG"), detail), QUESTION)


async def picture(client, options):
    await arrivals(client, about(photo(64, 64), "low"), 1)
    image = photo(2560, options.height)
    messages = about(image)
    first = await arrivals(client, messages, ANSWER_TOKENS)
    second = await arrivals(client, [*messages, {"role": "assistant", "content": "Colours."}, *asking("Which?")], 1)
    peer = await asyncio.to_thread(transformers_seconds, image, options.longest_edge)
    return {
        "picture_s": first[-1] - first[0],
        "transformers_s": peer,
        "picture_ratio": (first[-1] - first[0]) / peer,
        "second_question_s": second[1] - second[0],
        "second_question_sooner": (first[1] - first[0]) / (second[1] - second[0]),
    }


async def pause(client, options):
    tile = await arrivals(client, about(photo(64, 64, seed=1), "low"), 1)
    bystander, messages = [], about(photo(2560, options.height, seed=2))
    stream = asyncio.create_task(arrivals(client, asking("Tell me a story."), 200, bystander))
    while len(bystander) < 3:
        await asyncio.sleep(0.01)
    await arrivals(client, messages, 1)
    stream.cancel()
    longest = max(after - before for before, after in pairwise(bystander[1:]))
    return {"one_tile_s": tile[1] - tile[0], "longest_pause_s": longest}


def transformers_seconds(image, longest_edge):
    """In float32, its faster type on most processors, after a warm-up on one tile."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    for split in (False, True):
        processor = AutoProcessor.from_pretrained(
            SMOLVLM, size={"longest_edge": longest_edge}, do_image_splitting=split
        )
        start = time.perf_counter()
        text = processor.apply_chat_template(asking({"type": "image"}, QUESTION), add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        model.generate(**inputs, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    return time.perf_counter() - start


PARTS = {"hanging": hanging, "picture": picture, "pause": pause}


async def measure(stack, options):
    async with stack.async_client() as client:
        await text_load(client, 0.5)
        for part in options.parts:
            figures = await PARTS[part](client, options)
            print(json.dumps({"part": part} | {name: round(value, 3) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument(
        "--longest-edge", type=int, default=2048, help="the processor's size; the defaults make 17 tiles"
    )
    parser.add_argument("--height", type=int, default=2560, help="of the photo, which is 2560 pixels wide")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    flags = ["--media-timeout", DEADLINE, "--allowed-media-domains", "127.0.0.1", "--log-level", "error"]
    flags += ["--mm-processor-kwargs", json.dumps({"size": {"longest_edge": options.longest_edge}})]
    with Stack(SMOLVLM, *flags, env=NO_PROXIES) as stack:
        asyncio.run(measure(stack, options))
