"""A model that follows a script: which reply it gives depends on the cue words anywhere in its prompt.

Its one attention head has a key for each cue that is larger than those of the cues before it, so it finds the last cue
of the script that the prompt holds. That picks a reply's first piece, and each piece then leads to the next.
"""

from itertools import product
from string import ascii_lowercase

import gguf
import numpy as np

from llmsrv.formats.tokenizer.tokenizer import BYTE_ALPHABET
from tests.tiny import EOS_ID, MERGES, SPECIALS, TOKENS, Tiny, tokenizer_metadata, write_gguf

_MOST_CUES = 16
_FOUND, _PIECES = _MOST_CUES, 2 * _MOST_CUES  # where these start in the hidden state, after the cues
_SHAPE = {"layers": 1, "width": 64, "heads": 1, "head_size": 32, "ffn": 32, "rope_base": 1e12}
# These halve a long prompt, and so quarter its attention.
_PAIRS = [pair for pair in product("Ġ" + ascii_lowercase, ascii_lowercase) if "".join(pair) not in TOKENS]


def write_actor(path, script, *, template, context):
    """`script` maps each cue to its reply's pieces, which are tokens and must differ. The first cue is "", for none."""
    cues, pieces = list(script)[1:], [piece for reply in script.values() for piece in reply]
    plain = [*TOKENS, *map("".join, _PAIRS)]
    words = [*plain, *cues, *("".join(BYTE_ALPHABET[byte] for byte in piece.encode()) for piece in pieces)]
    assert len(set(words)) == len(words) and len(script) <= _MOST_CUES, "a piece is repeated, or is a token already"
    tensors = {
        name: np.zeros_like(values) if values.ndim == 2 else np.ones_like(values)
        for name, _, values in Tiny(**_SHAPE).tensors()
    }
    states = [*[0] * len(plain), *range(1, len(script)), *range(_PIECES, _PIECES + len(pieces))]
    tensors["token_embd.weight"] = np.eye(_SHAPE["width"], dtype=np.float32)[states]
    ranks = np.arange(len(script))
    tensors["blk.0.attn_q.weight"][-1] = 1  # rope hardly turns the last dimension
    tensors["blk.0.attn_k.weight"][-1, ranks] = 2 * ranks
    tensors["blk.0.attn_v.weight"][ranks, ranks] = 1 / 8
    tensors["blk.0.attn_output.weight"][_FOUND + ranks, ranks] = 1
    likes = tensors["output.weight"] = np.zeros_like(tensors["token_embd.weight"])
    token = len(plain) + len(cues)
    for rank, reply in enumerate(script.values()):
        likes[token, _FOUND + rank] = 6
        for place in range(1, len(reply) + 1):
            likes[EOS_ID if place == len(reply) else token + 1, states[token]] = 12
            token += 1
    kinds = ["CONTROL" if word in SPECIALS else "USER_DEFINED" if word in cues else "NORMAL" for word in words]
    vocabulary = tokenizer_metadata(Tiny(chat_template=template)) | {
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": [int(gguf.TokenType[kind]) for kind in kinds],
        "tokenizer.ggml.merges": [*MERGES, *map(" ".join, _PAIRS)],
    }
    return write_gguf(path, metadata=vocabulary, tensors=tensors, context=context, **_SHAPE)
