"""Embeddings, in OpenAI's dialect and in llama-server's."""

import base64
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from quart import Blueprint, Response

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Pooling, Request
from llmsrv.graph import Floats
from llmsrv.http.abilities import check_embeds, check_pools
from llmsrv.http.api.fields import SchedulingFields, first_given
from llmsrv.http.api.prompts import GivenPrompts, check_each, encode_each
from llmsrv.http.body import takes
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.responses import large_reply, submit
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("embeddings", __name__)

_ONLY_TEXT = "llmsrv embeds only text; leave out the images"
_NUMBER_BYTES = 12  # in JSON
_INT16_RANGE = 32760  # what llama-server scales the largest value to

_Embedded = tuple[Iterator[Iterator[Floats]], int, int]  # each input's rows, the tokens read, and the reply's size


class Embed(SchedulingFields, kw_only=True):
    input: GivenPrompts | None = None
    content: GivenPrompts | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=16)] | None = None


def _pooling(model: LoadedModel) -> Pooling:
    check_embeds(model.card)
    assert model.card.pooling
    return model.card.pooling


def _normalized(rows: Floats, norm: int) -> Floats:
    """Normalizes rows: -1 leaves them, 0 scales the largest value to 16 bits, and any other is that p-norm."""
    if norm < 0:
        return np.ascontiguousarray(rows)
    sizes = np.linalg.norm(rows.astype(np.float64), norm or np.inf, axis=1, keepdims=True) / (
        1 if norm else _INT16_RANGE
    )
    scaled: Floats = (rows / np.where(sizes > 0, sizes, 1)).astype(np.float32)
    return scaled


async def _embed(fields: Embed, model: LoadedModel) -> _Embedded:
    _pooling(model)
    name, given = ("content", fields.content) if fields.input is None else ("input", fields.input)
    if given is None:
        raise RequestError("the body has no `input`; send text or token ids in it")
    return await embed_prompts(lambda: encode_each(given, name, model, _ONLY_TEXT), name, fields, model)


async def embed_prompts(read: Callable[[], list[Prompt]], name: str, fields: Embed, model: LoadedModel) -> _Embedded:
    """Embeds the prompts that `read` makes of the field `name`."""
    pooling, width = _pooling(model), model.card.width
    if (fields.dimensions or 0) > width:
        raise RequestError(f"`dimensions` is above this model's {width}; ask for at most that")
    model.check_room(caller().tenant)
    reuse = model.defaults.reuse_cache
    usual = Request(fields.empty_prompt(model), 0, pooling=pooling, reuse_cache=reuse, priority=fields.priority)

    def requests_for(prompts: list[Prompt]) -> list[Request]:
        check_each(usual, prompts, name, model)
        return list(map(usual.with_prompt, prompts))

    requests = await off_loop(lambda: requests_for(read()))
    norm = -1 if pooling == "none" else first_given(fields.embd_normalize, otherwise=model.card.embedding_norm)
    found = [each.embedding for each in await submit(model, requests).finished() if each.embedding is not None]
    rows = (iter(_normalized(each[:, : fields.dimensions], norm)) for each in found)
    return rows, sum(len(each.prompt) for each in requests), _NUMBER_BYTES * sum(each.size for each in found)


@routes.post("/v1/embeddings")
@takes(Embed, check_pools)
async def openai_embeddings(fields: Embed, model: LoadedModel) -> Response:
    """Embed one input or several, in OpenAI's dialect."""
    check_pools(model.card)
    vectors, tokens, size = await _embed(fields, model)
    packed = fields.encoding_format == "base64"
    data = (
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row.tobytes()).decode() if packed else row,
        }
        for index, (row,) in enumerate(vectors)
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return await large_reply(lambda: {"object": "list", "model": model.card.name, "usage": usage, "data": data}, size)


@routes.post("/embedding")
@routes.post("/embeddings")
@takes(Embed, check_embeds)
async def native_embeddings(fields: Embed, model: LoadedModel) -> Response:
    """Embed one input or several: one row each, or one for each token if there is no pooling."""
    vectors, _, size = await _embed(fields, model)
    return await large_reply(lambda: ({"index": at, "embedding": rows} for at, rows in enumerate(vectors)), size)
