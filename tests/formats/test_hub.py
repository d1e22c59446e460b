import errno
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from llmsrv.formats.hub.repositories import download
from llmsrv.system.errors import StartupError
from tests import tiny

SHARDS = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUF_FILES = ["README.md", "mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q8_0.gguf", "m.q4_k_m.gguf", *SHARDS]
WEIGHTS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
NEEDED = [*WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
NOT_NEEDED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "README.md"]


@pytest.fixture
def hub(hub):
    hub.repos = {"o/gguf": GGUF_FILES, "o/plain": NEEDED + NOT_NEEDED}
    return hub


def refusal(repo, file=None):
    with pytest.raises(StartupError) as caught:
        download(repo, file)
    assert str(caught.value).isprintable() and "; " in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "repo, file, fetched",
    [
        ("o/gguf", None, ["m.q4_k_m.gguf"]),
        ("o/gguf:latest", None, ["m.q4_k_m.gguf"]),
        ("o/gguf:f16", None, ["m-F16.gguf"]),
        ("o/gguf:Q6_K", None, SHARDS),
        ("o/gguf:F16", "m-Q8_0.gguf", ["m-Q8_0.gguf"]),
        ("o/gguf", SHARDS[1], SHARDS),
    ],
)
def test_fetches_just_the_gguf_asked_for_and_then_needs_no_network(hub, repo, file, fetched):
    path = download(repo, file)
    assert (path.read_text(), sorted(hub.fetched)) == (fetched[0], fetched)
    hub.requests = 0
    assert (download(repo, file), hub.requests) == (path, 0)


def test_repository_without_gguf_gives_its_safetensors(hub):
    folder = download("o/plain")
    assert sorted(path.name for path in folder.iterdir()) == sorted(hub.fetched) == sorted(NEEDED)
    hub.requests = 0
    assert (download("o/plain"), hub.requests) == (folder, 0)


def test_default_without_q4_k_m_is_remembered(hub):
    hub.repos["o/gguf"] = ["m-IQ1_S.gguf", "m-F16.gguf", "m[1]-Q8_0.gguf"]
    assert download("o/gguf").name == "m[1]-Q8_0.gguf"
    hub.requests = 0
    assert (download("o/gguf").name, hub.requests) == ("m[1]-Q8_0.gguf", 0)


def test_another_cached_quant_does_for_the_default_only_without_the_hub(hub, caplog):
    other = download("o/gguf:BF16")
    assert download("o/gguf", offline=True) == other
    hub.stop()
    assert download("o/gguf") == other and "using the cached" in caplog.text
    message = refusal("o/gguf:F16")
    assert "check the network" in message and "m-BF16.gguf" in message


def test_another_cached_quant_does_not_keep_the_default_from_being_fetched(hub):
    download("o/gguf:Q8_0")
    assert download("o/gguf").name == "m.q4_k_m.gguf"


@pytest.mark.parametrize("repo, lost", [("o/gguf:Q6_K", SHARDS[1]), ("o/plain", WEIGHTS[1])])
def test_an_unfinished_download_is_finished(hub, tmp_path, repo, lost):
    download(repo)
    (link,) = tmp_path.glob(f"cache/*/snapshots/*/{lost}")
    link.resolve().unlink()
    link.unlink()
    hub.fetched.clear()
    download(repo)
    assert hub.fetched == [lost] and link.read_text() == lost


def test_a_quant_cached_from_an_older_commit_still_works_offline(hub):
    path = download("o/gguf:Q8_0")
    hub.repos["o/gguf"] = [*GGUF_FILES, "NEWS.md"]
    assert download("o/gguf:F16").parent != path.parent
    hub.stop()
    assert download("o/gguf:Q8_0") == path


@pytest.mark.parametrize("file", [None, WEIGHTS[0]])
def test_sampling_defaults_are_fetched_even_if_the_weights_are_cached(hub, file):
    hub.repos["o/plain"] = [*NEEDED, "generation_config.json"]
    path = download("o/plain", file)
    settings = (path.parent if file else path) / "generation_config.json"
    settings.unlink()
    assert download("o/plain", file) == path and settings.is_file()
    shutil.rmtree(settings.parents[2] / "trees")
    hub.stop()
    assert download("o/plain", file) == path


def test_safetensors_cached_without_a_listing_work_offline(hub):
    folder = download("o/plain")
    shutil.rmtree(folder.parent.parent / "trees")
    hub.stop()
    assert download("o/plain") == folder


def test_what_is_not_there_is_named(hub):
    assert "no Q4_K file; choose one of: BF16, F16, Q4_K_M, Q6_K, Q8_0" in refusal("o/gguf:Q4_K")
    assert "m-F16.gguf" in refusal("o/gguf", "../other.gguf")
    assert "give its name alone" in refusal("o/plain:Q8_0")
    assert "no such repository" in refusal("o/absent")
    hub.repos |= {"o/bare": ["README.md"], "o/half": SHARDS[:1]}
    assert "no GGUF or safetensors" in refusal("o/bare")
    assert f"lacks {SHARDS[1]!r}" in refusal("o/half")
    assert hub.fetched == []


@pytest.mark.parametrize("name", ["", "repo", "a/b/c", "../b", "a/b c", "a/b:\n", "https://host/a/b"])
def test_bad_name(hub, name):
    assert "owner/repo" in refusal(name) and hub.requests == 0


def test_gated_repository(hub):
    hub.gated.add("o/gguf")
    assert "gated" in refusal("o/gguf")


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal("o/gguf")


def test_too_little_room_is_found_before_downloading(hub):
    hub.claimed_size = 10**18
    assert "GB free" in refusal("o/gguf") and hub.fetched == []


def test_disk_that_fills_up_meanwhile(hub, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert "is full" in refusal("o/gguf")


def test_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert "HF_HUB_CACHE" in refusal("o/gguf")


def test_a_file_that_is_cached_under_another_commit_needs_no_room(hub):
    folder = download("o/plain")
    (folder / "config.json").unlink()
    hub.claimed_size = 10**18
    hub.fetched.clear()
    assert download("o/plain") != folder and hub.fetched == []


def test_real_repository():
    assert (download(tiny.SMOL_REPO) / "model.safetensors").stat().st_size == 269_060_552
