"""A stream is never silent, and what is wrong with its request is still told by a status."""

from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests.server.running import CHAT, force, serve, user

BODIES = {
    "/completion": {"prompt": "a"},
    "/v1/completions": {"prompt": "a"},
    CHAT: {"messages": user("a")},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": user("a")},
}


@pytest.fixture(scope="module")
def single(tiny_model):
    with serve(tiny_model, "-np", 1, "--context-shift", "--sse-ping-interval", 1) as server:
        yield server


def test_queued_streams_get_headers_and_keep_alives_that_clients_pass_over(single):
    wanted = {"max_tokens": 20, "grammar": force("Hi")}
    with ExitStack() as stack:
        theirs = stack.enter_context(openai.OpenAI(base_url=f"{single.url}/v1", api_key="any", max_retries=0))
        others = stack.enter_context(anthropic.Anthropic(base_url=single.url, api_key="any", max_retries=0))

        def opened(route, **more):
            body = BODIES[route] | wanted | {"stream": True} | more
            return stack.enter_context(single.stream("POST", route, json=body)).iter_lines()

        with single.endless_stream(id_slot=0):
            waiting = wanted | {"id_slot": 0}
            unpinged = opened("/completion", id_slot=0, sse_ping_interval=-1)
            chat = theirs.chat.completions.stream(model="any", messages=user("a"), extra_body=waiting)
            response = theirs.responses.stream(model="any", input="a", extra_body=waiting)
            message = others.messages.stream(model="any", messages=user("a"), max_tokens=20, extra_body=waiting)
            chat, response, message = map(stack.enter_context, (chat, response, message))
            streams = {route: opened(route, id_slot=0) for route in BODIES}
            assert [next(lines) for lines in streams.values()] == [":"] * len(BODIES)
            events = {
                route: next(line for line in streams[route] if line) for route in ("/v1/responses", "/v1/messages")
            }
            assert events == {"/v1/responses": "event: response.created", "/v1/messages": "event: ping"}
            assert "event: response.in_progress" in streams["/v1/responses"]
            assert ":" in streams["/v1/responses"] and "event: response.in_progress" in streams["/v1/responses"]
        assert next(unpinged).startswith("data: ")
        assert chat.get_final_completion().choices[0].message.content == "Hi"
        assert response.get_final_response().output_text == message.get_final_text() == "Hi"


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"grammar": force("~"), "logit_bias": [["~", False]]}, "bans every token"),
        ({"id_slot": 9}, "no slot 9"),
        ({"top_p": 2}, "top_p"),
        ({"sse_ping_interval": -2}, "sse_ping_interval"),
    ],
)
def test_a_streams_mistake_keeps_its_status(single, route, mistake, words):
    assert words in single.refusal(route, **BODIES[route] | mistake, stream=True)
