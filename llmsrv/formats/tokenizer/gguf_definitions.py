"""Writes the normalizer, pre-tokenizer and model of a tokenizer.json, for each kind of GGUF vocabulary."""

import base64
from typing import Any

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError
from llmsrv.formats.tokenizer.charsmap import check_charsmap
from llmsrv.formats.tokenizer.pretokenizers import PreTokenizer
from llmsrv.formats.tokenizer.tokenizer import SPM_SPACE
from llmsrv.formats.tokenizer.unigram import guarded_pieces

_LONGEST_SPM_TOKEN = 256  # finding a token's merges takes time quadratic in its length


def per_token(metadata: Fields, name: str, kind: Any, count: int, default: Any) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}", list[kind], [default] * count)
    if len(values) != count:
        raise BadFileError(metadata.path, f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens")
    return values


def bpe_definition(metadata: Fields, vocabulary: dict[str, int], rule: PreTokenizer) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in rule.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = metadata.get("tokenizer.ggml.merges", list[str])
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": rule.whole_words},
    }


def wordpiece_definition(metadata: Fields, vocabulary: dict[str, int], unknown: str) -> dict[str, Any]:
    lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "lowercase": lowercase}
    strips = metadata.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    spelling = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "strip_accents": strips, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": vocabulary, **spelling},
    }


def unigram_definition(
    metadata: Fields, tokens: list[str], marker_ids: set[int], unknown_id: int | None
) -> dict[str, Any]:
    steps: list[dict[str, Any]] = []
    key = "tokenizer.ggml.precompiled_charsmap"
    if listed := metadata.get(key, list[int], []):
        if min(listed) < -128 or max(listed) > 255:
            raise BadFileError(metadata.path, f"{key} is not a list of bytes")
        charsmap = bytes(byte & 0xFF for byte in listed)
        check_charsmap(metadata.path, charsmap)
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    merges_spaces = metadata.get("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    if merges_spaces:
        steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": ""})
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, False) or merges_spaces:
        steps.append({"type": "Prepend", "prepend": SPM_SPACE})
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": SPM_SPACE})
    scores = per_token(metadata, "scores", float, len(tokens), 0.0)
    pieces, guards = guarded_pieces(metadata.path, list(zip(tokens, scores, strict=True)), marker_ids)
    # Words are much quicker one by one, which changes nothing unless a piece spans two.
    words = {"type": "Split", "pattern": {"String": SPM_SPACE}, "behavior": "MergedWithNext", "invert": False}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*steps, *guards]},
        "pre_tokenizer": None if any(SPM_SPACE in token[1:] for token in tokens) else words,
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown_id},
    }


def _derived_merges(metadata: Fields, vocabulary: dict[str, int], count: int, control: set[int]) -> list[Any]:
    """Derives the merges with which BPE joins, as SentencePiece does, the neighbours that make the best token."""
    scores = per_token(metadata, "scores", float, count, 0.0)
    ranked = [
        # Equal scores (runs of spaces) are joined leftmost first, which preferring the longer left part reproduces.
        (-scores[index], -cut, index, token[:cut], token[cut:])
        for token, index in vocabulary.items()
        if index not in control and len(token) <= _LONGEST_SPM_TOKEN
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [merge[-2:] for merge in sorted(ranked)]


def spm_definition(
    metadata: Fields,
    model: str,
    tokens: list[str],
    vocabulary: dict[str, int],
    control: set[int],
    unknown_id: int | None,
) -> dict[str, Any]:
    is_gemma4 = model == "gemma4"
    merges = (
        metadata.get("tokenizer.ggml.merges", list[str])
        if is_gemma4
        else _derived_merges(metadata, vocabulary, len(tokens), control)
    )
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPM_SPACE}]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma4):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPM_SPACE})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": merges,
            "byte_fallback": True,
            "unk_token": None if unknown_id is None else tokens[unknown_id],
        },
    }
