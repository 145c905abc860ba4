"""A vLLM user's launch line and a TGI user's both serve, with TLS, a key and a trace collector as they set them."""

import ssl
import subprocess
import urllib.request

import openai
import psutil
import pytest
import trustme

from tests.support.collector import attributes, grpc_collector, http_collector
from tests.support.stack import BATON, Stack, clean_environment, wait_for

VLLM = """--host 127.0.0.1 --gpu-memory-utilization 0.99 --disable-log-requests --max-model-len 4096 --enforce-eager
--multi-step-stream-outputs False --disable-log-stats --max-num-seqs 64 --disable-frontend-multiprocessing"""
TGI = """--max-input-length 2048 --max-total-tokens 4096 --max-batch-prefill-tokens 2048 --max-batch-total-tokens 65536
--max-waiting-tokens 7 --waiting-served-ratio 1.2 --max-concurrent-requests 64"""
KEY, HUB_TOKEN = "sk-not-for-logs", "hf_not_for_logs"
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def vllm(model, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(folder / "key")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert")
    authority.cert_pem.write_to_path(folder / "authority")
    with http_collector() as collector, pytest.MonkeyPatch.context() as patch:
        flags = [*VLLM.split(), "--ssl-keyfile", folder / "key", "--ssl-certfile", folder / "cert"]
        flags += ["--api-key", KEY, "--otlp-traces-endpoint", collector.url, "--served-model-name", "mine"]
        flags += ["--override-generation-config.max_new_tokens", 3, "--log-level", "debug", "--hf-token", HUB_TOKEN]
        stack = Stack(model, *flags, env=PROMPTLY)
        stack.url, stack.collector = stack.url.replace("http:", "https:"), collector
        stack.authority = folder / "authority"
        trust = ssl.create_default_context(cafile=folder / "authority")
        patch.setattr(ssl, "_create_default_https_context", lambda: trust)
        with stack:
            stack.openai = stack.client(api_key=KEY, http_client=openai.DefaultHttpxClient(verify=trust))
            yield stack


@pytest.fixture(scope="module")
def tgi(model):
    with (
        grpc_collector() as collector,
        Stack(f"--model-id={model}", *TGI.split(), env=PROMPTLY | {"OTLP_ENDPOINT": collector.url}) as stack,
    ):
        stack.collector = collector
        yield stack


def test_vllms_line_serves_over_tls_to_those_with_the_key(vllm):
    answer = vllm.openai.chat.completions.create(model="mine", messages=[{"role": "user", "content": "Hi"}], seed=1)
    assert (answer.model, answer.usage.completion_tokens) == ("mine", 3)
    assert vllm.openai.models.list().data[0].max_model_len == 4096
    assert vllm.request("/metrics")[0] == 401
    with pytest.raises(OSError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{vllm.port}/live")
    for flag in ("--multi-step-stream-outputs", "--disable-frontend-multiprocessing"):
        assert vllm.log.count(f"{flag} has no effect") == 1
    assert f"ready at {vllm.url}" in wait_for(lambda: "ready at" in vllm.log and vllm.log, "the ready line")


def test_a_command_says_how_to_trust_a_private_certificate(vllm):
    def status(**variables):
        environment = clean_environment(BATON_URL=vllm.url, BATON_API_KEY=KEY, **variables)
        return subprocess.run([*BATON, "status"], env=environment, capture_output=True, text=True)

    assert "Set SSL_CERT_FILE" in status().stderr
    assert status(SSL_CERT_FILE=str(vllm.authority)).returncode == 0


def test_the_key_is_in_no_log_no_command_line_and_no_workers_environment(vllm):
    processes = [psutil.Process(vllm.process.pid), *vllm.children()]
    assert KEY not in vllm.log + str([process.cmdline() for process in processes])
    assert [process.cmdline()[-1] for process in processes if KEY in str(process.environ())] == ["serve", "api"]


def test_the_hub_token_reaches_every_service_by_its_variable_alone(vllm):
    processes = [psutil.Process(vllm.process.pid), *vllm.children()]
    assert HUB_TOKEN not in vllm.log + str([process.cmdline() for process in processes])
    assert {process.environ()["HF_TOKEN"] for process in processes} == {HUB_TOKEN}


def test_tgis_line_serves_within_its_limits(tgi):
    info = tgi.request("/info")[1]
    assert (info["max_input_tokens"], info["max_total_tokens"], info["max_concurrent_requests"]) == (2048, 4096, 64)
    for length, status in ((2048, 200), (2049, 422)):
        assert tgi.request("/generate", {"inputs": "x" * length, "parameters": {"max_new_tokens": 1}})[0] == status
    for flag in ("--max-waiting-tokens", "--waiting-served-ratio"):
        assert tgi.log.count(f"{flag} has no effect") == 1


@pytest.mark.parametrize("launch", ["vllm", "tgi"])
def test_a_trace_has_a_span_for_each_stage_under_the_clients_own(launch, request):
    stack = request.getfixturevalue(launch)
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "order-7", "x-api-key": KEY}
    assert stack.request("/v1/completions", {"prompt": "private", "max_tokens": 4, "seed": 1}, headers)[0] == 200

    def trace():
        spans = [span for span in stack.collector.spans if span.trace_id.hex() == TRACE]
        return spans if any(span.parent_span_id.hex() == PARENT for span in spans) else None

    *stages, whole = wait_for(trace, "the request's span")
    assert [span.name for span in stages] == ["preprocess", "queue", "prefill", "decode", "detok"]
    assert (whole.name, {span.parent_span_id for span in stages}) == ("POST /v1/completions", {whole.span_id})
    edges = [edge for span in stages[:4] for edge in (span.start_time_unix_nano, span.end_time_unix_nano)]
    edges = [whole.start_time_unix_nano, *edges, whole.end_time_unix_nano]
    assert edges == sorted(edges)
    assert (attributes(whole)["gen_ai.request.id"], attributes(whole)["gen_ai.usage.output_tokens"]) == ("order-7", 4)
    assert "private" not in str(stack.collector.spans)
