"""How byte-level BPE cuts text into words. A GGUF file only names its rule, in tokenizer.ggml.pre."""

from typing import NamedTuple

# The tokenizers library has fast, linear-time matchers for these patterns, but only when spelled exactly so.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the words that the one before left
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says


PRE_TOKENIZERS: dict[str, PreTokenizer] = {
    name: rule
    for names, rule in (
        ("llama-bpe llama3 llama-v3 falcon3 pixtral", PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True)),
        ("smaug-bpe dbrx", PreTokenizer((_LLAMA3,))),
        ("tekken", PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True)),
        ("smollm starcoder refact", PreTokenizer((r"\p{N}", _GPT2))),
        ("gpt-2 phi-2 mpt olmo", PreTokenizer((_GPT2,))),
        ("qwen2 deepseek-r1-qwen", PreTokenizer((_QWEN2,))),
        ("qwen35", PreTokenizer((_QWEN35,))),
        ("gpt-4o", PreTokenizer((_O200K,))),
        ("falcon", PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"))),
        ("default", PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))),
    )
    for name in names.split()
}
