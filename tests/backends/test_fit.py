"""Plans for models of real shapes on GPUs that are not here, and `llmsrv fit`, which prints them."""

import re
from contextlib import closing
from dataclasses import replace

import pytest

from llmsrv.cli.commands import fit
from llmsrv.cli.parse import parse_settings
from llmsrv.graph import Attention, DeltaScan, Rows
from llmsrv.models import load_model
from llmsrv.runtime.fit import SupposedRoom
from llmsrv.runtime.ledger import Ledger, LedgerRoom
from llmsrv.runtime.load import demand_of
from llmsrv.runtime.offer import Rules
from llmsrv.runtime.placement import estimate, sizing
from llmsrv.runtime.placement.local import Placement, place, plan
from llmsrv.runtime.placement.room import Room
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError
from tests.backends import real_shapes
from tests.backends.pretend import install
from tests.models.family_files import file_tensors, write_file, write_folder

GIB = 1 << 30


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return load_model(real_shapes.write_35b_a3b(tmp_path_factory.mktemp("big") / "35b.gguf"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Has a dense first layer, and then two with experts and a shared one."""
    third = {name.replace(".1.", ".2."): each for name, each in file_tensors("deepseek3").items() if "blk.1." in name}
    path = tmp_path_factory.mktemp("small") / "m.gguf"
    return load_model(write_file(path, "deepseek3", metadata={"deepseek2.block_count": 3}, tensors=third))


@pytest.fixture(autouse=True)
def own_logging(monkeypatch):
    monkeypatch.setattr(fit, "start_logging", lambda settings: None)


def planned(model, flags="", gpus=(12,), warnings=None, ram=64):
    spec = parse_settings(flags.split(), {}).model
    wish = replace(spec.placement, room=SupposedRoom(None, [int(each * GIB) for each in gpus], ram * GIB))

    def warn(text, *parts):
        warnings.append(text % parts)

    return plan(model.graph, wish, demand_of(spec, model, None), warn)


def in_ram(made):
    return [(part.layers.start + each.layer, each.kind) for part in made.parts for each in part.on_host]


@pytest.mark.parametrize("flags", ["", "-ngl 99 --n-cpu-moe 24"])
def test_35b_a3b_fits_12_gb_with_all_attention_on_the_gpu(big, flags):
    assert 20e9 < big.path.stat().st_size < 23e9
    made = planned(big, flags)
    [part] = made.parts
    mixers = [op for op in part.device_graph().ops() if isinstance(op, Attention | DeltaScan)]
    assert part.target.device.name == "CUDA0" and len(mixers) == 40
    assert in_ram(made) == [(layer, "experts") for layer in range(len(part.on_host))]
    assert 10 * GIB < made.sizes["CUDA0"] < 10.5 * GIB and made.pages * 16 > 20_000
    assert made.sizes["CPU"] == part.host_bytes + part.pinned_bytes > 10 * GIB
    assert part.pinned_bytes == pytest.approx(big.graph.embed[0].table.nbytes, rel=0.04)
    assert made.notes == ([] if flags else [f"fitted to free memory, as with -ngl 40 --n-cpu-moe {len(part.on_host)}"])
    assert sum(estimate.traffic(made, 0)[:2]) == pytest.approx(2e9, rel=0.15)  # of its 3B active weights


@pytest.mark.slow
def test_experts_that_exceed_ram_are_read_from_disk_unless_the_gpu_must_read_them(big):
    made = planned(big, "-ngl 99 -cmoe -c 8192", warnings=(warnings := []), ram=12)
    assert made.paged.on_disk > 7 * GIB and made.sizes["CPU"] <= 10 * GIB and "read from disk" in warnings[0]
    with pytest.raises(StartupError, match=r"needs 1\d\.\d GiB of memory and 10.0 GiB is free"):
        planned(big, "-ngl 99 -cmoe --op-offload", ram=12)


@pytest.mark.slow
def test_too_few_experts_in_ram_are_refused_with_the_count_that_fits(big):
    with pytest.raises(StartupError, match=r"use --n-cpu-moe (\d+) or more") as refusal:
        planned(big, "-ngl 99 -ncmoe 10 -c 8192")
    count = int(re.search(r"moe (\d+)", str(refusal.value))[1])
    assert len(in_ram(planned(big, f"-ngl 99 -ncmoe {count} -c 8192"))) == count


@pytest.mark.slow
def test_whole_layers_leave_only_after_all_experts(big):
    made = planned(big, gpus=[2.7], warnings=(warnings := []))
    host, gpu = made.parts
    assert host.target.is_host and len(gpu.on_host) == len(gpu.layers) > 10
    assert f"{len(gpu.layers)} of 40 layers fit" in warnings[0]


@pytest.mark.cuda
def test_35b_a3b_starts_on_an_emulated_card_of_12_gb(big, monkeypatch):
    """The runner makes every allocation, of which the card refuses any too many. No kernel is built or weight read."""
    from tests.cuda.emulated import EmulatedCupy

    cupy = EmulatedCupy(memory=12 * GIB - (400 << 20))
    monkeypatch.setattr("llmsrv_cupy.device.Gpu.kernel", lambda *_, **__: None)
    monkeypatch.setattr("llmsrv_cupy.device.Gpu.clear", lambda *_: None)
    monkeypatch.setattr("llmsrv_cupy.weights.Weights.load", lambda *_: None)
    monkeypatch.setattr("llmsrv.backend.testing.conformance.start_up.cases_for", lambda *_: [])
    monkeypatch.setattr("llmsrv_cpu.backend.host_memory", lambda: (32 * GIB, 30 * GIB))
    monkeypatch.setattr("llmsrv_cpu.backend.CpuRunner._build", lambda runner, *_: setattr(runner, "_program", None))
    install(monkeypatch, cuda=cupy.backend())
    placed = place(big.graph, Placement(), demand_of(ModelSpec(), big, None), threads=1)
    with closing(placed.runner):
        assert placed.lines[0].startswith("all layers") and placed.lines[1].startswith("but the experts of layers 0 to")
        assert 512 << 20 < cupy.cuda.runtime.memGetInfo()[0] < 1.25 * GIB


def test_iq4_xs_of_17_gb_fits_24_gb_whole(tmp_path, capsys):
    path = real_shapes.write_dense_iq4_xs(tmp_path / "dense.gguf")
    assert path.stat().st_size >= 17.4e9
    fit.main([str(path), "--gpu", "24", "--ram", "16", "--gpu-bandwidth", "1000"])
    out = capsys.readouterr().out
    assert re.search(r"all layers, 1[56]\.\d GiB, on CUDA0", out) and "on CPU" not in out and "requantized" not in out
    assert int(re.search(r"up to (\d+) tokens in a request", out)[1]) > 32768
    low, high = map(float, re.search(r"estimated (\S+) to (\S+) tokens/s", out).groups())
    assert 20 < low < high < 1000 / 16.5 and "1000 GB/s (given)" in out


def test_decode_may_reach_a_measured_bandwidth_but_not_a_rated_one():
    token, rate = estimate.Traffic(10**9, 0, 0, 0, 0), estimate.Range(18e9, 18e9)
    measured, rated = (
        token.tokens_per_second(estimate.Bandwidths(ram=estimate.Bandwidth(rate, source)))
        for source in ("measured", "given")
    )
    assert rated.low < rated.high < 18 and measured.low < 18 < measured.high


@pytest.mark.parametrize(("rules", "tokens"), [(None, 470_000), (Rules(most_loaded=1), 470_000), (Rules(), 40_960)])
def test_the_pool_fills_a_gpu_unless_another_model_may_come(rules, tokens):
    """The sizes are those of Qwen3-8B on 80 GB."""
    room, cell_bytes = LedgerRoom(Ledger(rules), 1, print) if rules else Room(), (147_456, 0, 0)
    memories = [
        sizing.Memory("GPU", 77 * GIB, True, 5 * GIB, cell_bytes),
        sizing.Memory("RAM", GIB, False, 0, (0, 0, 0)),
    ]
    pages, _ = sizing.pools(memories, 0, 40_960, sizing.OtherNeeds(cell_bytes, 0, 64, 512), is_alone=room.is_alone)
    assert pages * 16 == pytest.approx(tokens, rel=0.01)


@pytest.mark.slow
def test_recurrent_states_grow_with_a_large_gpu_and_the_pool_stops_at_what_slots_can_use(big):
    made = planned(big, gpus=[80])
    assert planned(big, "--kv-unified-per-slot 4096", gpus=[80]).pages * 16 == 64 * 4096
    assert not in_ram(made) and 68 * GIB < made.sizes["CUDA0"] < 72 * GIB and made.other_pools.states > 128


EXPERTS, SHARED = [(1, "experts"), (2, "experts")], [(1, "shared expert"), (2, "shared expert")]


@pytest.mark.parametrize(
    ("flags", "moved", "warning"),
    [
        ("--cpu-moe", EXPERTS, ""),
        ("-ncmoe 2", EXPERTS[:1], ""),
        ("-ncffn 3", [(0, "FFN")], ""),
        ("-ot .ffn_.*_exps.=CPU", EXPERTS, ""),
        (r"-ot blk\.([0-1])\.=CUDA0,exps=CPU", EXPERTS[1:], ""),
        (r"-ot blk\.2\.ffn_.*=CUDA0 --cpu-moe", EXPERTS[:1], ""),
        ("-ot ffn.*=CPU", [(0, "FFN"), *EXPERTS, *SHARED], ""),
        ("-ot .ffn_(up|down)_exps.=CPU", EXPERTS, "the others go to RAM with them"),
        ("-ot token_embd=CPU,nothing=CPU", [], "ignoring -ot 'nothing=CPU'"),
        (r"-ngl 1 -ot blk\.1\.ffn=CUDA0", [], "they go with their layer, to CPU"),
    ],
)
def test_the_flags_of_public_guides_move_what_they_name(small, flags, moved, warning):
    assert sorted(in_ram(planned(small, flags, warnings=(warnings := [])))) == sorted(moved)
    assert [warning in each for each in warnings] == [True] * bool(warning)


def test_a_table_for_each_layer_stays_in_ram_and_one_that_is_the_head_does_not(tmp_path):
    [part] = planned(load_model(write_file(tmp_path / "m.gguf", "gemma4-small"))).parts
    tables = {op.table.name: op.in_ram for op in part.segment.embed if isinstance(op, Rows)}
    assert tables == {"token_embd.weight": False, "per_layer_token_embd.weight": True} and part.pinned_bytes


def test_patterns_know_a_safetensors_model_by_ggufs_names(tmp_path):
    model = load_model(write_folder(tmp_path, "deepseek3"))
    assert [in_ram(planned(model, f"-ot {name}=CPU")) for name in ("_exps", "shexp")] == [EXPERTS[:1], SHARED[:1]]


def test_each_gpu_has_its_own_layers_experts_in_ram_and_a_table_may_stay(small):
    made = planned(small, "-cmoe -ts 2,1 -ot token_embd=CUDA0", gpus=[12, 12])
    assert [(len(part.on_host), part.pinned_bytes) for part in made.parts] == [(1, 0), (1, 0)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-ot attn=CPU", r"-ot 'attn=CPU' sends 'blk.0.attn_\w+.weight' to the CPU.* -ngl"),
        ("-ot ^output=CPU", "sends 'output.weight'"),
        ("-ot exps=Vulkan0", "'exps=Vulkan0' names no device in use; give one of: CPU, CUDA0"),
        ("-ot exps", "not REGEX=DEVICE"),
        ("-ot (exps=CPU", "not a regular expression"),
        ("-ot [[:digit:]]=CPU", r"write \[0-9\]"),
        ("-ngl 99 -fitt 12000", "which can spare 0.0 MiB"),
    ],
)
def test_other_wishes_are_refused_by_name(small, flags, message):
    with pytest.raises(StartupError, match=message):
        planned(small, flags)


def test_fit_counts_a_draft_model_and_heeds_its_flags(small, capsys):
    fit.main([str(small.path), "-md", str(small.path), "-ncmoed", "2", "--gpu=8G", "--ram=8"])
    model, _, draft = capsys.readouterr().out.partition("\ndraft ")
    assert "experts" not in model and "but the experts of layer 1," in draft


def test_fit_takes_the_model_after_its_flags_and_a_gpu_for_each_time_it_is_named(small, capsys):
    fit.main(["--gpu", "8", "-fa", "on", "-ts", "1,1", str(small.path), "--gpu", "8", "--ram", "8"])
    assert "on CUDA1" in capsys.readouterr().out
    with pytest.raises(StartupError, match="try --gpu, or see llmsrv fit --help"):
        fit.main([str(small.path), "--gpus", "8"])
