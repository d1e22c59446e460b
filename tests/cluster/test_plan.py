"""Flags, and the sharing out of layers. Nothing here starts Ray."""

import re
import subprocess
import sys

import pytest

from llmsrv.backend import BackendError, Device, Span
from llmsrv.cli.commands import worker
from llmsrv.cli.parse import parse_settings
from llmsrv.cluster import identity
from llmsrv.cluster.calls import Offer
from llmsrv.cluster.runner import least_ranges
from llmsrv.graph import KvFormat, ops
from llmsrv.graph.mamba import MambaScan
from llmsrv.models import load_model
from llmsrv.runtime.placement.cluster_plan import ClusterPlanner
from llmsrv.runtime.placement.sizing import WORKING_BYTES, OtherNeeds
from llmsrv.system.errors import StartupError
from tests.tiny import write_gguf

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(scope="module")
def graph(model):
    return load_model(model).graph


def planner_of(graph, shares=(), caps=()):
    needs = OtherNeeds(KvFormat().sizes(graph), 0, 8, 512)
    sizes = {"ctx_size": 4096, "context": 2048, "kv_format": KvFormat(), "needs": needs}
    return ClusterPlanner(graph, "abc", shares=shares, caps=caps, **sizes)


def offers_of(graph, *gibs, machines="abc"):
    """Each layer takes 1 GiB."""
    sizes = dict.fromkeys(least_ranges(graph), GIB)
    devices = [Device("CPU", "", 64 * GIB, int(free * GIB)) for free in gibs]
    return {at: Offer(device, machines[at], None, sizes) for at, device in enumerate(devices) if device.free_bytes}


def counts(layout):
    return [len(layers) for layers in layout.values()]


def test_layers_go_by_free_memory_by_caps_or_by_shares(graph):
    assert counts(planner_of(graph).first(offers_of(graph, 10, 20, 30))[0]) == [1, 2, 3]
    assert counts(planner_of(graph, caps=[99 * GIB, 5 * GIB, 5 * GIB]).first(offers_of(graph, 20, 20, 20))[0]) == [
        4,
        1,
        1,
    ]
    assert counts(planner_of(graph, shares=[1, 0, 2]).first(offers_of(graph, 9, 9, 9))[0]) == [2, 0, 4]
    assert planner_of(graph).memory_bytes(offers_of(graph, 8, 8, 8, machines="aab")) == {
        0: 4 * GIB,
        1: 4 * GIB,
        2: 8 * GIB,
    }


def test_embeddings_count_only_where_memory_is_short(tmp_path):
    graph = load_model(write_gguf(tmp_path / "wide.gguf", layers=6, padding_rows=1 << 15, tied=True)).graph
    sizes = dict.fromkeys(least_ranges(graph), 4 * MIB) | {range(1): 12 * MIB}  # the table takes 8 MiB

    def layers_with(free):
        device = Device("CPU", "", 64 * GIB, WORKING_BYTES + free)
        return counts(planner_of(graph).first({at: Offer(device, "ab"[at], None, sizes) for at in range(2)})[0])

    assert layers_with(GIB) == [3, 3]
    assert layers_with(20 * MIB) == [2, 4]


def test_what_does_not_fit_is_refused_by_name(graph):
    with pytest.raises(StartupError, match=r"a would need 4\.1 GiB for layers 0 to 3 .* has 3\.0 GiB; change -ts"):
        planner_of(graph, shares=[4, 1, 1]).first(offers_of(graph, 3, 3, 3))


def test_survivors_take_over_and_the_first_layout_comes_back(graph):
    planner = planner_of(graph, shares=[1, 1, 1])
    first, _ = planner.first(offers_of(graph, 2.5, 4.5, 2.5))
    assert planner.again(offers_of(graph, 2.5, 4.5, 0)) == {0: range(2), 1: range(2, 6)}
    with pytest.raises(BackendError, match="does not fit on the workers that are left"):
        planner.again(offers_of(graph, 2.5, 0, 2.5))
    assert planner.again(offers_of(graph, 30, 4.5, 2.5)) == first


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("--rpc 192.0.2.1:50052,192.0.2.2:50052", "rpc-server .* `llmsrv worker` command"),
        ("--rpc a;b", "not a host name"),
        ("--rpc a --rpc-token short", "at least 16"),
        ("--rpc a --rpc-listen a:99999", "not HOST:PORT"),
        ("--rpc a --ray-address ray://a:1", "not HOST:PORT"),
        ("--mem 100", "need --rpc"),
    ],
)
def test_wrong_flags(line, why):
    with pytest.raises(StartupError, match=why):
        parse_settings(line.split(), {})


def test_rpc_may_be_repeated():
    assert parse_settings(["--rpc", "a,b", "--rpc", "c"], {"LLAMA_ARG_RPC": "d"}).model.cluster.workers == (
        "a",
        "b",
        "c",
    )


def test_a_worker_explains_rpc_servers_flags():
    with pytest.raises(StartupError, match="joins the front"):
        worker.main(["-H", "127.0.0.1", "-p", "50052"])


def test_a_worker_without_the_cluster_extra_says_what_to_install():
    script = "import sys; sys.modules['cryptography'] = None; from llmsrv.__main__ import main; main()"
    ended = subprocess.run(
        [sys.executable, "-c", script, "worker", "--join", "localhost:1"], capture_output=True, text=True
    )
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert re.search(r"`pip install 'cryptography[^ ]+' 'ray[^ ]+'`", ended.stderr)


def test_a_changed_step_changes_the_graph_format_and_a_mismatch_names_both_sides(monkeypatch):
    before = identity.graph_format()
    monkeypatch.setattr(Span, "_fields", (*Span._fields, "more"))
    after = identity.graph_format()
    monkeypatch.setattr(identity, "own_identity", lambda: {"llmsrv": "1", "graph format": before})
    assert identity.mismatch({"llmsrv": "1", "graph format": before}) is None
    assert identity.mismatch({"llmsrv": "1", "graph format": after}) == (
        f"the front has graph format {before}, and the worker has graph format {after}; install the same on both"
    )


def test_the_graph_format_covers_every_op(monkeypatch):
    own = [kind for kind in ops.Op.__subclasses__() if kind.__module__.rpartition(".")[0] == "llmsrv.graph"]
    digested = []
    monkeypatch.setattr(identity, "_field_names", digested.append)
    identity.graph_format()
    assert MambaScan in own and set(own) <= set(digested)
