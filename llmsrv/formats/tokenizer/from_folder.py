"""Builds a tokenizer from a model folder's tokenizer.json and the settings files beside it."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, CompiledTokenizer

from llmsrv.formats.fields import CORRECT_IT, Fields
from llmsrv.formats.files import BadFileError, quote, read_text
from llmsrv.formats.tokenizer.charsmap import check_charsmap
from llmsrv.formats.tokenizer.markers import Markers, looks_like_marker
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
from llmsrv.formats.tokenizer.unigram import guarded_pieces

TOKENIZER_FILE = "tokenizer.json"


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a Unigram model lists its pieces with their scores
    type: str = "BPE"
    byte_level: bool = False
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    unk_id: int | None = None
    byte_fallback: bool = False


class _Normalizer(msgspec.Struct):
    normalizers: list["_Normalizer"] = []
    precompiled_charsmap: bytes | None = None

    def charsmaps(self) -> list[bytes]:
        own = [] if self.precompiled_charsmap is None else [self.precompiled_charsmap]
        return own + [charsmap for step in self.normalizers for charsmap in step.charsmaps()]


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def tokenizer_from_folder(folder: Path, rows: int) -> Tokenizer:
    """Builds a folder's tokenizer, for a model that gives `rows` logits."""
    path = folder / TOKENIZER_FILE
    if not path.exists() and (folder / "tiktoken.model").exists():
        raise BadFileError(path, "there is no such file, and tiktoken.model is not supported", "use a GGUF build")
    if not path.exists():
        raise BadFileError(path, "there is no such file", "download it with the model, or use a GGUF build")
    settings, special_names, generation, config = (
        Fields.from_json(folder / f"{name}.json", optional=True)
        for name in ("tokenizer_config", "special_tokens_map", "generation_config", "config")
    )
    kind, encoder = _read_encoder(path, rows)
    vocabulary = encoder.get_vocab()
    _check_ids(path, vocabulary, rows)
    tokens = [""] * rows
    for token, index in vocabulary.items():
        tokens[index] = token

    def listed_ids(role: str) -> list[int]:
        return [index for fields in (generation, config) for index in _ids(fields, f"{role}_token_id") if index < rows]

    def token_id(role: str) -> int | None:
        name = _token_name(settings, f"{role}_token") or _token_name(special_names, f"{role}_token")
        return vocabulary[name] if name in vocabulary else next(iter(listed_ids(role)), None)

    added = encoder.added_tokens
    special = {index for index, token in added.items() if token.special}
    named_ends = named_end_ids(vocabulary, special)
    bos_id, eos_id = token_id("bos"), token_id("eos")
    before, after = _frame(encoder)
    if bos_id is None and before:
        bos_id = before[0]
    if eos_id is None and after:
        eos_id = after[-1]
    closer = after[-1] if after else eos_id  # which embedders such as Qwen3's do not call their EOS
    infill = named_infill_ids(vocabulary)
    control = named_ends | special
    if fills_gaps(infill):
        control |= added.keys() & infill.values()
    ends = {index for index in (eos_id, *listed_ids("eos")) if index is not None}
    ends |= named_ends | infill_end_ids(vocabulary, infill)
    # Gemma 4 needs its BOS, though its first files say otherwise.
    is_gemma4 = kind == "spm" and config.get("model_type", str, "").startswith("gemma4")
    adds_bos = is_gemma4 or settings.get("add_bos_token", bool, bos_id in before)
    return Tokenizer(
        encoder=encoder,
        markers=Markers(encoder, {*control, *ends, *infill.values()}),
        kind=kind,
        pieces=spell_pieces(kind, tokens, {index: _added_text(kind, token) for index, token in added.items()}, rows),
        control_ids=frozenset(control),
        end_ids=frozenset(ends),
        bos_id=bos_id,
        eos_id=eos_id,
        infill_ids=infill,
        adds_bos=adds_bos and bos_id in range(rows),
        closing_id=closer if settings.get("add_eos_token", bool, bool(after)) else None,
        separator_id=_separator(encoder, after),
    )


def chat_template_from_folder(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    for name in ("tokenizer_config.json", "chat_template.json"):
        settings = Fields.from_json(folder / name, optional=True)
        if isinstance(settings.values.get("chat_template"), list):
            named = settings.get("chat_template", list[_NamedTemplate])
            return next((entry.template for entry in named if entry.name == "default"), None)
        if template := settings.optional("chat_template", str):
            return template
    return None


def _read_encoder(path: Path, rows: int) -> tuple[Kind, CompiledTokenizer]:
    """Edits the small parts of tokenizer.json, and leaves the merges unparsed."""
    try:
        parts: dict[str, Any] = msgspec.json.decode(read_text(path), type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.get("model", b"null"), type=_Model)
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"), type=list[_AddedToken])
        normalizer = msgspec.json.decode(parts.get("normalizer", b"null"))
        charsmaps = msgspec.convert(normalizer or {}, _Normalizer).charsmaps()
        steps = repr([msgspec.json.decode(parts.get(key, b"null")) for key in ("pre_tokenizer", "decoder")])
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, f"this is not a valid tokenizer ({error})", CORRECT_IT) from error
    for charsmap in charsmaps:
        check_charsmap(path, charsmap)
    if model.type == "BPE" and model.continuing_subword_prefix == "##":
        model.type = "WordPiece"  # the oldest files name no type
    kind: Kind = "bpe" if model.byte_level or "ByteLevel" in steps else "spm"
    known = model.type == "BPE" and not model.dropout and (kind == "bpe" or SPM_SPACE in steps)
    if model.type == "WordPiece" and model.continuing_subword_prefix == "##":
        kind, known = "wordpiece", True
    if isinstance(model.vocab, list):
        kind, known = "unigram", True
    if not known:
        cause = f"this kind of {quote(model.type)} tokenizer is not supported"
        raise BadFileError(
            path, cause, "use a model with WordPiece, Unigram, or byte-level or SentencePiece BPE without dropout"
        )
    if isinstance(model.vocab, list):
        vocabulary = {text: index for index, (text, _) in enumerate(model.vocab)}
        markers = {token.content for token in added if token.special or looks_like_marker(token.content)}
        pieces, guards = guarded_pieces(path, model.vocab, {vocabulary[text] for text in markers & vocabulary.keys()})
        parts["model"] = {
            "type": "Unigram",
            "vocab": pieces,
            "unk_id": model.unk_id,
            "byte_fallback": model.byte_fallback,
        }
        parts["normalizer"] = {"type": "Sequence", "normalizers": [*filter(None, [normalizer]), *guards]}
    else:
        vocabulary = model.vocab
    # The library sizes its tables by the largest id, so one wrong id could take all memory.
    _check_ids(path, vocabulary, rows)
    # A marker is kept as text by a break that normalizing removes, so it must be looked for before. With
    # SentencePiece that would change the spaces around it.
    for token in added:
        if kind != "spm" and (token.special or looks_like_marker(token.content)):
            token.normalized = False
    # Fine-tunes often add a padding token for which the weights have no row.
    parts["added_tokens"] = [token for token in added if token.id < rows]
    parts["truncation"] = parts["padding"] = None
    return kind, compile_encoder(path, msgspec.json.encode(parts).decode(), kind, vocabulary)


def _check_ids(path: Path, vocabulary: dict[str, int], rows: int) -> None:
    for token, index in vocabulary.items():
        if not 0 <= index < rows:
            raise BadFileError(path, f"token {quote(token)} has id {index}, but the weights have {rows} tokens")


def _added_text(kind: Kind, token: AddedToken) -> str:
    return token.content.replace(SPM_SPACE, " ") if kind in ("spm", "unigram") and not token.special else token.content


def _token_name(fields: Fields, key: str) -> str | None:
    if isinstance(fields.values.get(key), dict):
        return fields.section(key).optional("content", str)
    return fields.optional(key, str)


def _ids(fields: Fields, key: str) -> list[int]:
    listed = isinstance(fields.values.get(key), list)
    return [index for index in (fields.get(key, list[int]) if listed else [fields.get(key, int, -1)]) if index >= 0]


def _frame(encoder: CompiledTokenizer) -> tuple[list[int], list[int]]:
    """Finds the tokens that the file's post-processor puts before and after a text."""
    bare, framed = (encoder.encode("a", add_special_tokens=framing).ids for framing in (False, True))
    start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


def _separator(encoder: CompiledTokenizer, after: list[int]) -> int | None:
    """Finds whether the post-processor closes the first of two texts twice, as RoBERTa's does."""
    if len(after) != 1:
        return None
    try:
        pair = encoder.encode(("a", "a")).ids
    except ValueError:
        return None  # it has no template for a pair
    return after[0] if (after[0], after[0]) in pairwise(pair) else None
