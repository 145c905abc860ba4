"""A picture reaches the model as the same prompt in every dialect."""

import base64

from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import photo, saved
from tests.support.stack import Stack

DATA = base64.b64encode(saved(photo(96, 48))).decode()
URL = f"data:image/png;base64,{DATA}"


def test_every_dialect_gives_chats_answer(tmp_path):
    with Stack(tiny_media_checkpoint(tmp_path, "qwen2_vl")) as stack:

        def post(path, key, *content):
            body = {key: [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
            status, answer = stack.request(path, body)
            assert status == 200, answer
            return answer

        words = {"type": "text", "text": "What?"}
        chat = post("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": URL}}, words)
        response = post("/v1/responses", "input", {"type": "input_image", "image_url": URL}, words)
        message = post("/v1/messages", "messages", {"type": "image", "source": {"type": "base64", "data": DATA}}, words)
        inputs = f"<|im_start|>user\n![]({URL})What?<|im_end|>\nassistant\n"
        _, generated = stack.request("/generate", {"inputs": inputs, "parameters": {"max_new_tokens": 8}})

    texts = [response["output"][0]["content"][0]["text"], message["content"][0]["text"], generated["generated_text"]]
    assert texts == [chat["choices"][0]["message"]["content"]] * 3
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
