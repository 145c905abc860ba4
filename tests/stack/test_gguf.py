"""`baton check` and `baton serve` need nothing but a GGUF file, and take it from the Hub by its tag."""

import subprocess

from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import WIDE_LLAMA, Kind, converted
from tests.support.groups import random_adapter
from tests.support.hub import Hub
from tests.support.stack import BATON, Stack


def test_a_tagged_repository_is_checked_without_a_download_and_then_served_with_an_adapter(tmp_path):
    original = tiny_checkpoint(tmp_path / "original", **WIDE_LLAMA)
    model, adapter = converted(original), random_adapter(original, tmp_path / "adapter")
    model.quantized([Kind.Q4_K, Kind.Q6_K]).write(tmp_path / "repository" / "tiny-Q4_K_S.gguf")
    model.quantized([Kind.Q8_0]).write(tmp_path / "repository" / "tiny-Q8_0.gguf")
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/tiny-GGUF"], name = tmp_path / "repository", "owner/tiny-GGUF:Q4_K_S"
        checked = subprocess.run(
            [*BATON, "check", name], env=hub.environment, capture_output=True, text=True, check=True
        )
        assert "GGUF, in 23 matrices: 12 Q4_K, 11 Q6_K" in checked.stdout and "it will load here" in checked.stdout
        assert hub.downloads == []

        with Stack(name, "--lora-modules", f"tuned={adapter.path}", env=hub.environment) as stack:
            assert hub.downloads == ["tiny-Q4_K_S.gguf"]
            request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
            plain, tuned = (stack.client().chat.completions.create(model=each, **request) for each in (name, "tuned"))
            assert plain.choices[0].message.content != tuned.choices[0].message.content
            tokens = stack.request("/tokenize", {"messages": request["messages"]})[1]["tokens"]
            assert len(tokens) == plain.usage.prompt_tokens and tokens.count(1) == 2
