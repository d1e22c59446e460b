"""Embeddings, in OpenAI's dialect and in llama-server's."""

import base64
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.engine.request import Pooling, Request
from llmsrv.errors import NotEnabledError, RequestError
from llmsrv.graph import Floats
from llmsrv.http.body import off_loop, takes
from llmsrv.http.fields import first_given
from llmsrv.http.prompts import Prompts, checked_part, encode_each
from llmsrv.http.state import Served
from llmsrv.http.wire import json_reply, submit

routes = Blueprint("embeddings", __name__)

_MOST_NUMBERS = 1 << 26  # in one reply
_INT16_RANGE = 32760  # what llama-server scales the largest value to


class Embed(Struct):
    input: Prompts | None = None
    content: Prompts | None = None
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=16)] | None = None


def _pooling(state: Served) -> Pooling:
    if state.features.pooling is None:
        instead = "use /v1/rerank with this model, or " * bool(state.ranker)
        raise NotEnabledError(
            f"embeddings are off; {instead}start the server with --embeddings, and --pooling if the model names none"
        )
    return state.features.pooling


def _normalized(rows: Floats, norm: int) -> Floats:
    """-1 leaves them, 0 scales the largest value to 16 bits, and any other is that p-norm."""
    if norm < 0:
        return np.ascontiguousarray(rows)
    sizes = np.linalg.norm(rows.astype(np.float64), norm or np.inf, axis=1, keepdims=True) / (
        1 if norm else _INT16_RANGE
    )
    scaled: Floats = (rows / np.where(sizes > 0, sizes, 1)).astype(np.float32)
    return scaled


async def _embed(fields: Embed, state: Served) -> tuple[list[Floats], int]:
    """Each input's rows, and the number of tokens read."""
    pooling, width = _pooling(state), state.card.width
    name, given = ("content", fields.content) if fields.input is None else ("input", fields.input)
    if given is None:
        raise RequestError("the body has no `input`; send text or token ids in it")
    if (fields.dimensions or 0) > width:
        raise RequestError(f"`dimensions` is above this model's {width}; ask for at most that")
    state.service.check_room()
    prompts = await off_loop(lambda: encode_each(given, name, state))
    tokens = sum(map(len, prompts))
    if pooling == "none" and tokens * width > _MOST_NUMBERS:
        raise RequestError(f"without pooling a request may have {_MOST_NUMBERS // width} tokens; send it in parts")
    reuse = state.defaults.reuse_cache
    requests = [Request(prompt, 0, pooling=pooling, reuse_cache=reuse) for prompt in prompts]
    reply = submit(state, [checked_part(request, f"input {at}", state) for at, request in enumerate(requests)])
    norm = -1 if pooling == "none" else first_given(fields.embd_normalize, otherwise=state.features.embedding_norm)
    found = [each.embedding for each in await reply.finished() if each.embedding is not None]
    return [_normalized(rows[:, : fields.dimensions], norm) for rows in found], tokens


@routes.post("/v1/embeddings")
@takes(Embed)
async def openai_embeddings(fields: Embed, state: Served) -> Response:
    """Embed one input or several, in OpenAI's dialect."""
    if _pooling(state) == "none":
        raise RequestError(
            "this model gives a vector for each token; start with --pooling mean, cls or last, or use /embedding"
        )
    vectors, tokens = await _embed(fields, state)
    packed = fields.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row.tobytes()).decode() if packed else row,
        }
        for index, (row,) in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"object": "list", "model": fields.model or state.card.name, "usage": usage, "data": data})


@routes.post("/embedding")
@routes.post("/embeddings")
@takes(Embed)
async def native_embeddings(fields: Embed, state: Served) -> Response:
    """Embed one input or several: one row each, or one for each token if there is no pooling."""
    vectors, _ = await _embed(fields, state)
    return json_reply([{"index": index, "embedding": rows} for index, rows in enumerate(vectors)])
