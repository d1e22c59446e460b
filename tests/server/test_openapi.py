"""Requests made from the server's own OpenAPI document."""

import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from llmsrv.formats.hub import repositories
from tests.server.running import serve
from tests.tiny import write_gguf

REQUESTS = int(os.environ.get("LLMSRV_API_REQUESTS", "1000"))
# The same views under other paths.
ALIASES = {"/completions", "/chat/completions", "/responses", "/embeddings", "/models", "/v1/health"}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_the_document_is_valid_and_names_the_fields(tiny):
    document = tiny.get("/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    assert document["components"]["schemas"]["ChatCompletion"]["required"] == ["messages"]
    assert "text/event-stream" in document["paths"]["/v1/messages"]["post"]["responses"]["200"]["content"]


@pytest.mark.slow
def test_generated_requests_give_no_5xx(tmp_path):
    marks = {f"tokenizer.ggml.fim_{role}_token_id": 10 + at for at, role in enumerate(("pre", "suf", "mid"))}
    model = write_gguf(tmp_path / "code.gguf", metadata=marks, context=2048)
    flags = "-n", 3, "--metrics", "--embeddings", "--pooling", "mean", "--slot-save-path", tmp_path, "--context-shift"
    statuses = Counter()

    def send_some(server, operation, mode, count):
        @settings(
            max_examples=count,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            reply = case.call(base_url=server.url)
            statuses[reply.status_code] += 1
            assert reply.status_code < 500 and b'"server_error"' not in reply.content, (case.body, reply.text)

        send()

    with serve(model, *flags) as server, serve(repositories.download(RERANKER), "--reranking") as reranker:
        document = server.get("/openapi.json").json()
        del document["security"]
        for operation in (each.ok() for each in schemathesis.openapi.from_dict(document).get_all_operations()):
            if operation.path not in ALIASES:
                target = reranker if "rerank" in operation.path else server
                send_some(target, operation, GenerationMode.POSITIVE, REQUESTS // 16)
                if operation.body:
                    send_some(target, operation, GenerationMode.NEGATIVE, REQUESTS // 40)
        print(dict(statuses))
        assert statuses.total() >= REQUESTS and statuses[200] >= REQUESTS // 10
        assert server.get("/health").is_success and server.complete("one", 3)["tokens_predicted"] == 3
        assert server.metric("llmsrv:kv_usage_ratio") == 0
