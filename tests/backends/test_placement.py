"""-ngl, --device, -ts and the fit to free memory."""

import subprocess
import sys

import numpy as np
import pytest

from llmsrv.backend import BackendError, Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.graph import KvFormat
from llmsrv.runtime.placement import sizing
from llmsrv.runtime.placement.demand import Demand
from llmsrv.runtime.placement.local import Placement, device_lines, place
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests.backends.pretend import PretendGpus, install
from tests.synthetic import transformer

GRAPH = transformer(layers=8)
GIB = 1 << 30


def room_for(layers, tokens=4096):
    """A device on which exactly the last so many layers fit."""
    part = GRAPH.layer_range(8 - layers, 8)
    need = CpuBackend().weight_bytes(part) + sizing.WORKING_BYTES + tokens * KvFormat().cell_bytes(part)
    return need * 8 // 7 + 8


def placed(ctx_size=0, context=8192, **wish):
    return place(GRAPH, Placement(**wish), Demand(ctx_size=ctx_size, context=context, slots=4), threads=1)


def logits(runner):
    return runner.start(Batch([5, 6, 7], [Span(0, 3, [1])], [LogitsRequest(2, 0)])).collect().scores[0].all_logits


@pytest.mark.parametrize(
    ("wish", "compiled"),
    [
        ({}, [("GPU0", 4), ("GPU1", 4)]),
        ({"gpu_layers": 99, "devices": ("gpu1",)}, [("GPU1", 8)]),
        ({"gpu_layers": 3, "devices": ("GPU0",)}, [("GPU0", 3)]),
        ({"gpu_layers": 0}, []),
        ({"devices": ("none",)}, []),
        ({"backend": "cpu"}, []),
        ({"tensor_split": (3, 1)}, [("GPU0", 6), ("GPU1", 2)]),
        ({"tensor_split": (1e308, 1e308)}, [("GPU0", 4), ("GPU1", 4)]),
        ({"tensor_split": (0, 1, 0)}, [("GPU1", 8)]),
        ({"tensor_split": (1,)}, [("GPU0", 8)]),
        ({"gpu_layers": 4, "devices": ("GPU1", "GPU0"), "tensor_split": (1, 3)}, [("GPU1", 1), ("GPU0", 3)]),
    ],
)
def test_layers_go_where_they_are_sent_and_give_the_same_bits(monkeypatch, caplog, wish, compiled):
    install(monkeypatch, gpu=(gpus := PretendGpus(GIB, GIB)))
    runner, whole = placed(**wish).runner, CpuBackend().compile(GRAPH, RunnerOptions(2))
    assert gpus.compiled == compiled and not caplog.text
    assert np.array_equal(logits(runner), logits(whole)) and runner.numerics == whole.numerics


def test_the_banner_says_what_runs_where(monkeypatch):
    install(monkeypatch, gpu=PretendGpus(GIB, GIB))
    first, *rest = placed(gpu_layers=3, tensor_split=(2, 1)).lines
    assert first.startswith("layers 0 to 4, 1.0 MiB, on CPU")
    assert rest == ["layers 5 to 6, 0.4 MiB, on GPU0", "layer 7, 0.2 MiB, on GPU1"]


@pytest.mark.parametrize("layers", [1, 5, 7])
def test_the_default_fits_free_memory_and_says_what_spills(monkeypatch, caplog, layers):
    install(monkeypatch, gpu=(gpus := PretendGpus(room_for(layers))))
    assert placed().pages * 16 == 4096
    assert gpus.compiled == [("GPU0", layers)]
    assert f"{layers} of 8 layers fit on the GPU" in caplog.text


def test_unequal_gpus_are_filled_alike(monkeypatch, caplog):
    install(monkeypatch, gpu=(gpus := PretendGpus(room_for(2), 1000, room_for(6))))
    placed()
    assert gpus.compiled == [("GPU0", 2), ("GPU2", 6)] and not caplog.text


def test_a_smaller_pool_makes_room_for_layers(monkeypatch):
    install(monkeypatch, gpu=(gpus := PretendGpus(room_for(8, 1024))))
    assert [placed(**wish).pages * 16 for wish in ({"ctx_size": 1024}, {"gpu_layers": 99})] == [1024, 1024]
    assert gpus.compiled == [("GPU0", 8)] * 2


@pytest.mark.parametrize(("shared", "tokens"), [(False, 20_000), (True, 10_000)])
def test_the_pool_fills_a_gpu_but_leaves_half_of_shared_memory(monkeypatch, shared, tokens):
    install(monkeypatch, gpu=PretendGpus(room_for(8, 20_000), shared=shared))
    assert placed().pages * 16 == tokens


def test_too_many_layers_are_refused_with_the_count_that_fits(monkeypatch):
    install(monkeypatch, gpu=PretendGpus(room_for(5)))
    with pytest.raises(StartupError, match=r"8 layers .* 4096 tokens need .* on GPU0.* use -ngl 5 or less"):
        placed(4096, gpu_layers=99)
    assert len(placed(4096, gpu_layers=5).lines) == 2


def test_a_full_gpu_is_an_error_only_if_it_was_asked_for(monkeypatch, caplog):
    install(monkeypatch, gpu=PretendGpus(1000))
    with pytest.raises(StartupError, match=r"0 of 8 layers fit.*--device none"):
        placed(backend="gpu")
    assert "on CPU" in placed().lines[0] and "0 of 8 layers fit" in caplog.text


def test_gpu_flags_without_a_gpu_warn_and_run(monkeypatch, caplog):
    install(monkeypatch, gpu=PretendGpus(problem="no driver; install one"))
    assert "on CPU" in placed().lines[0] and not caplog.text
    assert "on CPU" in placed(gpu_layers=99).lines[0] and "ignoring -ngl" in caplog.text


def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(monkeypatch, caplog):
    install(monkeypatch, gpu=PretendGpus(problem="no driver; install one", unused_hardware=True))
    assert "on CPU" in placed(devices=("none",)).lines[0] and not caplog.text
    assert "on CPU" in placed().lines[0] and "no driver; install one" in caplog.text
    for wish in ({"backend": "gpu"}, {"devices": ("GPU0",)}):
        with pytest.raises(StartupError, match="no driver; install one"):
            placed(**wish)
    assert device_lines()[2:4] == ["--backend gpu", "  no device: no driver; install one"]


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ({"backend": "tpu"}, "no backend named 'tpu'.*cpu, gpu"),
        ({"devices": ("GPU2",)}, "no device named 'GPU2'.*CPU, GPU0, GPU1, none"),
        ({"backend": "cpu", "devices": ("GPU0",)}, "no device named 'GPU0'.*CPU, none"),
        ({"devices": ("GPU0", "gpu0")}, "twice"),
        ({"devices": ("GPU0", "none")}, "one or the other"),
        ({"devices": ("GPU0", "CPU")}, "list only GPUs"),
        ({"gpu_layers": -2}, "0 or more"),
        ({"tensor_split": (1, 1, 1)}, "3 shares.*GPU0, GPU1"),
        *(({"tensor_split": shares}, "-ts needs") for shares in ((0, 0), (-1, 2), (np.nan, 1), (np.inf, 1))),
        ({"ctx_size": 2**30, "devices": ("none",)}, r"-c \d+ needs .* use -c \d+ or less"),
    ],
)
def test_a_bad_wish_is_refused_with_the_mend(monkeypatch, wish, message):
    install(monkeypatch, gpu=PretendGpus(GIB, GIB))
    with pytest.raises((StartupError, BackendError), match=message):
        placed(**wish)


def test_a_model_too_large_for_memory_is_refused():
    with pytest.raises(StartupError, match=r"needs 4\.1 GiB of memory and 2\.0 GiB is free"):
        sizing.pool_pages(asked=0, context=512, slots=1, cell_bytes=1, weight_bytes=4 * GIB, free_bytes=2 * GIB)


@pytest.mark.skipif(sys.platform == "darwin", reason="MLX is the default there")
def test_the_default_choice_does_not_import_mlx():
    code = "import sys, llmsrv.runtime.placement.devices as d; d.choose_targets(d.Placement())"
    code += "; sys.exit('mlx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
