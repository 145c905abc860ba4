"""`baton bench`: its table, its JSON and its refusals."""

import json
import subprocess

from baton_cli.bench.load import Figures, chosen_workloads, over_runs
from baton_shared.settings.client import BenchSettings
from tests.support.ports import free_port
from tests.support.stack import BATON, clean_environment

SMALL = ["--requests", "6", "--input-tokens", "20", "--output-tokens", "9", "--max-token-id", "300"]


def bench(*arguments):
    return subprocess.run(
        [*BATON, "bench", *map(str, arguments)], env=clean_environment(), capture_output=True, text=True
    )


def test_two_servers_are_compared_in_a_table_and_in_json(tiny_stack, tmp_path):
    def generated():
        return tiny_stack.replicas("api")[0]["generated_tokens"]

    before, urls = generated(), [f"{tiny_stack.url}/v1/", f"localhost:{tiny_stack.port}"]
    ended = bench(*urls, *SMALL, "--request-rate", 100, "--runs", 2, "--json", tmp_path / "out.json")
    assert ended.returncode == 0 and "tokens/s" in ended.stdout and "1.00" in ended.stdout
    assert f"127.0.0.1:{tiny_stack.port}" in ended.stdout  # on one line of a narrow terminal
    results = json.loads((tmp_path / "out.json").read_text())
    assert [(x["workload"], len(x["runs"]), x["failed"]) for x in results] == [("custom", 2, 0)] * 2
    assert all(0 < x["first_token_p50_ms"] <= x["first_token_p99_ms"] and x["tokens_per_s"] > 0 for x in results)
    assert generated() - before == 2 * (2 * 8 + 2 * 6 * 9)  # a warm-up and two runs on each


def test_a_failure_in_one_run_of_three_is_not_lost_in_the_medians():
    runs = [Figures(*[rate] * 6, failed) for rate, failed in ((1, 0), (9, 4), (2, 0))]
    assert over_runs(runs) == Figures(*[2] * 6, failed=4)


def test_what_stops_a_benchmark_is_said_in_a_sentence(tiny_stack, tmp_path):
    (earlier := tmp_path / "out.json").write_text("[]")
    assert "Is the server running?" in bench(f"127.0.0.1:{free_port()}", "--json", earlier).stderr
    assert earlier.read_text() == "[]"
    assert "choose from solo, chat, long, prefix" in bench(tiny_stack.url, "--workloads", "chats").stderr
    assert "HTTP 400" in bench(tiny_stack.url, "--workloads", "solo").stderr  # its ids are beyond the tiny vocabulary


def test_flags_change_the_short_form_of_a_workload():
    (long,) = chosen_workloads(BenchSettings(workloads=("long",), short=True, input_tokens=500)).values()
    assert (long.clients, long.input_tokens, long.output_tokens) == (1, 500, 32)
