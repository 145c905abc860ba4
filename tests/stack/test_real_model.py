"""The real SmolLM2, through all four services and the official client, against transformers in float32."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.schemas import TEXT, WHOLE

PARAGRAPH = (
    "The ferry left at {hour} in the morning, with {count} crates of pears and a piano on board. Nobody on the island"
    " had ordered a piano, so the harbour master wrote to the mainland, and while he waited the children learned to"
    " play it. def total(crates): return sum(crate.weight for crate in crates) / {count}. Größe ist nicht alles. "
)


def test_every_one_of_600_prompt_logprobs_matches(smol_stack):
    text = "".join(PARAGRAPH.format(hour=hour, count=37 * hour) for hour in range(1, 9))
    ids = AutoTokenizer.from_pretrained(SMOL).encode(text)[:601]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(1)[torch.arange(600), ids[1:]]
    answer = smol_stack.client().completions.create(model=SMOL, prompt=ids, echo=True, logprobs=0, max_tokens=0)
    assert (torch.tensor(answer.choices[0].logprobs.token_logprobs[1:]) - expected).abs().max() < 0.05


def test_a_chats_prompt_ids_equal_the_templates(smol_stack):
    messages = [{"role": "user", "content": "Hi 🦊"}, {"role": "assistant", "content": "Hello."}]
    messages.append({"role": "user", "content": "  What is 12 + 30?\n"})
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    assert smol_stack.request("/tokenize", {"messages": messages})[1]["tokens"] == expected
    answer = smol_stack.client().chat.completions.create(model=SMOL, messages=messages, max_tokens=1)
    assert answer.usage.prompt_tokens == len(expected)


LINES = {"path": "a.py", "start_line": 10, "end_line": 20}


@pytest.mark.parametrize(
    ("question", "schema", "expected"),
    [
        (
            "How many legs has a cat? Answer in JSON.",
            {"properties": {"legs": WHOLE}, "required": ["legs"]},
            {"legs": 4},
        ),
        (
            f"Repeat exactly: {json.dumps(LINES)}",
            {"properties": {"end_line": WHOLE, "path": TEXT, "start_line": WHOLE}, "required": ["path"]},
            LINES,
        ),
    ],
    ids=["no invented keys", "no lost keys"],
)
def test_a_schema_leaves_the_model_the_answer_that_it_means(smol_stack, question, schema, expected):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 60}
    answer = smol_stack.request("/v1/chat/completions", body | {"guided_json": schema | {"type": "object"}})[1]
    assert json.loads(answer["choices"][0]["message"]["content"]) == expected
