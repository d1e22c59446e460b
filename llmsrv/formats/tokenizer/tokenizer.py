"""Turns text into token ids and back, whichever file the vocabulary came from."""

import codecs
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import tokenizers

from llmsrv.formats.files import BadFileError
from llmsrv.formats.tokenizer import stand_ins
from llmsrv.formats.tokenizer.markers import Markers, add_break_removal, outside_breaks

Kind = Literal["spm", "bpe", "wordpiece", "unigram"]

SPM_SPACE = "\u2581"

# Files often name only one end token, though a chat model ends its turn with another.
END_TOKENS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|end_of_turn|>",
    "<|EOT|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|call|>", "<|return|>", "<turn|>", "<|tool_response>", "<eos>", "<|calls|>", "<|flush|>",
    "[EOT]", "[EOS]", "[e~[", "_<EOT>",
)  # fmt: skip

# The markers of fill-in-the-middle prompts, by their role, as model families spell them.
_INFILL_TOKENS = {
    "prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<\uff5cfim\u2581begin\uff5c>", "\u2581<PRE>",
               "<PRE>", "<|code_prefix|>", "<|prefix|>"),
    "suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<\uff5cfim\u2581hole\uff5c>", "\u2581<SUF>",
               "<SUF>", "<|code_suffix|>", "<|suffix|>"),
    "middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<\uff5cfim\u2581end\uff5c>", "\u2581<MID>",
               "<MID>", "<|code_middle|>", "<|middle|>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<repo_name>"),
    "file": ("<|file_sep|>", "<file_sep>"),
}  # fmt: skip
# A code model that has filled the gap goes on to padding, the next file or the next repository.
_INFILL_ENDS = (
    "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<fim-repo>", "<REPO>", "\u2581<EOT>",
    *_INFILL_TOKENS["repository"], *_INFILL_TOKENS["file"],
)  # fmt: skip

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPM_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_SHORTEST_HALVED = 1024
_CHUNK = 1 << 18  # characters searched or ids listed in one call, which holds the GIL


def _byte_alphabet() -> str:
    """Spells each byte as byte-level BPE does: visible Latin-1 as itself, and the others in order from U+0100."""
    spare = iter(range(256, 512))
    return "".join(chr(b if chr(b).isprintable() and b != ord(" ") else next(spare)) for b in range(256))


BYTE_ALPHABET = _byte_alphabet()


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A model's tokenizer. It is immutable, so threads may share it, and encoding releases the GIL."""

    encoder: tokenizers.CompiledTokenizer = field(repr=False)
    markers: Markers = field(repr=False)
    kind: Kind
    pieces: Sequence[bytes] = field(repr=False)  # one for each row of the logits; empty for padding
    control_ids: frozenset[int]  # not shown in generated text
    end_ids: frozenset[int]
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool
    closing_id: int | None  # what follows a text, if anything does
    separator_id: int | None  # what also lies between a pair of texts, after the first one's closing_id
    infill_ids: Mapping[str, int]  # by role: prefix, suffix, middle, repository and file, of those it has

    def encode(
        self, text: str, *, add_special: bool, parse_special: bool, markers: Mapping[int, int] | None = None
    ) -> list[int]:
        """Turns text into ids.

        Without `parse_special` every marker stays text, but for those whose start and end are in `markers`.
        """
        text = _without_surrogates(text)
        if not parse_special:
            text = self.markers.as_text(text, markers or {})
        ids = self._encode(text, parse_special or bool(markers))
        if add_special and self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if add_special and self.closing_id is not None:
            ids.append(self.closing_id)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Turns ids into text, special tokens too. As in llama-server, SentencePiece's space before a text stays."""
        return b"".join([self.pieces[token] for token in ids]).decode(errors="replace")

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        try:
            return _ids(self.encoder.encode(text, add_special_tokens=False, encode_special_tokens=not parse_special))
        except ValueError:
            # An uncommon pre-tokenizer runs on a backtracking regex engine, which gives up on a very long word.
            if len(text) < _SHORTEST_HALVED:
                raise
        middle = outside_breaks(text, len(text) // 2)
        return self._encode(text[:middle], parse_special) + self._encode(text[middle:], parse_special)


def _ids(encoding: tokenizers.Encoding) -> list[int]:
    if len(encoding) <= _CHUNK:
        return encoding.ids
    array, ids = np.from_dlpack(encoding.ids_dlpack), []
    for start in range(0, len(array), _CHUNK):
        ids += array[start : start + _CHUNK].tolist()
    return ids


def _without_surrogates(text: str) -> str:
    if text.isascii():
        return text
    return "".join(_SURROGATE.sub("\ufffd", text[start : start + _CHUNK]) for start in range(0, len(text), _CHUNK))


def named_infill_ids(vocabulary: Mapping[str, int]) -> dict[str, int]:
    return {role: vocabulary[name] for role, names in _INFILL_TOKENS.items() for name in names if name in vocabulary}


def fills_gaps(infill_ids: Mapping[str, int]) -> bool:
    return infill_ids.keys() >= {"prefix", "suffix", "middle"}


def infill_end_ids(vocabulary: Mapping[str, int], infill_ids: Mapping[str, int]) -> set[int]:
    """Finds the tokens that end a filled gap. To a model that fills none, these names may mean something else."""
    if not fills_gaps(infill_ids):
        return set()
    return {vocabulary[name] for name in _INFILL_ENDS if name in vocabulary}


def named_end_ids(vocabulary: Mapping[str, int], special_ids: Collection[int]) -> set[int]:
    """Finds the end tokens by name. `special_ids` are the tokens that the files mark as special."""
    names = set(END_TOKENS)
    if any(pair <= vocabulary.keys() for pair in ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})):
        names.remove("<|end|>")  # in gpt-oss and Solar Open it closes a message of a reply that goes on
    if vocabulary.get("</s>") in special_ids and "<|tool_response>" not in vocabulary:
        names.add("</s>")  # to Gemma 4, and where it is not special, it is a tag of HTML
    return {vocabulary[name] for name in names if name in vocabulary}


def compile_encoder(
    path: Path, definition: str, kind: Kind, vocabulary: Collection[str]
) -> tokenizers.CompiledTokenizer:
    """Compiles the text of a tokenizer.json, whose model has the tokens in `vocabulary`."""
    # The cores belong to the backend; a pool here would stall every running stream.
    tokenizers.set_max_threads(1)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        _add_stand_ins(tokenizer, kind, vocabulary)
        add_break_removal(tokenizer)
        encoder = tokenizer.compile()
        encoder.encode(f"Some faults show only in use: {BYTE_ALPHABET}\0\U0010ffff")
    except ValueError as error:
        raise BadFileError(path, f"its tokenizer is not valid ({str(error)[:200]})") from error
    return encoder


def _add_stand_ins(tokenizer: tokenizers.Tokenizer, kind: Kind, vocabulary: Collection[str]) -> None:
    if kind == "bpe":
        missing = [byte for byte, token in enumerate(BYTE_ALPHABET) if token not in vocabulary]
        stand_ins.replace_missing_bytes(tokenizer, missing)
    elif kind in ("wordpiece", "unigram"):
        return  # it has an unknown token, and what its normalizer removes the model never saw in training
    elif getattr(tokenizer.model, "unk_token", None) is None and not all(byte in vocabulary for byte in _SPM_BYTES):
        stand_ins.replace_missing_characters(tokenizer, vocabulary)


def spell_pieces(kind: Kind, tokens: Sequence[str], literals: Mapping[int, str], rows: int) -> list[bytes]:
    """Gives each token's raw bytes. `literals` are the tokens that stand for their own text, such as added ones."""
    if kind == "wordpiece":
        pieces = [(token[2:] if token.startswith("##") else f" {token}").encode() if token else b"" for token in tokens]
    elif kind in ("spm", "unigram"):
        pieces = [_SPM_BYTES.get(token) or token.replace(SPM_SPACE, " ").encode() for token in tokens]
    else:
        table = codecs.charmap_build(BYTE_ALPHABET)
        pieces = []
        for token in tokens:
            try:
                pieces.append(codecs.charmap_encode(token, "strict", table)[0])
            except UnicodeEncodeError:
                pieces.append(token.encode())
    pieces += [b""] * (rows - len(pieces))
    for index, text in literals.items():
        pieces[index] = text.encode()
    return pieces
