"""`llmsrv list`, `pull` and `rm`, in a cache that other programs share."""

import hashlib
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from llmsrv.backend import WeightMemory
from llmsrv.cli.commands import listing, pull, rm
from llmsrv.formats.hub.repositories import download
from llmsrv.runtime.placement.devices import Placement
from llmsrv.runtime.sources import delete_from_cache
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError
from tests import tiny
from tests.formats.test_dry_run import loads
from tests.formats.test_hub_sharing import as_llama_server_leaves_it

SHARDS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
SIDECARS = ["mmproj-F16.gguf", "mtp-m-Q8_0.gguf"]


@pytest.fixture
def run(hub, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("LLMSRV_CACHE", str(tmp_path / "packs"))
    monkeypatch.setattr(pull, "start_logging", lambda _: None)

    def run(command, *arguments):
        command.main(list(arguments))
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("model") / "m-Q8_0.gguf", weight_type="Q8_0")


def test_sidecars_go_with_the_last_model_that_uses_them(hub, run, tmp_path):
    hub.repos["o/r"] = ["m-Q4_0.gguf", *SHARDS, *SIDECARS]
    for name in ("m-Q4_0.gguf", SHARDS[0], *SIDECARS):
        download("o/r", name)
    hub.requests = 0
    assert run(listing)[1].split("MiB  ") == ["o/r:Q4_0    0.0 ", f"GGUF, with {' and '.join(SIDECARS)}"]
    for names, said in [(["o/r"], "choose from"), (["o/r:Q4_0", "o/r:Q4"], "choose from"), (["../.."], "llmsrv list")]:
        with pytest.raises(StartupError, match=said):
            run(rm, *names)
    assert run(listing, "-q") == ["o/r:Q8_0", "o/r:Q4_0"]
    assert run(rm, "o/r:q8_0") == ["removed o/r:Q8_0, which freed 0.0 MiB", *(f"  {name}" for name in SHARDS)]
    scanned = scan_cache_dir(tmp_path / "cache")
    assert not scanned.warnings and len(list(tmp_path.glob("cache/models--o--r/blobs/*"))) == 3
    assert [line.strip() for line in run(rm, "o/r")[1:]] == ["m-Q4_0.gguf", *SIDECARS]
    assert not list(tmp_path.glob("cache/models--*")) and "no models" in run(listing)[0] and not hub.requests


def test_other_files_and_branches_stay(hub, run, tmp_path):
    names = ["model.safetensors", "config.json", "tokenizer.json", "README.md"]
    snapshot = as_llama_server_leaves_it(tmp_path / "cache", *names)
    branch = snapshot.with_name("b" * 40)
    branch.mkdir()
    (snapshot.parents[1] / "refs/other").write_text(branch.name)
    (branch / names[0]).symlink_to("../../blobs/0")
    assert run(listing, "-q") == ["o/r"] and len(run(rm, "o/r")) == 4
    assert [path.name for path in snapshot.iterdir()] == ["README.md"] and (branch / names[0]).read_text() == names[0]
    assert run(listing, "-q") == []


def test_no_link_is_followed_out_of_the_cache(hub, run, tmp_path):
    snapshot = as_llama_server_leaves_it(tmp_path / "cache")
    (outside := tmp_path / "outside").mkdir()
    for name in ("a-Q4_0.gguf", "b-Q5_0.gguf", "c-Q6_K.gguf"):
        (outside / name).write_text(name)
    (snapshot / "a-Q4_0.gguf").symlink_to(outside / "a-Q4_0.gguf")
    (snapshot / "b-Q5_0.gguf").symlink_to("../../blobs/link")
    (snapshot.parents[1] / "blobs/link").symlink_to(outside / "b-Q5_0.gguf")
    run(rm, "o/r:Q4_0", "o/r:Q5_0")
    snapshot.parent.mkdir(parents=True)
    snapshot.symlink_to(outside)
    with pytest.raises(StartupError, match="a link leads"):
        run(rm, "o/r:Q6_K")
    assert len(list(outside.iterdir())) == 3


def test_a_blob_that_repositories_share_goes_with_the_last(hub, run, tmp_path):
    cache = tmp_path / "cache"
    folder = as_llama_server_leaves_it(cache, "m-Q4_0.gguf").parents[1]
    for each in (shutil.copytree(folder, cache / "models--o--s", symlinks=True), folder):
        blob = str(each / "blobs/0")
        assert publish_blob_to_shared_store(blob_path=blob, xet_hash="c" * 64, cache_dir=cache, expected_size=11)
    shared = download("o/s:Q4_0").resolve()
    run(rm, "o/r")
    assert shared.read_text() == "m-Q4_0.gguf"
    delete_from_cache(ModelSpec(hf_repo="o/s", hf_file="m-Q4_0.gguf"))  # as DELETE /models does
    assert not shared.exists()


def test_a_models_packed_weights_go_with_it(hub, run, model, tmp_path):
    hub.repos["o/r"] = {model.name: model}
    (path,) = run(pull, "o/r")
    assert path == str(download("o/r", offline=True))
    mapped = Placement("cpu", weights=WeightMemory(mmap=True))
    assert loads(ModelSpec(path=model, placement=mapped, threads=1)) is True
    others = set(tmp_path.glob("packs/weights-*/*"))
    assert loads(ModelSpec(hf_repo="o/r", placement=mapped, threads=1)) is True
    assert "in the weight cache" in run(rm, "o/r")[0]
    assert set(tmp_path.glob("packs/weights-*/*")) == others != set()


@pytest.mark.parametrize("then", ["honoured", "ignored", "-hf", "damaged", "rm"])
def test_an_interrupted_download_is_resumed(hub, run, model, tmp_path, caplog, then):
    content = model.read_bytes()
    hub.repos["o/r"], hub.digests = {model.name: model}, {model.name: hashlib.sha256(content).hexdigest()}
    hub.breaks_at = half = len(content) * 3 // 4
    with pytest.raises(StartupError, match="try again"):
        download("o/r") if then == "-hf" else run(pull, "o/r:Q8_0")
    (part,) = tmp_path.glob("cache/*/llmsrv-unfinished/*/*")
    assert part.read_bytes() == content[:half] and run(listing)[0].endswith("unfinished")
    if then == "rm":
        run(rm, "o/r:Q8_0")
        assert not list(tmp_path.glob("cache/models--*"))
        return
    hub.breaks_at, hub.ranges = None, "ignored" if then == "ignored" else "honoured"
    if then == "damaged":
        part.write_bytes(bytes(half))
        with pytest.raises(StartupError, match="damaged"):
            run(pull, "o/r:Q8_0")
    with caplog.at_level(logging.INFO):
        download("o/r") if then == "-hf" else run(pull, "o/r:Q8_0")
    assert download("o/r", offline=True).read_bytes() == content and run(listing)[0].endswith("GGUF")
    if then != "damaged":
        assert hub.ranges_asked[-1] == (model.name, len(content) - half) and len(hub.fetched) == 1


def test_a_second_download_of_a_file_waits_for_the_first(hub, model):
    hub.repos["o/r"] = {model.name: model}
    begun, waiting = threading.Event(), threading.Event()

    def hold(done, total):
        begun.set()
        assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(download, "o/r", on_progress=hold)
        assert begun.wait(60)
        assert download("o/r", on_progress=lambda *_: waiting.set()) == first.result()
    assert first.result().read_bytes() == model.read_bytes() and hub.fetched == [model.name]
