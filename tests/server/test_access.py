"""Keys, origins, TLS and where the routes are."""

import socket
import ssl

import httpx
import pytest
import trustme

from llmsrv.http.listener import SocketFile, listen
from llmsrv.http.uploads import MOST_BODY_BYTES
from tests.server.running import CHAT, serve, user

OPEN = {"/health", "/v1/health", "/models", "/v1/models", "/v1/models/{name}"}
FRIEND = "https://app.example"


@pytest.fixture(scope="module")
def keyed(tiny_model, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.txt").write_bytes("filed\r\nclé\r\n".encode("utf-16"))
    flags = "--api-key", "one,two", "--api-key-file", keys, "--cors-origins", FRIEND, "--api-prefix", "/llm/"
    with serve(tiny_model, *flags) as server:
        yield server


def test_every_route_but_health_and_models_needs_the_key(keyed):
    paths = keyed.get("/openapi.json", headers={"X-Api-Key": "one"}).json()["paths"]
    assert len(paths) > 25
    for path, methods in paths.items():
        for method in methods:
            route = path.removeprefix("/llm")
            reply = keyed.request(
                method,
                route.format(slot=0, name="tiny.gguf", response_id="resp_0"),
                headers={"Authorization": "Bearer on"},
            )
            assert reply.status_code == (200 if route in OPEN and method == "get" else 401), route
    assert keyed.get("/props").json()["error"] == {
        "code": 401,
        "message": "Invalid API Key",
        "type": "authentication_error",
    }
    assert keyed.get("/").status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": "Bearer one"},
        {"Authorization": "bearer two"},
        {"X-Api-Key": "filed"},
        {"X-Api-Key": "clé".encode()},
    ],
)
def test_each_key_opens(keyed, headers):
    assert keyed.get("/props", headers=headers).status_code == 200


def test_the_prefix_moves_everything(keyed):
    assert keyed.url.endswith("/llm")
    assert keyed.get(keyed.base_url.copy_with(path="/health"), headers={"X-Api-Key": "one"}).status_code == 404
    assert keyed.get(keyed.url, follow_redirects=True).url.path == "/llm/"


def test_a_listed_origin_may_call_and_read_errors(keyed):
    asking = {
        "Origin": FRIEND,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = keyed.options(CHAT, headers=asking)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    refused = keyed.post(CHAT, headers={"Origin": FRIEND})
    assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (401, FRIEND)


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://["])
def test_other_sites_are_refused_before_any_work(tiny, origin):
    before = tiny.metric("llamacpp:n_decode_total")
    reply = tiny.post("/completion", json={"prompt": "one"}, headers={"Origin": origin})
    assert reply.status_code == 403 and "--cors-origins" in reply.text
    assert "Access-Control-Allow-Origin" not in reply.headers and tiny.metric("llamacpp:n_decode_total") == before


def test_the_servers_own_page_may_call_but_not_one_that_points_its_name_here(tiny):
    def status(origin, **headers):
        return tiny.post("/tokenize", json={}, headers={"Origin": origin, **headers}).status_code

    assert status(tiny.url) == status("http://localhost:80", Host="localhost:80") == 200
    assert status("http://other.example:80", Host="other.example:80") == 403
    assert status("https://proxy.example", **{"Sec-Fetch-Site": "same-origin"}) == 200


def test_tls_with_http2(tiny_model, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    flags = "--ssl-cert-file", pem, "--ssl-key-file", pem, "--api-key", "k", "--context-shift"
    with serve(tiny_model, *flags, verify=trust, http2=True, headers={"X-Api-Key": "k"}) as server:
        assert server.get("/health").http_version == "HTTP/2"
        with server.endless_stream() as events:
            # Replies that are ready before their body has arrived must not take the connection down.
            assert server.post(CHAT, content=b" " * 500_000, headers={"X-Api-Key": "no"}).status_code == 401
            assert server.post(CHAT, content=[b" " * 16384] * (MOST_BODY_BYTES // 16384 + 1)).status_code == 413
            assert server.call(CHAT, messages=user("Hi"), max_tokens=1)["usage"]["completion_tokens"] == 1
            assert server.busy() == 1 and next(events)["tokens"]


def test_a_socket_file_and_another_page(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "index.html").write_text("mine")
    transport = httpx.HTTPTransport(uds=str(address := folder / "s.sock"))
    with serve(tiny_model, "--host", address, "--path", folder, "--no-slots", transport=transport) as server:
        assert server.get("/").text == "mine" and server.get("/health").json() == {"status": "ok"}
        assert server.get("/%2E%2E/model0/tiny.gguf").status_code == 404
        assert (
            server.get("/slots").status_code
            == server.get("/kv").status_code
            == server.get("/metrics").status_code
            == 501
        )
        assert "--embeddings" in server.refusal("/v1/embeddings", 501, input="one")
        server.process.terminate()
        assert server.process.wait(30) == 0 and not address.exists()


def test_a_socket_file_that_another_server_took_is_left(tmp_path):
    path = tmp_path / "s.sock"
    with listen(str(path), 0) as first:
        file = SocketFile(first)
        path.unlink()
        with listen(str(path), 0):
            file.remove()
            assert path.is_socket()


@pytest.mark.parametrize("route", ["/props", "/slots", "/slots/files", "/slots/overview", "/kv", "/metrics"])
def test_with_no_key_nothing_is_read_under_another_sites_name(tiny, route):
    reply = tiny.get(route, headers={"Host": "localhost.other.example:8080"})
    assert reply.status_code == 403 and "--allowed-hosts" in reply.text


@pytest.mark.parametrize(
    "host", ["LOCALHOST:1", "app.localhost", "192.0.2.7", "[::1]:80", "host.docker.internal:8080", socket.gethostname()]
)
def test_the_usual_names_need_no_flag(tiny, host):
    assert tiny.get("/props", headers={"Host": host}).status_code == 200


def test_more_names_come_from_a_flag_and_a_key_makes_the_name_moot(tiny_model, keyed):
    with serve(tiny_model, "--allowed-hosts", "llm.example,*.team.example") as server:
        hosts = "llm.example:443", "a.team.example", "team.example.other.example"
        assert [server.get("/props", headers={"Host": host}).status_code for host in hosts] == [200, 200, 403]
    assert keyed.get("/props", headers={"Host": "other.example", "X-Api-Key": "one"}).status_code == 200
