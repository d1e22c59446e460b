"""What Qwen4 has beyond the other families: sparse attention, and an n-gram table that stays in its file."""

from dataclasses import replace

import numpy as np
import pytest

from llmsrv.backend import Batch, RunnerOptions, Span
from llmsrv.formats.overrides import Override
from llmsrv.graph import HIDDEN, Graph, KvFormat, NgramRows, StateCache, Weight
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.models import LoadOptions, load_model
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests.engine.rig import GRAPHS, VOCABULARY_SIZE, Rig, ask, bits, fingerprint_of, prompt_of
from tests.models.cases import log_probabilities
from tests.models.family_cases import CONFIGS
from tests.models.family_files import folder_tensors, write_file, write_folder
from tests.models.test_families import on_cpu

RATIOS, BUDGET = "qwen4exp.attention.compress_ratios", "qwen4exp.attention.indexer.top_k"


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Gives a model whose tokens see more than one tile of attention, under the name by which a Rig finds it."""
    path = write_file(tmp_path_factory.mktemp("qwen4") / "model.gguf", "qwen4exp", "Q8_0", metadata={BUDGET: 260})
    whole = load_model(path).graph
    logits = replace(whole.logits, weight=whole.logits.weight.take(range(VOCABULARY_SIZE)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(GRAPHS, "qwen4exp", replace(whole, head=(*whole.head[:-1], logits)))
        yield whole


def test_a_file_without_block_sizes_attends_to_every_token_until_an_override_gives_them(tmp_path):
    zeros = write_file(tmp_path / "zeros.gguf", "qwen4exp", metadata={RATIOS: [0, 0, 0]})
    (warning,) = load_model(zeros).warnings
    assert f"--override-kv {RATIOS}=int:N" in warning
    dense, sparse = on_cpu(zeros), on_cpu(write_file(tmp_path / "model.gguf", "qwen4exp"))
    np.testing.assert_array_equal(on_cpu(zeros, LoadOptions(overrides=(Override(RATIOS, 4),))), sparse)
    np.testing.assert_array_equal(on_cpu(write_file(tmp_path / "all.gguf", "qwen4exp", metadata={BUDGET: 40})), dense)
    # The first block is dropped when the fourth is whole, so the oracles' later rows do test the choice.
    distances = np.abs(log_probabilities(dense) - log_probabilities(sparse)).max(axis=1)
    assert not distances[:15].any() and distances[15:].min() > 0.04


def test_no_bit_depends_on_chunks_or_threads(graph):
    tokens = np.random.default_rng(0).integers(0, 9, 400).tolist()

    def last_hidden(threads, ends):
        runner = CpuBackend().compile(graph, RunnerOptions(25, KvFormat(), threads))
        batches = (
            Batch(tokens[start:end], [Span(start, end - start, list(range(25)))], last_hidden_rows=range(end - start))
            for start, end in zip([0, *ends], ends, strict=False)
        )
        return np.concatenate([runner.start(batch).collect().last_hidden for batch in batches])

    np.testing.assert_array_equal(last_hidden(1, [400]), last_hidden(3, [1, 2, 7, 262, 263, 264, 265, 399, 400]))


def test_preemption_and_the_disk_tier_keep_the_bits_of_a_quantized_cache(graph, tmp_path):
    def restarted():
        disk = DiskTier(tmp_path, 1 << 26, fingerprint_of("q8_0", "qwen4exp"))
        return Rig(41, 2, 384, disk, "q8_0", model="qwen4exp", step_tokens=99)

    rig = restarted()
    jobs = [rig.submit(ask(prompt_of(300, seed), 50, seed)) for seed in (1, 2)]
    rig.drain()
    assert rig.engine.stats.preemptions
    assert [bits(job.result) for job in jobs] == [bits(rig.solo(job.request)) for job in jobs]
    rig.engine.disk.flushed().result()
    again = restarted().run(jobs[0].request)
    assert again.cached_tokens >= 256 and bits(again) == bits(jobs[0].result)


def test_a_table_is_read_where_it_lies_and_takes_no_memory(tmp_path):
    rows = 20_000_000  # of one published head, whose bytes pass 2**32
    data = np.memmap(tmp_path / "table", np.float16, "w+", shape=(rows, 160))
    data[(7 * 3**30 ^ 2 * 5**20) % 1000 + rows - 1000] = np.arange(160)
    table = Weight("table", "F16", data.shape, data.view(np.uint8))
    op = NgramRows("y", StateCache("tokens", 1), (table,), (3**30, 5**20), (1000,), (rows - 1000,), 2)
    graph = Graph(1, (), ((op,),), ())
    assert CpuBackend().weight_bytes(graph) == 0
    runner = CpuBackend().compile(graph, RunnerOptions(1))
    del data, table, op, graph
    inputs = {HIDDEN: np.zeros((1, 1), np.float32)}
    found = runner.start(Batch([7], [Span(0, 1, [0])], inputs=inputs)).collect().outputs[HIDDEN]
    np.testing.assert_array_equal(found, [np.arange(160)])
    with pytest.raises(ValueError, match="tokens do not match"):
        runner.start(Batch([], [Span(0, 1, [0])], inputs=inputs))


def test_a_table_may_be_in_one_tensor(tmp_path):
    tensors = folder_tensors("qwen4exp")
    shards = [name for name in tensors if ".shard_" in name]
    tensors[shards[0].replace(".shard_0", "")] = np.concatenate([tensors.pop(name) for name in shards])
    np.testing.assert_array_equal(
        on_cpu(write_folder(tmp_path / "whole", "qwen4exp", tensors=tensors)),
        on_cpu(write_folder(tmp_path / "shards", "qwen4exp")),
    )


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("ple.head_offsets", [0, 100], "heads do not fit the 128 rows"),
        ("ple.head_vocab_sizes", [53, 0], "heads do not fit"),
        ("ple.layer_multipliers", [3, 5], "layer_multipliers must be 3 whole numbers"),
        ("ple.layers", [3], "among the 3 layers"),
        ("ple.layers", [0, 1], "several layers"),
        ("ple.ngram_size", 1, "between 2 and"),
        ("hyper_connection.count", 1, "from 2 to"),
        ("attention.indexer.top_k", 13, "13 tokens in blocks of 4"),
        ("attention.indexer.key_length", 24, "indexer of 24 dimensions"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(tmp_path, key, value, message):
    with pytest.raises(StartupError, match=message):
        load_model(write_file(tmp_path / "model.gguf", "qwen4exp", metadata={f"qwen4exp.{key}": value}))


@pytest.mark.parametrize("change", [{"indexer_kv_heads": 2}, {"output_gate_type": "tanh"}])
def test_a_variant_is_refused_by_name(tmp_path, change):
    with pytest.raises(StartupError, match=next(iter(change))):
        load_model(write_folder(tmp_path, "qwen4", config=CONFIGS["qwen4"] | change))
