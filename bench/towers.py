"""Measures a picture against llama.cpp, and speech against faster-whisper, in alternating runs.

    python -m bench.towers picture PEER_URL [--model MODEL] [flags for Baton]
    python -m bench.towers speech [flags for Baton]

`picture` times the first token after a photo of 9 tiles. The peer must already serve SmolVLM-256M-Instruct. `speech`
needs espeak-ng, and transcribes 150 s with whisper-base in int8. It installs faster-whisper beside the checkout.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import openai
from huggingface_hub import snapshot_download

from baton_shared.machine import usable_cores
from tests.support.media_files import RATE, asking, image_part, photo, recorded, saved, speech
from tests.support.processor_folders import SMOLVLM
from tests.support.side_venv import run_beside
from tests.support.stack import Stack

WHISPER = "openai/whisper-base"
SECONDS, PAUSE_SECONDS = 150, 1
# No phrase comes twice, since faster-whisper shows the model the text of the window before, and Baton does not.
STORY = """
The old farmer walked to the market early in the morning. His daughter stayed at home to feed the horses.
It had rained all night, and the road was full of water. A yellow bus passed him near the bridge.
He was carrying a basket of eggs and some fresh butter. By the time he arrived, most people had already gone.
Only the baker was still standing behind her table. She asked him why he had come so late.
He told her that a tree had fallen across the path. They talked for a while about the price of wheat.
Then a young woman with a red coat bought everything he had. She said that she was opening a small hotel by the lake.
Her first guests would be there on Friday evening. The kitchen was not finished, and the cook had a bad cold.
The farmer promised to bring milk and cheese every week. On his way back he stopped at the post office.
There was a letter from his brother, who lives in the city. It said that the whole family would visit in the summer.
The children wanted to learn how to ride and how to swim. He read it twice and put it in his pocket.
When he reached the house, dinner was nearly ready. The dog was asleep in front of the fire.
Outside, the wind began to blow from the north. Nobody could remember a colder spring than this one.
Next morning the fields were covered with snow. The school was closed, and the trains did not run.
All the neighbors came together to clear the street. Someone made hot soup, and someone else played the piano.
In the afternoon the sun finally came out again. Within three days the garden was green once more.
The new hotel opened exactly as planned. Every room was taken until the end of September.
"""
# It prints the seconds and the text of its second transcription.
FASTER_WHISPER = """
import json, sys, time
from pathlib import Path
import numpy
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

original, folder, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
if not (folder / "model").exists():
    TransformersConverter(original, copy_files=["tokenizer.json"]).convert(str(folder / "model"), quantization="int8")
model = WhisperModel(str(folder / "model"), device="cpu", compute_type="int8", cpu_threads=threads)
samples = numpy.load(folder / "speech.npy")
for heard in (samples[:80_000], samples):
    start = time.perf_counter()
    text = "".join(each.text for each in model.transcribe(heard, language="en", beam_size=1, temperature=0)[0])
print(json.dumps([time.perf_counter() - start, text]))
"""


def report(pairs, **others):
    """`pairs` has (Baton's seconds, the peer's) for each run."""
    ours, theirs = (round(statistics.median(each), 2) for each in zip(*pairs, strict=True))
    ratios = [round(peer / own, 2) for own, peer in pairs]
    figures = {"baton_s": ours, "peer_s": theirs, "times_as_fast": statistics.median(ratios), "runs": ratios}
    print(json.dumps(figures | others), flush=True)


def first_token(client, model, image):
    """(seconds, prompt tokens)."""
    messages = asking(image_part(saved(image, "JPEG")), "Describe this picture.")
    start = time.perf_counter()
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=1)
    return time.perf_counter() - start, reply.usage.prompt_tokens


def picture(options, flags):
    with Stack(options.model or SMOLVLM, *flags) as stack:
        clients = stack.client(), openai.OpenAI(base_url=f"{options.peer_url}/v1", api_key="none")
        # Every picture is new, so that neither server finds it in a cache. The first, of 5 tiles, warms up.
        runs = [
            [first_token(client, stack.model, photo(2048, 1024 if seed else 512, seed)) for client in clients]
            for seed in range(1 + options.runs)
        ][1:]
    report([(ours[0], theirs[0]) for ours, theirs in runs], prompt_tokens=[tokens for _, tokens in runs[0]])


def spoken():
    """(text, samples): as many sentences as fit, each with a pause after it."""
    sentences, samples, length = [], np.zeros(SECONDS * RATE, np.float32), 0
    for sentence in re.findall(r"\w[^.]*\.", STORY):
        if length + len(sound := speech(sentence)) > len(samples):
            break
        sentences.append(sentence)
        samples[length : length + len(sound)] = sound
        length += len(sound) + PAUSE_SECONDS * RATE
    return " ".join(sentences), samples


def wrong_words(said, heard):
    matcher = SequenceMatcher(None, *(re.findall(r"\w+", each.lower()) for each in (said, heard)), autojunk=False)
    return sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in matcher.get_opcodes() if kind != "equal")


def transcribe(stack, samples):
    file = "speech.wav", recorded(samples)
    start = time.perf_counter()
    text = stack.client().audio.transcriptions.create(model=stack.model, file=file, language="en", temperature=0).text
    return time.perf_counter() - start, text


def transcription(options, flags):
    (said, samples), runs = spoken(), []
    original = snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with Stack(WHISPER, "--quantization", "int8", *flags) as stack, tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "speech.npy"), samples)
        transcribe(stack, samples[: 5 * RATE])
        for run in range(options.runs):
            ours = transcribe(stack, samples * (1 - run / 1000))  # Other samples are not found in the cache.
            printed = run_beside("faster-whisper", "-c", FASTER_WHISPER, original, folder, usable_cores())
            runs.append((ours, json.loads(printed.splitlines()[-1])))
    wrong = [max(wrong_words(said, text) for _, text in side) for side in zip(*runs, strict=True)]
    report([(ours[0], theirs[0]) for ours, theirs in runs], words=len(said.split()), wrong_words=wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["picture", "speech"])
    parser.add_argument("peer_url", nargs="?")
    parser.add_argument("--model", help="what Baton serves for `picture`, such as the peer's GGUF file")
    parser.add_argument("--runs", type=int, default=3)
    options, flags = parser.parse_known_args()
    if options.part == "picture" and not options.peer_url:
        parser.error("`picture` needs the peer's URL")
    {"picture": picture, "speech": transcription}[options.part](options, ["--log-level", "error", *flags])
