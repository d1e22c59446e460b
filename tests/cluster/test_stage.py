"""A worker's side, called directly: its weights, and its checks. Nothing here starts Ray."""

import os
from dataclasses import replace

import numpy as np
import pytest

from llmsrv.backend import BackendError, Batch, LogitsRequest, Move, RunnerOptions, Span
from llmsrv.cluster import calls
from llmsrv.cluster.codec import pack
from llmsrv.cluster.graph_codec import pack_ops
from llmsrv.cluster.runner import least_ranges
from llmsrv.cluster.stage import Stage
from llmsrv.cluster.tensor_store import Store
from llmsrv.cluster.tensors import Stock
from llmsrv.graph import HIDDEN, CacheKind
from llmsrv.models import LoadOptions, load_model
from llmsrv_cpu import CpuBackend
from tests.models.family_cases import CONFIGS
from tests.models.family_files import write_folder
from tests.server.running import tokens

OPTIONS = RunnerOptions(4)


def call(stage, message):
    return calls.read_answer(type(message), stage.call(pack(message)))


def step(batch, hidden):
    return calls.Step(replace(batch, inputs={} if hidden is None else {HIDDEN: hidden}))


def send(receive, stock, tensors):
    for tensor in tensors:
        offset = 0
        for chunk in stock.chunks(tensor):
            receive(tensor, offset, chunk)
            offset += len(chunk)


def loaded(graph, layers, cache, model=None):
    stage, stock = Stage(), Stock()
    options = calls.StageOptions("cpu", threads=1, model=model and str(model), cache_path=str(cache))
    assert call(stage, calls.GetOffer(options, pack_ops(graph), [layers])).weight_bytes[layers] > 0
    parcel = stock.parcel(graph.layer_range(layers.start, layers.stop))
    send(lambda *each: call(stage, calls.Receive(*each)), stock, call(stage, calls.FindMissing(parcel.tensors)))
    call(stage, calls.Load(parcel, OPTIONS))
    return stage


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_every_family_travels_layer_by_layer(tmp_path, name, quantize):
    graph = load_model(write_folder(tmp_path / "model", name), LoadOptions(quantize=quantize)).graph
    batch, result = Batch(tokens(20, 1), [Span(0, 20, [2, 0])], last_hidden_rows=[19]), None
    expected = CpuBackend().compile(graph, OPTIONS).start(batch).collect()
    for layers in least_ranges(graph):
        stage = loaded(graph, layers, tmp_path / "cache", None if quantize else tmp_path / "nowhere")
        own = batch if layers.stop == len(graph.layers) else Batch(batch.tokens, batch.spans)
        result, _ = call(stage, step(own, result and result.outputs[HIDDEN]))
    assert np.array_equal(result.last_hidden, expected.last_hidden)


def rows(count, width=64, kind=np.float32):
    return np.zeros((count, width), kind)


@pytest.mark.parametrize(
    ("kind", "arguments", "why"),
    [
        (step, (Batch([1], [Span(0, 1, [4])]), rows(1)), "outside the pool"),
        (step, (Batch([1], [Span(0, 1, [-1])]), rows(1)), "outside the pool"),
        (step, (Batch([1], [Span(16, 1, [0])]), rows(1)), "past its page table"),
        (step, (Batch([1], [Span(0, 1, [0])]), rows(2)), "does not match"),
        (step, (Batch([1], [Span(0, 1, [0])]), rows(1, 32)), "does not match"),
        (step, (Batch([1], [Span(0, 1, [0])]), rows(1, kind=np.uint8)), "not float32"),
        (step, (Batch([1], [Span(0, 1, [0])], [LogitsRequest(1, 1)]), rows(1)), "outside the batch"),
        (step, (Batch(moves=[Move(0, 60, 16)]), None), "outside the pool"),
        (calls.ExportKv, (np.array([64], np.int32), CacheKind.FULL), "outside the pool"),
        (calls.ImportKv, (np.array([0], np.int32), rows(1, 3, np.uint8), CacheKind.FULL), "does not match"),
        (calls.ReleasePages, (-1,), "outside the pool"),
    ],
)
def test_native_code_never_sees_a_wrong_call(model, tmp_path, kind, arguments, why):
    stage = loaded(load_model(model).graph, range(3, 6), tmp_path)
    stage._loaded = object(), stage._loaded[1]
    with pytest.raises(BackendError, match=why):
        call(stage, kind(*arguments))
    with pytest.raises(BackendError, match="holds no layers"):
        call(stage, calls.ExportKv(np.array([0], np.int32), CacheKind.FULL))


def test_only_what_differs_is_sent_and_a_damaged_cache_is_repaired(model, tmp_path):
    stock, data = Stock(), bytearray(model.read_bytes())
    tensors = stock.parcel(load_model(model).graph).tensors
    data[tensors[3].offset] ^= 1
    (copy := tmp_path / "copy.gguf").write_bytes(data)
    store = Store(copy, tmp_path, 1 << 30)
    assert store.missing(tensors) == [tensors[3]]
    with pytest.raises(BackendError, match="damaged"):
        store.receive(tensors[3], 0, np.zeros(tensors[3].size, np.uint8))
    assert store.missing(tensors) == [tensors[3]]
    send(store.receive, stock, [tensors[3]])
    assert Store(copy, tmp_path, 1 << 30).missing(tensors) == []


def test_the_cache_keeps_to_its_cap_and_never_drops_what_is_needed(model, tmp_path):
    stock, graph = Stock(), load_model(model).graph
    layers = [stock.parcel(graph.layer_range(at, at + 1)).tensors for at in range(1, 4)]
    store = Store(tmp_path / "nowhere", tmp_path, 2 * sum(tensor.size for tensor in layers[0]))
    for age, tensors in enumerate(layers):
        send(store.receive, stock, store.missing(tensors))
        for tensor in tensors:
            os.utime(tmp_path / "tensors-1" / tensor.digest, (age, age))
    kept = {path.name for path in (tmp_path / "tensors-1").iterdir()}
    assert kept == {tensor.digest for tensors in layers[1:] for tensor in tensors}


def test_a_cache_that_cannot_be_written_names_the_fix(model, tmp_path):
    stock = Stock()
    tensors = stock.parcel(load_model(model).graph).tensors
    store = Store(tmp_path / "nowhere", model, 1 << 30)
    with pytest.raises(BackendError, match="another --cache-path"):
        send(store.receive, stock, store.missing(tensors))
