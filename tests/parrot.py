"""A model that wants to say one given reply, for tests of what the server does with a reply.

Its one layer does nothing, so its logits depend on the last token alone. After piece n it likes piece n + 1 best, then
the later ones in order, and then the end. After any other token it starts again. So where a grammar forbids a piece,
it skips ahead.
"""

import gguf
import numpy as np

from llmsrv.chat.template import CHATML
from llmsrv.formats.tokenizer.tokenizer import BYTE_ALPHABET
from tests.tiny import EOS_ID, SPECIALS, TOKENS, Tiny, tokenizer_metadata, write_gguf

WIDTH = 64
FIRST_PIECE = len(TOKENS)


def write_parrot(path, *pieces, control=(), template=CHATML, context=8192, metadata=None):
    """Each piece is one token, from id FIRST_PIECE. Pieces must differ. Those in `control` are control tokens.

    `control` may also name control tokens that are no piece. `template` is a chat template's source.
    """
    unsaid = [marker for marker in control if marker not in (*pieces, *SPECIALS)]
    spelled = [each if each in control else "".join(BYTE_ALPHABET[byte] for byte in each.encode()) for each in pieces]
    words = [*TOKENS, *spelled, *unsaid]
    assert len(set(words)) == len(words) and len(pieces) < WIDTH, "a piece is repeated, or is a token already"
    order = [*range(FIRST_PIECE, FIRST_PIECE + len(pieces)), EOS_ID]
    states = np.zeros(len(words), int)
    states[order[:-1]] = range(1, len(order))
    likes = np.zeros((len(words), WIDTH), np.float32)
    for state in range(len(order)):
        likes[order[state:], state] = np.linspace(4, 2, len(order) - state)
    tensors = {
        name: np.zeros_like(values) if values.ndim == 2 else np.ones_like(values)
        for name, _, values in Tiny(layers=1, width=WIDTH).tensors()
    }
    tensors |= {"token_embd.weight": np.eye(WIDTH, dtype=np.float32)[states], "output.weight": likes}
    kinds = [int(gguf.TokenType["CONTROL" if word in (*SPECIALS, *control) else "NORMAL"]) for word in words]
    vocabulary = tokenizer_metadata(Tiny(chat_template=template)) | {
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": kinds,
    }
    return write_gguf(
        path, metadata=vocabulary | (metadata or {}), tensors=tensors, layers=1, width=WIDTH, context=context
    )
