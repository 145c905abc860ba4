"""The command line takes what vLLM's and TGI's launch scripts say, and passes over nothing in silence."""

import json
from pathlib import Path

import pytest

from baton_cli import foreign_flags
from baton_cli.commands import COMMANDS
from baton_cli.flags import CommandFlags, parse
from baton_shared.errors import StartupError
from baton_shared.settings.declare import read, write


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
        ("--kv-cache-memory-bytes 4G", "max_kv_cache_bytes", 4 << 30),
        ("--download-dir /models", "download_dir", "/models"),
        ("--reasoning-parser qwen3", "reasoning_parser", "qwen3"),
        ("--no-enable-log-requests", "disable_log_requests", True),
        ("-q int8", "quantization", "int8"),
        ("--quantization fp8", "quantization", "fp8"),
        ("--generation-config /defaults", "generation_config", "/defaults"),
        ("-dp 2", "engines", 2),
        ("-tp 2", "tensor_parallel_size", 2),
        ("--num-shard 2", "tensor_parallel_size", 2),
        ("-pp 2", "pipeline_parallel_size", 2),
        ("--limit-mm-per-prompt image=2,audio=0", "limit_mm_per_prompt", {"image": 2, "audio": 0}),
        ("--language-model-only", "language_model_only", True),
        ("--no-language-model-only", "language_model_only", False),
        ('--allowed-origins ["https://a.example"]', "allowed_origins", ("https://a.example",)),
        ('--hf-overrides {"a":1} --hf-overrides.b.c_d 2', "hf_overrides", {"a": 1, "b": {"c_d": 2}}),
        ('--rope-theta 5 --hf-overrides {"a":1}', "hf_overrides", {"rope_theta": 5, "a": 1}),
        ('--speculative-config {"method":"ngram","num_speculative_tokens":3}', "speculative_ngram", 3),
        ('--speculative-config {"model":"owner/small","num_speculative_tokens":3}', "speculative_model", "owner/small"),
        ('--speculative-config {"model":"owner/small","num_speculative_tokens":3}', "num_speculative_tokens", 3),
        ("--speculative-model [ngram]", "speculative_ngram", 8),
        ("--no-enable-prefix-caching=false", "enable_prefix_caching", True),
        ("--tokenizer-revision v2", "tokenizer_revision", "v2"),
        ("--task generate", "runner", "generate"),
        ("--task embedding", "convert", "embed"),
        ("--task score", "runner", "pooling"),
        ('--override-pooler-config {"normalize":false}', "pooler_config", {"normalize": False}),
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
        "--enable-tokenizer-info-endpoint",
        "--enable-server-load-tracking",
        "--show-hidden-metrics-for-version 0.7",
        "--skip-tokenizer-init",
        "-O3",
        "--quantize eetq",
        "--quantize gptq",
        "--quantization awq_marlin",
    ],
)
def test_a_flag_with_no_meaning_here_gets_one_line_and_leaves_the_model_alone(flags):
    values, notices = launch(f"serve {flags} m")
    assert values["model"] == "m"
    assert len(notices) == 1
    assert "\n" not in notices[0]


@pytest.mark.parametrize("flags", ["--middleware auth.Check", "--task reward", "--ngrok"])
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


@pytest.mark.parametrize("typed", ["--reuse-port", "--enable-eplb", "--data-parallel-rank", "--export"])
def test_an_unknown_flag_that_is_near_no_other_gets_no_hint(typed):
    with pytest.raises(StartupError, match=f"does not take {typed}. See"):
        launch(f"serve m {typed} 5")


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("chat hello", "Put a question after -q"),
        ("chat --port 1", "address as --url"),
        ("check one two", "one model at a time"),
        ("run llama3.2", "Use `baton serve MODEL`"),
    ],
)
def test_a_newcomers_slip_is_told_the_right_form(typed, advice):
    with pytest.raises(StartupError, match=advice):
        launch(typed)


def test_chat_takes_the_models_name_as_model():
    assert launch("chat --model mine")[0]["model_name"] == "mine"


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("one, two three", ("one", "two", "three")),
        ('["one two"]', ("one two",)),
        ("\ufeffone\r", ("one",)),
        ("\udcff\udcfeone\r\n", ("one",)),
        ("", ()),
    ],
)
def test_keys_are_read_without_what_a_file_leaves_around_them(text, keys):
    assert launch("serve m", BATON_API_KEY=text)[0]["api_key"] == keys


def test_a_cluster_key_is_read_without_its_line_end():
    assert launch("serve m", BATON_CLUSTER_KEY="\ufeff0123456789abcdef\n")[0]["cluster_key"] == "0123456789abcdef"


@pytest.mark.parametrize("text", [" ", ",", " , ", "[]", '["one", ""]', "\ufeff"])
def test_a_value_that_holds_no_key_does_not_open_the_server(text):
    with pytest.raises(StartupError, match="holds no key"):
        launch("serve m", BATON_API_KEY=text)


def test_settings_that_are_written_to_an_environment_read_back_the_same_whatever_it_held():
    flags = ["--served-model-name", "a b", "[c,d]", "--hf-overrides.x", "1e-7", "--no-enable-prefix-caching"]
    flags += ["--shutdown-grace", "0.5", "--max-model-len", "9", "--chat-template", "{{ é }}\n"]
    typed = parse(["serve", "m", *flags], {}).variables
    for group in COMMANDS["serve"].groups:
        environment = {"PORT": "1", "VLLM_API_KEY": "inherited", "BATON_REVISION": "inherited"}
        write(read(group, typed), environment)
        assert read(group, environment) == read(group, typed)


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


def launch_with_config(folder, content):
    (folder / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return launch(["serve", "m", "--config", str(folder / "config.yaml")])[0]


@pytest.mark.parametrize(
    ("content", "name", "value"),
    [
        ("api-key: 01234567", "api_key", ("01234567",)),
        ("api-key: one,two", "api_key", ("one", "two")),
        ('api-key: ["one,two", 007]', "api_key", ("one,two", "007")),
        ("api-key: null", "api_key", ()),
        ("revision: 0123456", "revision", "0123456"),
        ("revision: 2024-13-45", "revision", "2024-13-45"),
        ("revision: no", "revision", "no"),
        ("revision:", "revision", None),
        ("served-model-name: 3.10", "served_model_name", ("3.10",)),
        ("lora-modules: a=/my adapters/a", "lora_modules", ("a=/my adapters/a",)),
        ("no-enable-prefix-caching: true", "enable_prefix_caching", False),
        ("enforce_eager: Yes", "enforce_eager", True),
        ("tp: 2", "tensor_parallel_size", 2),
        ("--max-model-len: 32k", "max_model_len", 32_000),
        ("chat-template: ~/chat.jinja", "chat_template", str(Path.home() / "chat.jinja")),
        ("chat-template: '${x} {{ y }}'", "chat_template", "${x} {{ y }}"),
        ("hf-overrides:\n  a: {b: 1e6, c: [true]}", "hf_overrides", {"a": {"b": 1e6, "c": [True]}}),
        ("# café\r\nport: 7\r\n".encode("utf-16"), "port", 7),
        ("# nothing yet", "port", 8000),
    ],
)
def test_a_config_files_value_means_what_was_typed(tmp_path, content, name, value):
    assert launch_with_config(tmp_path, content)[name] == value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("api-key:", "line 1: api-key is empty"),
        ('port: 1\ncluster_key: ""', "line 2: cluster-key is empty"),
        ("api-key: ${API_KEY}", "not expanded. Remove the line and set BATON_API_KEY"),
        ("hf-token: $HF_TOKEN", "not expanded"),
        ("api-key: hunter2\napi_key: hunter2b", "line 2: api-key is also set in line 1"),
        ("tp: 2\ntensor-parallel-size: 4", "also set in line 1"),
        ("served-model-name: a b", "has a space"),
        ("api-key: my hunter2", "has a space"),
        ("hf-overrides: {a: 2024-13-45}", "in quotes"),
        ("# café\nport: 7".encode("cp1252"), "is not UTF-8 text"),
        ("api-key:\n\t- hunter2", "line 2 has a tab"),
        ("port: 1\napi-key:\u00a0hunter2\nhost: a", "line 2 has a no-break space"),
        ("api-key: *hunter2", "undefined alias, in line 1"),
    ],
)
def test_a_config_file_that_is_unclear_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        launch_with_config(tmp_path, content)
    assert "hunter2" not in str(refusal.value)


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
    manual = (Path(__file__).parents[2] / "docs/start/migrating.md").read_text()
    flags = " ".join([*foreign_flags.SWITCHES, *foreign_flags.VALUED]).split()
    assert [flag for flag in flags if f"`{flag}`" not in manual] == []
