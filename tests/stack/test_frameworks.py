"""LangChain and lm-evaluation-harness work against a real model. Each is installed in an environment of its own."""

import json

import pytest

from tests.support.side_venv import run_beside

pytestmark = pytest.mark.full

TOOL_LOOP = """
import json, sys
from typing import Literal
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_openai import ChatOpenAI

def get_weather(city: Literal["Oslo", "Lima"]) -> str:
    "Give a city's weather."
    return f"It is 17 degrees in {city}."

@wrap_model_call
def call_first(request, handler):  # So small a model does not think of a tool by itself.
    return handler(request.override(tool_choice="get_weather" if len(request.messages) == 1 else "none"))

url, name = sys.argv[1:]
for options in ({}, {"streaming": True}, {"use_responses_api": True}):
    model = ChatOpenAI(base_url=url, api_key="unused", model=name, temperature=0, max_tokens=48, **options)
    agent = create_agent(model, [get_weather], middleware=[call_first])
    messages = agent.invoke({"messages": [("user", "What is the weather in Oslo?")]})["messages"]
    print(json.dumps([[message.type, message.text] for message in messages]))
"""


def test_a_langchain_agent_calls_a_tool_and_answers_from_its_result(smol_stack):
    output = run_beside("langchain", "-c", TOOL_LOOP, f"{smol_stack.url}/v1", smol_stack.model)
    whole, streamed, through_responses = map(json.loads, output.splitlines())
    assert whole == streamed == through_responses
    assert [kind for kind, _ in whole] == ["human", "ai", "tool", "ai"]
    assert "17" in whole[-1][1]


FACTS = {
    "The capital of France is": " Paris",
    "Two plus two equals": " four",
    "The opposite of hot is": " cold",
    "Bees make": " honey",
    "The day after Monday is": " Tuesday",
    "The largest planet is": " Jupiter",
    "A baby cat is called a": " kitten",
    "The chemical symbol for tungsten is": " W",
}
KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False, "temperature": 0},
    },
}
HARNESS = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

for model, arguments in json.loads(sys.argv[1]).items():
    tasks = TaskManager(include_path=".", include_defaults=False)
    run = simple_evaluate(model, arguments, ["choose", "write"], device="cpu", task_manager=tasks, bootstrap_iters=0)
    answers = {task: [each["filtered_resps"] for each in samples] for task, samples in run["samples"].items()}
    json.dump({"scores": run["results"], **answers}, open(model + ".json", "w"))
"""


def test_lm_evaluation_harness_scores_as_its_hf_back_end_does(smol_stack, tmp_path):
    answers = list(FACTS.values())
    rows = [
        {
            "question": question,
            "answer": answer,
            "choices": [answer, answers[index - 1], answers[index - 3]],
            "label": 0,
        }
        for index, (question, answer) in enumerate(FACTS.items())
    ]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, kind in KINDS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}, "test_split": "test"}
        task = {"task": name, "doc_to_text": "question", "target_delimiter": ""} | data | kind
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    back_ends = {
        "local-completions": {"model": smol_stack.model, "base_url": f"{smol_stack.url}/v1/completions"},
        "hf": {"pretrained": smol_stack.model, "dtype": "float32"},
    }
    offline = {
        "HF_DATASETS_OFFLINE": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_DATASETS_CACHE": str(tmp_path / "cache"),
    }
    run_beside("lm-eval", "-c", HARNESS, json.dumps(back_ends), cwd=tmp_path, **offline)
    ours, theirs = (json.loads((tmp_path / f"{name}.json").read_text()) for name in back_ends)
    assert (ours["scores"], ours["write"]) == (theirs["scores"], theirs["write"])
    likelihoods = [[value for row in run["choose"] for value, _ in row] for run in (ours, theirs)]
    print(ours["scores"], "largest gap:", max(abs(a - b) for a, b in zip(*likelihoods, strict=True)))
    assert likelihoods[0] == pytest.approx(likelihoods[1], abs=0.02)
