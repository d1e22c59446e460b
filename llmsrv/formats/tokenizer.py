"""Text to token ids and back, whichever file the vocabulary came from."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tokenizers

from llmsrv.formats.files import BadFileError

Kind = Literal["spm", "bpe", "wordpiece"]

SPM_SPACE = "\u2581"

# Files often name only one end token, though a chat model ends its turn with another.
END_TOKENS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|end_of_turn|>",
    "<|EOT|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|call|>", "<|return|>", "<turn|>", "<|tool_response>", "<eos>",
)  # fmt: skip

# The marks of fill-in-the-middle prompts, by their role, as model families spell them.
_INFILL_TOKENS = {
    "prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<\uff5cfim\u2581begin\uff5c>", "\u2581<PRE>"),
    "suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<\uff5cfim\u2581hole\uff5c>", "\u2581<SUF>"),
    "middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<\uff5cfim\u2581end\uff5c>", "\u2581<MID>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<repo_name>"),
    "file": ("<|file_sep|>", "<file_sep>"),
}  # fmt: skip

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPM_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_SHORTEST_HALVED = 1024


def _byte_alphabet() -> str:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others in order from U+0100."""
    spare = iter(range(256, 512))
    return "".join(chr(b if chr(b).isprintable() and b != ord(" ") else next(spare)) for b in range(256))


BYTE_ALPHABET = _byte_alphabet()


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Immutable, so threads may share it. Encoding releases the GIL."""

    encoder: tokenizers.CompiledTokenizer = field(repr=False)
    kind: Kind
    pieces: Sequence[bytes] = field(repr=False)  # one for each row of the logits; empty for padding
    control_ids: frozenset[int]  # not shown in generated text
    end_ids: frozenset[int]
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool
    closing_id: int | None  # what follows a text, if anything does
    infill_ids: Mapping[str, int]  # by role: prefix, suffix, middle, repository and file, of those it has

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """A byte for which the vocabulary has no token is dropped, so the result may be empty."""
        ids = self._encode(text if text.isascii() else _SURROGATE.sub("\ufffd", text), parse_special)
        if add_special and self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if add_special and self.closing_id is not None:
            ids.append(self.closing_id)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Spells special tokens out. As in llama-server, the space that SentencePiece puts before a text stays."""
        return b"".join([self.pieces[token] for token in ids]).decode(errors="replace")

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        try:
            return self.encoder.encode(text, add_special_tokens=False, encode_special_tokens=not parse_special).ids
        except ValueError:
            # An uncommon pre-tokenizer runs on a backtracking regex engine, which gives up on a very long word.
            if len(text) < _SHORTEST_HALVED:
                raise
        middle = len(text) // 2
        return self._encode(text[:middle], parse_special) + self._encode(text[middle:], parse_special)


def named_infill_ids(vocabulary: Mapping[str, int]) -> dict[str, int]:
    return {role: vocabulary[name] for role, names in _INFILL_TOKENS.items() for name in names if name in vocabulary}


def named_end_ids(vocabulary: Mapping[str, int]) -> set[int]:
    """In gpt-oss, <|end|> closes one message of a reply that goes on."""
    goes_on = "<|return|>" in vocabulary and "<|call|>" in vocabulary
    return {vocabulary[name] for name in END_TOKENS if name in vocabulary and not (goes_on and name == "<|end|>")}


def compile_encoder(path: Path, definition: str) -> tokenizers.CompiledTokenizer:
    """Compiles the text of a tokenizer.json."""
    # The cores belong to the backend; a pool here would stall every running stream.
    tokenizers.set_max_threads(1)
    try:
        encoder = tokenizers.Tokenizer.from_str(definition).compile()
        encoder.encode(f"Some faults show only in use: {BYTE_ALPHABET}\0\U0010ffff")
    except ValueError as error:
        raise BadFileError(path, f"its tokenizer is not valid ({str(error)[:200]})") from error
    return encoder


def spell_pieces(kind: Kind, tokens: Sequence[str], literals: Mapping[int, str], rows: int) -> list[bytes]:
    """Each token's raw bytes. `literals` are the tokens that stand for their own text, such as added ones."""
    if kind == "wordpiece":
        pieces = [(token[2:] if token.startswith("##") else f" {token}").encode() if token else b"" for token in tokens]
    elif kind == "spm":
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
