"""The command line takes what vLLM's and TGI's launch scripts say, and passes over nothing in silence."""

import json
from pathlib import Path

import pytest

from baton_cli import foreign_flags
from baton_cli.commands import COMMANDS
from baton_cli.flags import CommandFlags, parse
from baton_shared.errors import StartupError
from baton_shared.settings.declare import read


def launch(line, **environment):
    """(every setting by name, the notices)."""
    invocation = parse(line.split() if isinstance(line, str) else line, environment)
    groups = COMMANDS[invocation.command].groups
    values = {k: v for group in groups for k, v in vars(read(group, environment | invocation.variables)).items()}
    return values, invocation.notices


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--max_model_len=512", "max_model_len", 512),
        ("--max-model-len 32k", "max_model_len", 32_000),
        ("--max-model-len 32K", "max_model_len", 32_768),
        ("--max-num-batched-tokens 256", "max_num_batched_tokens", 256),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--enable_prefix_caching False", "enable_prefix_caching", False),
        ("--max-lora-rank 16", "max_lora_rank", 16),
        ("--max-loras 2", "max_loras", 2),
        ("--download-dir /models", "download_dir", "/models"),
        ("--reasoning-parser qwen3", "reasoning_parser", "qwen3"),
        ("--no-enable-log-requests", "disable_log_requests", True),
        ("-q int8", "quantization", "int8"),
        ("-dp 2", "engines", 2),
        ("-tp 2", "tensor_parallel_size", 2),
        ("--num-shard 2", "tensor_parallel_size", 2),
        ("-pp 2", "pipeline_parallel_size", 2),
        ("--limit-mm-per-prompt image=2,audio=0", "limit_mm_per_prompt", {"image": 2, "audio": 0}),
        ("--language-model-only", "limit_mm_per_prompt", {"image": 0, "audio": 0}),
        ("--no-language-model-only", "limit_mm_per_prompt", None),
        ('--allowed-origins ["https://a.example"]', "allowed_origins", ("https://a.example",)),
        ('--hf-overrides {"a":1} --hf-overrides.b.c_d 2', "hf_overrides", {"a": 1, "b": {"c_d": 2}}),
        ('--rope-theta 5 --hf-overrides {"a":1}', "hf_overrides", {"rope_theta": 5, "a": 1}),
        ('--speculative-config {"method":"ngram","num_speculative_tokens":3}', "speculative_ngram", 3),
        ("--max-total-tokens 4096", "max_model_len", 4096),
        ("--max-input-length 2048", "max_input_tokens", 2048),
        ("--validation-workers 3", "preprocessors", 3),
        ("--json-output", "log_format", "json"),
        ("--lora-adapters org/a,b=/b", "lora_modules", ("org/a=org/a", "b=/b")),
        ("--rope-factor 2", "hf_overrides", {"rope_scaling": {"type": "linear", "factor": 2}}),
    ],
)
def test_another_servers_spelling_reaches_the_setting(flags, name, value):
    values, notices = launch(f"serve m {flags}")
    assert (values[name], notices) == (value, [])


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-auto-tool-choice",
        "--enable-chunked-prefill",
        "--no-enable-chunked-prefill",
        "--enable-lora",
        "--disable-sliding-window",
        "--hf-token --enforce-eager",
        "--seed 0",
        "--disable-frontend-multiprocessing",
        "--trust_remote_code",
        "--multi-step-stream-outputs False",
        "--max-waiting-tokens 7",
        "--task generate",
        "-O3",
        "--quantize eetq",
    ],
)
def test_a_flag_with_no_meaning_here_gets_one_line_and_leaves_the_model_alone(flags):
    values, notices = launch(f"serve {flags} m")
    assert values["model"] == "m"
    assert len(notices) == 1
    assert "\n" not in notices[0]


@pytest.mark.parametrize("flags", ["--middleware auth.Check", "--task embed", "--root-path /llm", "--ngrok"])
def test_a_flag_that_would_change_what_is_served_is_refused(flags):
    with pytest.raises(StartupError, match=f"{flags.split()[0]} .*is not supported"):
        launch(f"serve m {flags}")


def test_every_variable_and_value_in_the_tables_belongs_to_a_flag():
    flags = CommandFlags("serve", [])
    for variable in (foreign_flags.TGI_VARIABLES + foreign_flags.COMMON_TGI_VARIABLES).split():
        assert "--" + variable.lower().replace("_", "-") in flags.known
    assert foreign_flags.VALUES.keys() <= flags.settings.keys()


@pytest.mark.parametrize(
    ("typed", "nearest"), [("--max-model-length", "--max-model-len"), ("--trust-remote", "--trust-remote-code")]
)
def test_an_unknown_flag_suggests_the_nearest(typed, nearest):
    with pytest.raises(StartupError, match=f"Did you mean {nearest}\\?"):
        launch(f"serve m {typed} 5")


@pytest.mark.parametrize(("line", "environment"), [("--model m", {}), ("--model-id m", {}), ("", {"MODEL_ID": "m"})])
def test_flags_with_no_command_mean_serve(line, environment):
    assert parse(line.split(), environment).command == "serve"
    assert launch(line, **environment)[0]["model"] == "m"


def test_tgis_variables_count_unless_something_of_batons_says_otherwise():
    environment = {"MAX_TOTAL_TOKENS": "100", "MAX_BATCH_SIZE": "4", "MAX_CONCURRENT_REQUESTS": "9"}
    values, _ = launch("serve m --max-num-seqs 5", BATON_MAX_CONCURRENT_REQUESTS="7", **environment)
    assert (values["max_model_len"], values["max_num_seqs"], values["max_concurrent_requests"]) == (100, 5, 7)


def test_variables_that_other_programs_use_count_only_in_a_tgi_launch():
    assert launch("serve m", REVISION="abc")[0]["revision"] is None
    values, notices = launch("--model-id m", REVISION="abc", API_KEY="hunter2", HOSTNAME="a-container")
    assert (values["revision"], values["api_key"], values["host"]) == ("abc", ("hunter2",), "127.0.0.1")
    assert "hunter2" not in str(notices)
    assert parse(["--model-id", "m"], {"API_KEY": "hunter2"}).variables["API_KEY"] == ""


def test_a_config_file_gives_way_to_flags(tmp_path):
    path = tmp_path / "config.yaml"
    entries = {"model": "m", "port": 1, "max_num_seqs": 3, "enforce-eager": True, "served-model-name": ["a", "b"]}
    path.write_text(json.dumps(entries))
    values, _ = launch(["serve", "--config", str(path), "--port", "2"])
    expected = {"model": "m", "port": 2, "max_num_seqs": 3, "enforce_eager": True, "served_model_name": ("a", "b")}
    assert {name: values[name] for name in expected} == expected


def test_a_hub_token_becomes_its_variable_and_a_typed_one_wins(tmp_path):
    (config := tmp_path / "config.yaml").write_text("hf-token: from-file")
    line = ["serve", "m", "--config", str(config)]
    assert parse(line, {"HF_TOKEN": "inherited"}).variables["HF_TOKEN"] == "from-file"
    typed = parse([*line, "--hf_token=typed"], {})
    assert (typed.variables["HF_TOKEN"], typed.shows_secret, typed.notices) == ("typed", True, [])


@pytest.mark.parametrize("flags", ["--api-keys hunter2", "--api-keys=hunter2", "--api-key=my hunter2", "--config"])
def test_no_refusal_quotes_a_key(flags, tmp_path):
    (tmp_path / "broken.yaml").write_text("api-key: 'hunter2")
    with pytest.raises(StartupError) as refusal:
        launch(f"serve m {flags} {tmp_path / 'broken.yaml' if flags == '--config' else ''}")
    assert "hunter2" not in str(refusal.value)


def test_the_manual_lists_every_flag_of_the_tables():
    manual = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    flags = " ".join([*foreign_flags.SWITCHES, *foreign_flags.VALUED]).split()
    assert [flag for flag in flags if f"`{flag}`" not in manual] == []
