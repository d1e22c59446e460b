"""DeepSeek V4 against what the two oracles gave, in the forms that files take, and in the engine."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from llmsrv.backend import BackendError, Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.backend.pipeline import LocalStage, Pipeline
from llmsrv.cluster.graph_codec import pack_ops, unpack_ops
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.graph import CacheKind, KvFormat, PairRope
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.graph.passes import Cut, cut, lower
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.models import LoadOptions, RopeFlags, load_model
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from llmsrv_cupy.capabilities import CAPABILITIES as CUDA
from llmsrv_mlx.capabilities import CAPABILITIES as MLX
from tests.engine.rig import GRAPHS, VOCABULARY_SIZE, Rig, ask, bits, fingerprint_of, prompt_of
from tests.models.cases import log_probabilities, logits_of
from tests.models.deepseek4_case import CONFIG, NAME, PROMPT, folder_tensors, sampled, write_file, write_folder
from tests.models.deepseek4_weights import as_published, published_name
from tests.models.family_files import read_record
from tests.models.test_families import TOLERANCES


def on_cpu(path):
    return sampled(log_probabilities(logits_of(load_model(path), PROMPT, CpuBackend())))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp(NAME) / "model.gguf")


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Gives a quantized model's graph, which a Rig finds under NAME."""
    whole = load_model(write_file(tmp_path_factory.mktemp(NAME) / "model.gguf", "Q8_0")).graph
    logits = replace(whole.logits, weight=whole.logits.weight.take(range(VOCABULARY_SIZE)))  # the rig's tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(GRAPHS, NAME, replace(whole, head=(*whole.head[:-1], logits)))
        yield GRAPHS[NAME]


def test_the_cpu_gives_what_both_oracles_gave(file, tmp_path):
    for oracle, path in {"transformers": write_folder(tmp_path), "llama.cpp": file}.items():
        np.testing.assert_allclose(on_cpu(path), read_record(NAME)[oracle], atol=TOLERANCES[oracle], err_msg=oracle)


def test_the_published_names_and_settings_give_the_same_model(tmp_path):
    tensors = {published_name(name): values for name, values in folder_tensors().items()}
    tensors |= {"mtp.0.enorm.weight": np.ones(64, np.float32), "layers.0.ffn.gate.bias": np.ones(4, np.float32)}
    found = on_cpu(write_folder(tmp_path, config=CONFIG, tensors=tensors))
    np.testing.assert_allclose(found, read_record(NAME)["transformers"], atol=TOLERANCES["transformers"])


@pytest.mark.parametrize("change", [{"index_topk": 9}, {"compress_rope_theta": 500.0}])
def test_the_record_can_tell_a_small_change(tmp_path, change):
    found = on_cpu(write_folder(tmp_path, config=CONFIG | change))
    assert np.abs(np.subtract(found, read_record(NAME)["llama.cpp"])).max() > 2 * TOLERANCES["llama.cpp"]


def test_a_count_of_mtp_layers_that_the_file_lacks_and_a_bias_for_images_are_left_alone(file, tmp_path):
    extras = {"blk.2.exp_probs_b_vl.bias": np.ones(4)}
    other = write_file(tmp_path / "model.gguf", metadata={"deepseek4.nextn_predict_layers": 1}, tensors=extras)
    first, second = (fingerprint(load_model(path).graph, KvFormat(), "") for path in (file, other))
    assert first == second


def test_the_digests_of_the_weights_are_the_released_ones(file, tmp_path):
    digests = [
        fingerprint(load_model(path).graph, KvFormat(), "").model.hex() for path in (file, write_folder(tmp_path))
    ]
    assert digests == ["5f45cdcd34e5bdcc401c216a7a48963e", "fa4f81ec7cc05e1d1de79709a08f8bf4"]


def test_the_flag_for_the_base_is_for_plain_layers_and_the_others_are_for_compressed_ones(file):
    def slowest(**flags):
        layers = load_model(file, LoadOptions(RopeFlags(**flags))).graph.layers
        return np.array(
            [next(op for op in each if isinstance(op, PairRope)).rotation.frequencies[-1] for each in layers]
        )

    np.testing.assert_allclose(slowest(rope_scale=8) / slowest(), [0.5, 0.5, 1])
    np.testing.assert_allclose(slowest(rope_freq_base=5000) / slowest(), [1, 1, 10 ** (-30 / 32)])
    with pytest.raises(StartupError, match="leave out --yarn-attn-factor"):
        slowest(yarn_attn_factor=1.2)


def test_the_published_quantization_is_refused_with_the_fix(tmp_path):
    config = CONFIG | {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(StartupError, match=r"quantized by .fp8. are not supported; use a GGUF build"):
        load_model(write_folder(tmp_path, config=config, tensors=as_published(folder_tensors())))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"metadata": {"deepseek4.attention.compress_ratios": [4, 8, 0]}}, "one of 0, 4, 128 for each of 3 layers"),
        ({"metadata": {"deepseek4.swiglu_clamp_exp": [1.0]}}, "0 or more for each of 3 layers"),
        ({"metadata": {"deepseek4.expert_gating_func": 2}}, "expert_gating_func 2 is not supported"),
        ({"tensors": {"blk.1.ffn_gate_tid2eid.weight": np.full((CONFIG["vocab_size"], 2), 4)}}, "numbers of 4 experts"),
    ],
)
def test_a_file_that_it_cannot_follow_is_refused(tmp_path, changes, words):
    with pytest.raises(StartupError, match=words):
        load_model(write_file(tmp_path / "model.gguf", **changes))


@pytest.mark.parametrize("can", [CUDA, MLX], ids=lambda can: can.backend)
def test_a_gpu_refuses_it_by_name(graph, can):
    with pytest.raises(BackendError, match=r"this model's CollapseStreams; .*--device none"):
        lower(graph, can)


def test_a_token_takes_its_share_of_each_entry_and_no_more(graph):
    assert KvFormat().cell_bytes(graph) == 2 * ((128 + 64) / 4 + 128 / 128)
    with pytest.raises(BackendError, match="-ctv q8_0 needs -ctk q8_0"):
        KvFormat("f16", "q8_0").sizes(graph)


def test_no_chunk_thread_or_stage_of_a_cluster_changes_a_bit(graph):
    def run(segments, threads, chunk):
        options, tokens, logits = RunnerOptions(25, threads=threads), PROMPT[:394], []
        stages = [LocalStage(CpuBackend().compile(each, options), 1, KvFormat().sizes(each)) for each in segments]
        with closing(Pipeline(stages)) as pipeline:
            for start in range(0, len(tokens), chunk):
                own = tokens[start : start + chunk]
                batch = Batch(
                    own, [Span(start, len(own), range(25))], [LogitsRequest(row, 0) for row in range(len(own))]
                )
                logits += [each.all_logits.tobytes() for each in pipeline.start(batch).collect().scores]
            cells = np.arange(len(tokens), dtype=np.int32)
            return logits, pipeline.export_kv(cells).tobytes(), pipeline.export_kv(cells[:1], CacheKind.STATE).tobytes()

    sent = [unpack_ops(pack_ops(each), each.weights().__getitem__) for each in cut(graph, [Cut(1), Cut(2)])]
    assert run(sent, 2, 3) == run([graph], 1, 394)


@pytest.mark.parametrize("kv_type", ["f16", pytest.param("q8_0", marks=pytest.mark.slow)])
def test_a_crowd_with_draft_tokens_preemption_and_shifts_equals_each_solo_run(graph, kv_type):
    rig = Rig(27, 3, 272, model=NAME, kv_type=kv_type, draft="model", step_tokens=50, context_shift=True)
    requests = [ask(prompt_of(length, length), 40, heat=0, keep=3, discard=9) for length in (250, 110, 20)]
    jobs = [rig.submit(request) for request in requests]
    rig.drain()
    assert [bits(job.result) for job in jobs] == [bits(rig.solo(job.request)) for job in jobs]
    assert any(job.result.accepted_tokens for job in jobs) and jobs[0].result.dropped_tokens
    assert rig.engine.stats.preemptions


def test_prompts_that_part_within_a_block_share_the_pages_before(graph):
    """The second goes on from the checkpoint at 256, and the third from the page where the second parted."""
    rig, shared = Rig(64, model=NAME), prompt_of(301, 1)
    requests = [ask(shared + prompt_of(90, seed), 3) for seed in (2, 3, 4)]
    results = [rig.run(request) for request in (*requests, requests[0])]
    assert [result.cached_tokens for result in results] == [0, 256, 288, 383]
    assert list(map(bits, results)) == [*(bits(rig.solo(request)) for request in requests), bits(results[0])]


def test_a_restored_slot_goes_on_with_the_same_bits(graph, tmp_path):
    saver, restorer = Rig(28, model=NAME), Rig(28, model=NAME)
    folder = SlotFolder(tmp_path, fingerprint_of(model=NAME))
    saver.run(ask(prompt_of(298, 1), 4, slot=0))
    held = saver.held(0)
    saver.save(folder, "slot", held)
    saved = folder.load("slot", 448, VOCABULARY_SIZE)
    assert restorer.run(Request(Prompt(saved.tokens), 0, slot=1), saved.kv).cached_tokens == len(held)
    turn = ask(held + prompt_of(90, 2), 4)
    result = restorer.run(turn)
    assert bits(result) == bits(saver.solo(turn)) and result.cached_tokens == len(held)


def test_the_disk_tier_outlives_a_restart_with_the_same_bits(graph, tmp_path):
    def restarted():
        return Rig(28, disk=DiskTier(tmp_path, 1 << 26, fingerprint_of(model=NAME), graph.window), model=NAME)

    request = ask(prompt_of(390, 1), 4)
    expected = bits((first := restarted()).run(request))
    first.engine.disk.flushed().result()
    result = restarted().run(request)
    assert bits(result) == expected and result.cached_tokens == 256
