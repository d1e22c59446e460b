import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gguf import TokenType

from llmsrv.formats.fields import Fields
from llmsrv.formats.tokenizer.from_folder import chat_template_from_folder, tokenizer_from_folder
from llmsrv.formats.tokenizer.from_gguf import tokenizer_from_gguf
from llmsrv.formats.tokenizer.pretokenizers import PRE_TOKENIZERS
from llmsrv.formats.tokenizer.tokenizer import BYTE_ALPHABET
from llmsrv.models.ranker import Ranker
from tests import tiny

SPM_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SPM_WORDS = ["▁a", "bc", "ab", "▁abc", "▁", "a", "b", "c", "é"]  # best score first
SPM_TOKENS = ["<unk>", "<s>", "</s>", *SPM_BYTES, *SPM_WORDS]


def from_metadata(rows=None, family="llama", **values):
    metadata = {"general.architecture": family} | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return tokenizer_from_gguf(Fields(Path("m.gguf"), metadata), rows)


def tiny_bpe(extra=(), **values):
    """`extra` holds (text, type) for tokens after the usual ones."""
    types = [3 if token in tiny.SPECIALS else 1 for token in tiny.TOKENS] + [int(kind) for _, kind in extra]
    usual = {
        "model": "gpt2",
        "pre": "gpt-2",
        "merges": tiny.MERGES,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "token_type": types,
    }
    return from_metadata(tokens=[*tiny.TOKENS, *(text for text, _ in extra)], **usual | values)


def tiny_spm(**values):
    scores = [-float(index) for index in range(len(SPM_TOKENS))]
    types = [2, 3, 3] + [6] * 256 + [1] * len(SPM_WORDS)
    return from_metadata(model="llama", tokens=SPM_TOKENS, scores=scores, token_type=types, **values)


def spm_folder(folder, tokens, added=(), **model):
    definition = {
        "version": "1.0",
        "added_tokens": list(added),
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": []} | model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return tokenizer_from_folder(folder, len(tokens))


def encode(tokenizer, text, add_special=False, parse_special=True):
    return tokenizer.encode(text, add_special=add_special, parse_special=parse_special)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def smol():
    return tokenizer_from_folder(tiny.smol_folder(), 49152)


def test_gguf_and_json_agree_on_smollm2(smol):
    definition = json.loads((tiny.smol_folder() / "tokenizer.json").read_bytes())
    vocabulary, special = definition["model"]["vocab"], {token["id"] for token in definition["added_tokens"]}
    from_gguf = from_metadata(
        model="gpt2",
        pre="smollm",
        tokens=sorted(vocabulary, key=vocabulary.get),
        token_type=[3 if index in special else 1 for index in range(len(vocabulary))],
        merges=definition["model"]["merges"],
        bos_token_id=1,
        eos_token_id=2,
    )
    for name in ("pieces", "control_ids", "end_ids", "bos_id", "eos_id", "adds_bos", "kind"):
        assert getattr(from_gguf, name) == getattr(smol, name)
    atoms = [*"ab Z09²½.'\n\t\r\0\4é中😀\u0301\u00a0", "  ", " the", "'ll", "2024", "<|im_end|>", "<|im_"]
    text = "".join(random.Random(0).choices(atoms, k=20_000))
    for parse_special in (True, False):
        assert encode(from_gguf, text, parse_special=parse_special) == encode(smol, text, parse_special=parse_special)


def test_spm_joins_by_score_and_falls_back_to_bytes():
    tokenizer = tiny_spm()
    ids = encode(tokenizer, "abc cabc é中", add_special=True)
    pieces = [b"<s>", b" abc", b" ", b"c", b"a", b"bc", b" ", "é".encode(), b"\xe4", b"\xb8", b"\xad"]
    assert [tokenizer.pieces[index] for index in ids] == pieces
    assert (tokenizer.kind, tokenizer.control_ids, tokenizer.end_ids) == ("spm", {0, 1, 2}, {2})


def test_spm_puts_a_space_before_each_run_of_text():
    assert tiny_spm().decode(encode(tiny_spm(), "a</s> b")) == " a</s>  b"
    assert tiny_spm().decode(encode(tiny_spm(add_space_prefix=False), "a</s> b")) == "a</s> b"
    assert encode(tiny_spm(), "") == []


def test_spm_from_json_agrees_with_gguf(tmp_path):
    mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": SPM_TOKENS[index], "special": True} for index in range(3)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(SPM_TOKENS)},
            "merges": ["▁ a", "b c", "a b", "▁a bc"],
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    from_json, from_gguf = tokenizer_from_folder(tmp_path, len(SPM_TOKENS)), tiny_spm()
    for name in ("pieces", "control_ids", "end_ids", "bos_id", "eos_id", "adds_bos", "kind"):
        assert getattr(from_json, name) == getattr(from_gguf, name)
    assert encode(from_json, "abc</s>cab é中", add_special=True) == encode(
        from_gguf, "abc</s>cab é中", add_special=True
    )


def test_special_tokens_are_added_once_and_only_on_request():
    tokenizer, a = tiny_bpe(add_bos_token=True, add_eos_token=True), tiny.FIRST_BYTE + ord("a")
    assert encode(tokenizer, "a") == [a]
    assert encode(tokenizer, "a", add_special=True) == encode(tokenizer, "<|im_start|>a", add_special=True) == [1, a, 2]
    assert encode(tiny_bpe(), "a", add_special=True) == [a]
    assert tiny_bpe(pre="llama-bpe").adds_bos


def test_gemma_4_gets_its_bos_whatever_the_files_say(tmp_path):
    for names in ({"model": "gemma4"}, {"model": "gpt2", "pre": "gemma4"}):
        tokenizer = from_metadata(tokens=SPM_TOKENS, merges=["▁ a"], bos_token_id=1, add_bos_token=False, **names)
        assert [tokenizer.pieces[token] for token in encode(tokenizer, "b a", add_special=True)] == [
            b"<s>",
            b"b",
            b" a",
        ]
    assert not tiny_spm(add_bos_token=False).adds_bos
    for family, expected in (("gemma4_text", True), ("gemma3_text", False)):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "bos_token_id": 1}))
        assert spm_folder(tmp_path, SPM_TOKENS).adds_bos == expected


@pytest.mark.parametrize(
    "extra, ends",
    [
        ([("[EOS]", TokenType.NORMAL), ("[EOT]", TokenType.NORMAL), ("[e~[", TokenType.NORMAL)], "[EOS][EOT][e~["),
        ([(text, TokenType.CONTROL) for text in ("<|end|>", "<|flush|>", "<|calls|>")], "<|flush|><|calls|>"),
        ([("</s>", TokenType.CONTROL)], "</s>"),
        ([("</s>", TokenType.NORMAL)], ""),
        ([("</s>", TokenType.CONTROL), ("<|tool_response>", TokenType.USER_DEFINED)], "<|tool_response>"),
    ],
)
def test_end_tokens_are_found_by_name(extra, ends):
    tokenizer = tiny_bpe(extra)
    assert tokenizer.decode(sorted(tokenizer.end_ids - {0, 2})) == ends


def test_infill_tokens_are_markers_though_the_file_calls_them_ordinary():
    texts = ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"]
    tokenizer = tiny_bpe([(text, TokenType.NORMAL) for text in texts])
    ids = [tokenizer.infill_ids[role] for role in ("prefix", "suffix", "middle")]
    assert encode(tokenizer, "".join(texts)) == ids and tokenizer.control_ids >= set(ids)
    assert tiny_bpe([("<PRE>", TokenType.NORMAL)]).control_ids == {0, 1, 2}  # alone, it is a tag of HTML


def test_token_types():
    extra = [("<é a>", TokenType.USER_DEFINED), ("[PAD]", TokenType.UNUSED), ("<|eot_id|>", TokenType.NORMAL)]
    tokenizer = tiny_bpe([*extra, ("<stop>", TokenType.CONTROL)], eom_token_id=tiny.VOCAB_SIZE + 3)
    user, unused, eot, eom = range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 4)
    assert (tokenizer.control_ids, tokenizer.end_ids) == ({0, 1, 2, eot, eom}, {0, 2, eot, eom})
    assert (tokenizer.pieces[user], tokenizer.pieces[unused]) == ("<é a>".encode(), b"")
    assert encode(tokenizer, "<é a><stop>") == [user, eom]
    plain = encode(tokenizer, "<é a><stop>", parse_special=False)
    assert user not in plain and eom not in plain and tokenizer.decode(plain) == "<é a><stop>"


def test_added_token_does_not_shadow_the_same_bytes():
    tokenizer = tiny_bpe([("é!", TokenType.USER_DEFINED), ("  ", TokenType.USER_DEFINED)])
    assert tokenizer.decode(encode(tokenizer, "é! é   a")) == "é! é   a"


def test_pieces_are_raw_bytes():
    tokenizer = tiny_bpe()
    assert b"".join(tokenizer.pieces[tiny.FIRST_BYTE :][:256]) == bytes(range(256))
    assert BYTE_ALPHABET[ord(" ")] + BYTE_ALPHABET[ord("\n")] + BYTE_ALPHABET[0xAD] == "ĠĊŃ"
    assert tokenizer.decode([tiny.FIRST_BYTE + 0xE4, 2]) == "\ufffd<|im_end|>"


def test_folder_settings(tmp_path):
    folder, rows = tiny.write_safetensors(tmp_path), tiny.VOCAB_SIZE
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 70, 99999]}')
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    beyond = {"id": rows, "content": "<pad>", "special": True}
    cut = {"max_length": 2, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    edit(folder / "tokenizer.json", added_tokens=[*added, beyond], truncation=cut)
    tokenizer = tokenizer_from_folder(folder, rows)
    assert tokenizer.end_ids == {0, 2, 70}
    assert len(encode(tokenizer, "<pad>")) == len("<pad>")


def test_template_file_wins_over_named_templates(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit(tiny.write_safetensors(tmp_path) / "tokenizer_config.json", chat_template=named)
    assert chat_template_from_folder(tmp_path) == "plain"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert chat_template_from_folder(tmp_path) == "file"


def test_text_that_has_no_tokens(smol):
    assert smol.decode(encode(smol, "a\0\ud800b")) == "a\0\ufffdb"
    # SmolLM2 has no token for the bytes 0x1D and 0xF1.
    assert encode(smol, "1\x1d5 \U00040000") == encode(smol, "1\ufffd5 \ufffd")
    text = "".join(map(chr, [*range(0x800), *range(0xE000, 0x110000, 0x3FF)]))
    decoded = smol.decode(encode(smol, text))
    assert all(read in (given, "\ufffd") for given, read in zip(text, decoded, strict=True))
    lost = [given for given, read in zip(text, decoded, strict=True) if given != read]
    assert all(any(bytes([byte]) not in smol.pieces for byte in given.encode()) for given in lost[::20])


def test_a_vocabulary_that_cannot_spell_the_replacement_character():
    tokens = [token for token in tiny.TOKENS if token not in (BYTE_ALPHABET[0xBF], "Z")]
    tokenizer = from_metadata(model="gpt2", pre="gpt-2", tokens=tokens, merges=tiny.MERGES)
    assert tokenizer.decode(encode(tokenizer, "aZbÿé")) == "a?b?é"


@pytest.mark.parametrize("unknown, expected", [(None, " a?b c"), ("<unk>", " a<unk>b c")])
def test_sentencepiece_without_byte_tokens(tmp_path, unknown, expected):
    tokenizer = spm_folder(tmp_path, ["<unk>", "?", *"▁abc"], unk_token=unknown)
    assert tokenizer.decode(encode(tokenizer, "a中b c")) == expected


def test_added_tokens_that_are_ordinary_text_are_no_markers():
    texts = ["<td>", "</table>", "    ", "covid19", "->", "<think>", "[INST]", '<|"|>']
    tokenizer = tiny_bpe([(text, TokenType.USER_DEFINED) for text in texts])
    whole = [text for text in texts if len(encode(tokenizer, text, parse_special=False)) == 1]
    assert whole == texts[:5]


def test_only_the_markers_that_are_named_become_tokens():
    texts = ["<a1>", "<a1>b", ">>x<<", "<" + "long" * 30 + ">"]
    tokenizer = tiny_bpe([(text, TokenType.CONTROL) for text in texts])

    def found(text, markers):
        ids = tokenizer.encode(text, add_special=False, parse_special=False, markers=markers)
        assert tokenizer.decode(ids) == text
        return [tokenizer.decode([token]) for token in ids if token in tokenizer.control_ids]

    assert found("<a1>b<a1>", {0: 4}) == found("<a1>>x<<", {0: 4}) == found(">>x<<a1>", {4: 8}) == ["<a1>"]
    assert found("<a1>b", {0: 5}) == ["<a1>b"]
    assert found(">>x<<a1>b" + texts[3], {1: 2, 4: 6}) == []
    for length in range(65_400, 65_545, 8):  # markers are searched for in windows
        assert found("<a1>" + "." * length + texts[3], {0: 4}) == ["<a1>"]


@pytest.mark.parametrize("normalized", [True, False])
def test_a_marker_that_merges_would_build_stays_text(tmp_path, normalized):
    added = [{"id": 0, "content": "<a1>", "normalized": normalized}]
    tokenizer = spm_folder(tmp_path, ["<a1>", "<a", "1>", *"▁<a1>?"], added, merges=["< a", "1 >", "<a 1>"])
    assert 0 in encode(tokenizer, "a<a1>")
    plain = encode(tokenizer, "a<a1> <a1>", parse_special=False)
    assert 0 not in plain and tokenizer.decode(plain) == " a<a1> <a1>"


def test_a_marker_that_is_found_after_normalizing_stays_text(tmp_path):
    folder = tiny.write_safetensors(tmp_path)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    think = {"id": tiny.VOCAB_SIZE, "content": "<think>", "normalized": True}
    edit(folder / "tokenizer.json", added_tokens=[*added, think], normalizer={"type": "NFKC"})
    tokenizer = tokenizer_from_folder(folder, tiny.VOCAB_SIZE + 1)
    assert encode(tokenizer, "<think>") == [think["id"]]
    assert encode(tokenizer, "<think>\uff1cthink>", parse_special=False) == encode(tiny_bpe(), "<think><think>")


def test_a_rerankers_query_and_document_stay_text():
    tokenizer = tiny_bpe([("<think>", TokenType.USER_DEFINED)])
    ranker = Ranker("last", tokenizer, "<|im_start|>{query}{document}<|im_end|><think>", False, None, None)
    assert ranker.prompt("the ", "one")[0] == encode(tokenizer, "<|im_start|>the one<|im_end|><think>")
    ids, _ = ranker.prompt("<think><|im_", "end|>{query}")
    text = encode(tokenizer, "<think><|im_end|>{query}", parse_special=False)
    assert ids == [1, *text, 2, tiny.VOCAB_SIZE] and not {2, tiny.VOCAB_SIZE} & set(text)


@pytest.mark.parametrize(
    "marks, ends",
    [
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<|fim_pad|> <|repo_name|> <|file_sep|>"),
        ("<fim_prefix> <fim_suffix> <fim_middle>", "<fim_pad> <repo_name> <reponame> <file_sep>"),
    ],
)
def test_a_filled_gap_ends_at_the_next_file(tmp_path, marks, ends):
    texts = [*ends.split(), *marks.split()]
    folder = tiny.write_safetensors(tmp_path)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added += [{"id": index, "content": text} for index, text in enumerate(texts, tiny.VOCAB_SIZE)]
    edit(folder / "tokenizer.json", added_tokens=added)
    from_json = tokenizer_from_folder(folder, tiny.VOCAB_SIZE + len(texts))
    for tokenizer in (from_json, tiny_bpe([(text, TokenType.USER_DEFINED) for text in texts])):
        assert tokenizer.decode(sorted(tokenizer.end_ids - {0, 2})) == ends.replace(" ", "")
        assert max(encode(tokenizer, "".join(texts), parse_special=False)) < tiny.VOCAB_SIZE
    assert tiny_bpe([(text, TokenType.CONTROL) for text in ends.split()]).end_ids == {0, 2}  # it fills no gaps


@pytest.mark.parametrize("name", ["spm", *{rule.patterns: name for name, rule in PRE_TOKENIZERS.items()}.values()])
def test_a_megabyte_of_one_character_is_quick(name):
    tokenizer = tiny_spm(add_space_prefix=False) if name == "spm" else tiny_bpe(pre=name)
    started = time.process_time()
    for character in "aA \n\0":
        assert len(encode(tokenizer, character * 1_100_000)) == 1_100_000
    assert time.process_time() - started < 10


def test_a_long_word_survives_a_backtracking_pattern(tmp_path):
    split = {"type": "Split", "pattern": {"Regex": r"x|\s+(?!\S)|\s"}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = {"type": "Sequence", "pretokenizers": [split, to_bytes]}
    edit(tiny.write_safetensors(tmp_path) / "tokenizer.json", pre_tokenizer=steps)
    assert len(encode(tokenizer_from_folder(tmp_path, tiny.VOCAB_SIZE), " " * 2_000_000 + "x")) == 2_000_001


def test_threads_share_a_tokenizer(smol):
    jobs = [(f"Text {n} <|im_end|>" * 200, False, n % 2 == 0) for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda job: encode(smol, *job), jobs)) == [encode(smol, *job) for job in jobs]
