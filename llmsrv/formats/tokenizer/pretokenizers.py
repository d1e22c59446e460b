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
_UPPER_NOT_HAN, _LOWER_NOT_HAN = (rf"{letters[:-1]}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
_KIMI = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER_NOT_HAN}*{_LOWER_NOT_HAN}+{_ENDINGS}?"
    rf"|{_LEAD}{_UPPER_NOT_HAN}+{_LOWER_NOT_HAN}*{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)

# DeepSeek's first rules. Their "Asian" range takes in every script from U+0800 on.
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")
_CASED_BUT_LEFT_OUT = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_CASED_BUT_LEFT_OUT}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN,
    r"\p{N}+",
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the words that the one before left
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says


PRE_TOKENIZERS: dict[str, PreTokenizer] = {
    name: rule
    for names, rule in (
        (
            "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2 midm-2.0",
            PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
        ),
        ("smaug-bpe dbrx chatglm-bpe", PreTokenizer((_LLAMA3,))),
        ("glm4 glm5", PreTokenizer((_LLAMA3,), whole_words=True)),
        ("minicpm5", PreTokenizer((r"\p{N}{1,3}", _LLAMA3), whole_words=True)),
        ("tekken", PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True)),
        ("smollm starcoder refact command-r", PreTokenizer((r"\p{N}", _GPT2))),
        ("gpt-2 phi-2 mpt olmo granite-docling modern-bert roberta-bpe", PreTokenizer((_GPT2,))),
        ("qwen2 deepseek-r1-qwen", PreTokenizer((_QWEN2,))),
        ("qwen35", PreTokenizer((_QWEN35,))),
        ("laguna", PreTokenizer((r"\n+", _QWEN2))),
        ("gpt-4o llama4 minimax-m2 kanana2", PreTokenizer((_O200K,))),
        ("granite-embed-multi-97m", PreTokenizer((_O200K,), whole_words=True)),
        ("kimi-k2", PreTokenizer((_KIMI,))),
        ("deepseek-v3 joyai-llm", PreTokenizer(_DEEPSEEK_V3)),
        ("deepseek-coder", PreTokenizer(_DEEPSEEK_CODER)),
        ("deepseek-llm", PreTokenizer(_DEEPSEEK_LLM)),
        ("falcon", PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"))),
        ("default", PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))),
    )
    for name in names.split()
}
