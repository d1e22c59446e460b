"""Builds a tokenizer from GGUF metadata, by writing the tokenizer.json that it stands for."""

from typing import Any

import orjson
from gguf import TokenType

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.formats.tokenizer.markers import Markers
from llmsrv.formats.tokenizer.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from llmsrv.formats.tokenizer.tokenizer import (
    SPM_SPACE,
    Kind,
    Tokenizer,
    compile_encoder,
    fills_gaps,
    infill_end_ids,
    named_end_ids,
    named_infill_ids,
    spell_pieces,
)

_KINDS: dict[str, Kind] = {"llama": "spm", "gpt2": "bpe", "gemma4": "spm", "bert": "wordpiece"}
_GEMMA4_RULES = ("gemma4", "granite-embed-multi-311m")  # named as pre-tokenizers, but not byte-level
_OTHER_END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_KEYS = {
    "prefix": "prefix",
    "suffix": "suffix",
    "middle": "middle",
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_rep": "repository",
    "fim_sep": "file",
}
_NORMAL = TokenType.NORMAL.value
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_LONGEST_SPM_TOKEN = 256  # finding a token's merges takes time quadratic in its length


def tokenizer_from_gguf(metadata: Fields, rows: int | None = None) -> Tokenizer:
    """Builds a GGUF file's tokenizer, for a model that gives `rows` logits: by default, one for each token."""
    model = metadata.get("tokenizer.ggml.model", str)
    if model not in _KINDS:
        cause = f"the tokenizer model {quote(model)} is not supported"
        raise BadFileError(metadata.path, cause, f"use a model with one of: {', '.join(_KINDS)}")
    if model == "gpt2" and metadata.optional("tokenizer.ggml.pre", str) in _GEMMA4_RULES:
        model = "gemma4"
    kind = _KINDS[model]
    tokens = metadata.get("tokenizer.ggml.tokens", list[str])
    rows = len(tokens) if rows is None else rows
    if not 0 < len(tokens) <= rows:
        raise BadFileError(metadata.path, f"its tokenizer has {len(tokens)} tokens, but its weights have {rows}")
    types = _per_token(metadata, "token_type", int, len(tokens), _NORMAL)
    unusual = {index: code for index, code in enumerate(types) if code != _NORMAL}
    special = _ids_of(unusual, TokenType.CONTROL, TokenType.UNKNOWN)
    if kind == "wordpiece":
        tokens = [_usual_spelling(token, index in special) for index, token in enumerate(tokens)]
    vocabulary = {token: index for index, token in enumerate(tokens) if token}

    def token_id(role: str, spm_default: int | None = None, bert_default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        index = metadata.optional(key, int)
        if index is None:
            index = {"llama": spm_default, "bert": bert_default}.get(model)
        if index in (None, -1, 2**32 - 1):  # converters write "none" in all three ways
            return None
        if index not in range(len(tokens)):
            raise metadata.wrong(key, f"below the number of tokens, {len(tokens)}")
        return index

    named_ends, infill = named_end_ids(vocabulary, special), named_infill_ids(vocabulary)
    control = named_ends | special
    if fills_gaps(infill):
        control |= set(infill.values())  # older files mark them as ordinary
    added = {index: tokens[index] for index in sorted(control | _ids_of(unusual, TokenType.USER_DEFINED))}
    unused = dict.fromkeys(_ids_of(unusual, TokenType.UNUSED), "")

    if kind == "wordpiece":
        definition = _wordpiece_definition(metadata, vocabulary, tokens[token_id("unknown", None, 100) or 0])
        adds_bos = True
    elif kind == "spm":
        definition = _spm_definition(metadata, model, tokens, vocabulary, control, token_id("unknown", 0))
        adds_bos = True
    else:
        rule = _pre_tokenizer(metadata)
        definition = _bpe_definition(metadata, vocabulary, rule)
        adds_bos = rule.adds_bos
    # Gemma 4 needs its BOS, though its first files say otherwise.
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos) or model == "gemma4"
    flags = dict.fromkeys(("single_word", "normalized"), False)
    # Phi-3's tokens swallow the white space after them, and ModernBERT's mask that before it, which GGUF cannot say.
    family = metadata.values.get("general.architecture")
    is_phi3 = kind == "spm" and family == "phi3"
    definition["added_tokens"] = [
        {
            "id": index,
            "content": text,
            "special": index in control,
            "lstrip": family == "modern-bert" and text == "[MASK]",
            "rstrip": is_phi3 and text not in _PHI3_KEEPS_SPACE,
            **flags,
        }
        for index, text in added.items()
        if text
    ]

    bos_id, eos_id = token_id("bos", 1), token_id("eos", 2)
    closing_id = eos_id if metadata.get("tokenizer.ggml.add_eos_token", bool, False) else None
    if kind == "wordpiece":
        bos_id = token_id("cls") if bos_id is None else bos_id
        bos_id = token_id("bos", None, 101) if bos_id is None else bos_id
        eos_id = closing_id = token_id("seperator", None, 102)  # as GGUF spells it
    infill |= {role: index for key, role in _INFILL_KEYS.items() if (index := token_id(key)) is not None}
    ends = {index for index in (eos_id, *map(token_id, _OTHER_END_KEYS)) if index is not None}
    ends |= named_ends | infill_end_ids(vocabulary, infill)
    encoder = compile_encoder(metadata.path, orjson.dumps({"version": "1.0", **definition}).decode(), kind, vocabulary)
    return Tokenizer(
        encoder=encoder,
        markers=Markers(encoder, {*control, *ends, *infill.values()}),
        kind=kind,
        pieces=spell_pieces(kind, tokens, unused | added, rows),
        control_ids=frozenset(control),
        end_ids=frozenset(ends),
        bos_id=bos_id,
        eos_id=eos_id,
        adds_bos=adds_bos and bos_id is not None,
        closing_id=closing_id,
        infill_ids=infill,
    )


def chat_template_from_gguf(metadata: Fields) -> str | None:
    return metadata.optional("tokenizer.chat_template", str) or None


def _per_token(metadata: Fields, name: str, kind: Any, count: int, default: Any) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}", list[kind], [default] * count)
    if len(values) != count:
        raise BadFileError(metadata.path, f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens")
    return values


def _ids_of(types: dict[int, int], *wanted: TokenType) -> set[int]:
    return {index for index, code in types.items() if code in wanted}


def _pre_tokenizer(metadata: Fields) -> PreTokenizer:
    name = metadata.optional("tokenizer.ggml.pre", str)
    if not name:
        cause = "it names no pre-tokenizer (tokenizer.ggml.pre), so text would be cut into the wrong tokens"
        raise BadFileError(metadata.path, cause, "download or convert a newer build of the model")
    if name not in PRE_TOKENIZERS:
        hint = f"use the model's safetensors, or a GGUF file with one of: {', '.join(sorted(PRE_TOKENIZERS))}"
        raise BadFileError(metadata.path, f"the pre-tokenizer {quote(name)} is not supported", hint)
    return PRE_TOKENIZERS[name]


def _bpe_definition(metadata: Fields, vocabulary: dict[str, int], rule: PreTokenizer) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in rule.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = metadata.get("tokenizer.ggml.merges", list[str])
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": rule.whole_words},
    }


def _usual_spelling(token: str, is_special: bool) -> str:
    """Respells a token for WordPiece, which marks a word's later pieces where GGUF marks its first."""
    if token.startswith(SPM_SPACE):
        return token[1:]
    return token if is_special or (token.startswith("[") and token.endswith("]")) else f"##{token}"


def _wordpiece_definition(metadata: Fields, vocabulary: dict[str, int], unknown: str) -> dict[str, Any]:
    lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "lowercase": lowercase}
    strips = metadata.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    spelling = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "strip_accents": strips, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": vocabulary, **spelling},
    }


def _derived_merges(metadata: Fields, vocabulary: dict[str, int], count: int, control: set[int]) -> list[Any]:
    """Derives the merges with which BPE joins, as SentencePiece does, the neighbours that make the best token."""
    scores = _per_token(metadata, "scores", float, count, 0.0)
    ranked = [
        # Equal scores (runs of spaces) are joined leftmost first, which preferring the longer left part reproduces.
        (-scores[index], -cut, index, token[:cut], token[cut:])
        for token, index in vocabulary.items()
        if index not in control and len(token) <= _LONGEST_SPM_TOKEN
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [merge[-2:] for merge in sorted(ranked)]


def _spm_definition(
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
