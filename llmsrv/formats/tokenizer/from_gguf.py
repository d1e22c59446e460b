"""Builds a tokenizer from GGUF metadata, by writing the tokenizer.json that it stands for."""

from gguf import TokenType

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.formats.tokenizer.gguf_definitions import (
    bpe_definition,
    per_token,
    spm_definition,
    unigram_definition,
    wordpiece_definition,
)
from llmsrv.formats.tokenizer.markers import Markers, looks_like_marker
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
from llmsrv.system.fast_json import orjson

_KINDS: dict[str, Kind] = {"llama": "spm", "gpt2": "bpe", "gemma4": "spm", "bert": "wordpiece", "t5": "unigram"}
_GEMMA4_RULES = ("gemma4", "granite-embed-multi-311m")  # named as pre-tokenizers, but not byte-level
_USUAL_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "t5": {"eos": 1, "unknown": 2}, "bert": {"unknown": 100}}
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
    types = per_token(metadata, "token_type", int, len(tokens), _NORMAL)
    unusual = {index: code for index, code in enumerate(types) if code != _NORMAL}
    special = _ids_of(unusual, TokenType.CONTROL, TokenType.UNKNOWN)
    if kind == "wordpiece":
        tokens = [_usual_spelling(token, index in special) for index, token in enumerate(tokens)]
    vocabulary = {token: index for index, token in enumerate(tokens) if token}

    def token_id(role: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        index = metadata.optional(key, int)
        if index is None:
            index = _USUAL_IDS.get(model, {}).get(role, default)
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
        definition = wordpiece_definition(metadata, vocabulary, tokens[token_id("unknown") or 0])
        adds_bos = True
    elif kind == "spm":
        definition = spm_definition(metadata, model, tokens, vocabulary, control, token_id("unknown"))
        adds_bos = True
    elif kind == "unigram":
        markers = control | unused.keys() | {index for index, text in added.items() if looks_like_marker(text)}
        definition = unigram_definition(metadata, tokens, markers, token_id("unknown"))
        adds_bos = False
    else:
        rule = _pre_tokenizer(metadata)
        definition = bpe_definition(metadata, vocabulary, rule)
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

    bos_id, eos_id = token_id("bos"), token_id("eos")
    closing_id = eos_id if metadata.get("tokenizer.ggml.add_eos_token", bool, kind == "unigram") else None
    separator_id = None
    if kind == "wordpiece":
        bos_id = token_id("cls") if bos_id is None else bos_id
        bos_id = token_id("bos", 101) if bos_id is None else bos_id
        eos_id = closing_id = token_id("seperator", 102)  # as GGUF spells it
    elif family == "bert" and metadata.get("tokenizer.ggml.add_sep_token", bool, True):
        separator_id = token_id("seperator", eos_id)  # as in RoBERTa, whose older files do not say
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
        separator_id=separator_id,
        infill_ids=infill,
    )


def chat_template_from_gguf(metadata: Fields) -> str | None:
    return metadata.optional("tokenizer.chat_template", str) or None


def _ids_of(types: dict[int, int], *wanted: TokenType) -> set[int]:
    return {index for index, code in types.items() if code in wanted}


def _pre_tokenizer(metadata: Fields) -> PreTokenizer:
    name = metadata.optional("tokenizer.ggml.pre", str)
    if not name:
        cause = "it names no pre-tokenizer (tokenizer.ggml.pre), so text would be cut into the wrong tokens"
        hint = (
            "use a newer build of the model, or pass --override-kv tokenizer.ggml.pre=str:NAME with the model's own "
            f"of: {', '.join(sorted(PRE_TOKENIZERS))}"
        )
        raise BadFileError(metadata.path, cause, hint)
    if name not in PRE_TOKENIZERS:
        hint = f"use the model's safetensors, or a GGUF file with one of: {', '.join(sorted(PRE_TOKENIZERS))}"
        raise BadFileError(metadata.path, f"the pre-tokenizer {quote(name)} is not supported", hint)
    return PRE_TOKENIZERS[name]


def _usual_spelling(token: str, is_special: bool) -> str:
    """Respells a token for WordPiece, which marks a word's later pieces where GGUF marks its first."""
    if token.startswith(SPM_SPACE):
        return token[1:]
    return token if is_special or (token.startswith("[") and token.endswith("]")) else f"##{token}"
