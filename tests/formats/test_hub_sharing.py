"""llama-server's variables, the cache that both programs use, and where tokens go."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from llmsrv.formats.hub.access import HubAccess
from llmsrv.formats.hub.repositories import download
from llmsrv.runtime.locate import locate_draft
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError
from tests import tiny
from tests.server.running import wait_for

FILES = ["eagle3-m-Q8_0.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"]


def as_llama_server_leaves_it(cache, *names, branch="main"):
    folder, commit = cache / "models--o--r", "a" * 40
    for within in ("refs", "blobs", f"snapshots/{commit}"):
        (folder / within).mkdir(parents=True)
    (folder / "refs" / branch).write_text(commit)
    for number, name in enumerate(names):
        (folder / "blobs" / str(number)).write_text(name)
        (folder / "snapshots" / commit / name).symlink_to(f"../../blobs/{number}")
    return folder / "snapshots" / commit


def test_the_cache_is_where_the_first_variable_that_is_set_says(monkeypatch):
    places = {
        "LLAMA_CACHE": "",
        "HF_HUB_CACHE": "",
        "HUGGINGFACE_HUB_CACHE": "",
        "HF_HOME": "hub",
        "XDG_CACHE_HOME": "huggingface/hub",
        "HOME": ".cache/huggingface/hub",
    }
    for name in places:
        monkeypatch.setenv(name, f"/{name}")
    for name, within in places.items():
        assert HubAccess.from_environment(None, offline=False).caches[0] == Path("/", name, within)
        monkeypatch.setenv(name, "")


def test_llama_cache_gets_the_downloads_and_earlier_ones_are_still_found(hub, tmp_path, monkeypatch):
    hub.repos["o/r"] = FILES
    earlier = download("o/r:Q4_0")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    assert download("o/r:Q8_0").is_relative_to(tmp_path / "llama")
    assert download("o/r:Q4_0") == earlier and hub.fetched == FILES[1:]


def test_the_default_of_an_earlier_release_is_still_found(hub):
    hub.repos["o/r"] = FILES
    earlier = download("o/r", "m-Q4_0.gguf")
    hub.requests = 0
    assert (download("o/r"), hub.requests) == (earlier, 0)
    assert download("o/r:Q8_0") == download("o/r")


@pytest.mark.parametrize("branch", ["main", "master"])
@pytest.mark.parametrize("offline", [False, True])
def test_what_llama_server_downloaded_is_used_as_it_lies(hub, tmp_path, monkeypatch, offline, branch):
    hub.repos["o/r"] = FILES
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    snapshot = as_llama_server_leaves_it(tmp_path / "llama", FILES[0], FILES[2], branch=branch)
    assert download("o/r", offline=offline) == snapshot / "m-Q8_0.gguf"
    assert hub.fetched == [] and bool(hub.requests) != offline
    assert (snapshot.parents[1] / "refs" / branch).read_text() == snapshot.name


def test_a_cached_sidecar_or_half_a_model_is_not_taken_offline(hub, tmp_path):
    as_llama_server_leaves_it(tmp_path / "cache", "mtp-m-Q4_K_M.gguf", "m-mtp-Q8_0.gguf", "m-00001-of-00002.gguf")
    with pytest.raises(StartupError, match="not in the cache"):
        download("o/r", offline=True)


def test_a_default_that_came_without_a_listing_needs_the_hub_only_once(hub, tmp_path):
    hub.repos["o/r"] = FILES
    snapshot = download("o/r").parent
    moved = shutil.copytree(snapshot.parents[1], tmp_path / "moved/models--o--r", symlinks=True)
    shutil.rmtree(moved / "trees")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_CACHE", str(moved.parent))
        shutil.rmtree(tmp_path / "cache")
        path = download("o/r")
        hub.requests = 0
        assert (download("o/r"), hub.requests, hub.fetched) == (path, 0, ["m-Q8_0.gguf"])


def test_the_draft_is_chosen_in_the_same_way_and_md_names_its_file(hub):
    hub.repos["o/r"] = FILES
    with pytest.raises(StartupError, match="--offline"):
        locate_draft(ModelSpec(draft_hf_repo="o/r", offline=True))
    assert locate_draft(ModelSpec(draft_hf_repo="o/r", hf_token="given")).name == "m-Q8_0.gguf"
    assert hub.tokens == {"given"}
    assert locate_draft(ModelSpec(draft_hf_repo="o/r", draft_model=Path("m-Q4_0.gguf"))).name == "m-Q4_0.gguf"


@pytest.mark.parametrize("kept_in", ["variable", "file"])
def test_hugging_faces_token_does_not_go_to_model_endpoint(hub, other_hub, tmp_path, monkeypatch, kept_in):
    hub.repos["o/r"] = other_hub.repos["o/r"] = other_hub.repos["o/gated"] = FILES
    other_hub.gated.add("o/gated")
    if kept_in == "variable":
        monkeypatch.setenv("HF_TOKEN", "own")
    else:
        (tmp_path / "token").write_text("own")
    monkeypatch.setenv("MODEL_ENDPOINT", other_hub.url + "/")
    download("o/r:Q4_0")
    with pytest.raises(StartupError, match="give --hf-token"):
        download("o/gated")
    assert (hub.requests, other_hub.tokens, other_hub.fetched) == (0, {None}, ["m-Q4_0.gguf"])
    monkeypatch.setenv("MODEL_ENDPOINT", hub.url)
    download("o/r:Q8_0")
    assert hub.tokens == {"own"}


def test_a_given_token_goes_to_model_endpoint_and_not_to_its_storage(hub, other_hub, monkeypatch):
    hub.repos["o/r"] = other_hub.repos["o/r"] = FILES
    other_hub.storage = hub
    monkeypatch.setenv("MODEL_ENDPOINT", other_hub.url)
    download("o/r", token="given")
    assert (other_hub.tokens, hub.tokens, hub.fetched) == ({"given"}, {None}, ["m-Q8_0.gguf"])
    assert "HF_TOKEN" not in os.environ


@pytest.mark.parametrize("endpoint", ["127.0.0.1", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port"])
def test_an_endpoint_that_is_no_url_is_named(hub, monkeypatch, endpoint):
    monkeypatch.setenv("MODEL_ENDPOINT", endpoint)
    with pytest.raises(StartupError, match="MODEL_ENDPOINT is not a URL"):
        download("o/r")


def test_a_password_in_the_endpoint_is_not_shown(hub, monkeypatch):
    hub.repos["o/r"] = FILES
    hub.gated.add("o/r")
    monkeypatch.setenv("MODEL_ENDPOINT", hub.url.replace("://", "://name:secret@"))
    with pytest.raises(StartupError, match=f"terms at {hub.url}/o/r"):
        download("o/r")


def load_with_llama_server(hub, cache, repo, *flags):
    """Starts llama-server, and stops it once the model is loaded."""
    log = cache.with_suffix(".log")
    words = [os.environ["LLMSRV_PEER_SERVER"], "-hf", repo, "--port", "0", "-t", "1", "--no-mmproj", *flags]
    variables = os.environ | {"LLAMA_CACHE": str(cache), "MODEL_ENDPOINT": hub.url}
    with log.open("w") as output, subprocess.Popen(words, env=variables, stdout=output, stderr=output) as process:
        try:
            wait_for(lambda: process.poll() is not None or "model loaded" in log.read_text())
            assert process.poll() is None, log.read_text()
        finally:
            process.kill()


@pytest.mark.oracle
@pytest.mark.skipif("LLMSRV_PEER_SERVER" not in os.environ, reason="needs LLMSRV_PEER_SERVER")
@pytest.mark.parametrize("tag", ["", ":q4_0", ":Q6_K"])
def test_each_program_uses_what_the_other_downloaded(hub, tmp_path, monkeypatch, tag):
    whole = tiny.write_gguf(tmp_path / "m.gguf")
    tiny.write_gguf(tmp_path / "m-Q6_K.gguf", split_max_tensors=12)
    # Older builds of llama-server know no drafters' files, so these sidecars are of the older kinds.
    hub.repos["o/r"] = dict.fromkeys(["imatrix-Q4_K_M.gguf", "a-mmproj-Q8_0.gguf", *FILES[1:]], whole)
    hub.repos["o/r"] |= {f"Q6_K/{path.name}": path for path in tmp_path.glob("m-Q6_K-*")}

    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "theirs"))
    load_with_llama_server(hub, tmp_path / "theirs", f"o/r{tag}")
    theirs = sorted(hub.fetched)
    assert download(f"o/r{tag}", offline=True) == download(f"o/r{tag}") and sorted(hub.fetched) == theirs

    hub.fetched.clear()
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "ours"))
    download(f"o/r{tag}")
    load_with_llama_server(hub, tmp_path / "ours", f"o/r{tag}", "--offline")
    load_with_llama_server(hub, tmp_path / "ours", f"o/r{tag}")
    assert sorted(hub.fetched) == theirs
