"""Ollama's two routes for embeddings."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta
from quart import Blueprint, Response

from llmsrv.engine.prompt import Prompt
from llmsrv.graph import Floats
from llmsrv.http.abilities import check_pools
from llmsrv.http.api.embeddings import Embed, embed_prompts
from llmsrv.http.api.fields import MOST_SEQUENCES
from llmsrv.http.api.ollama.bodies import OllamaFields
from llmsrv.http.api.ollama.holding import held_model, reads
from llmsrv.http.api.ollama.names import name_in_reply
from llmsrv.http.api.ollama.replies import durations
from llmsrv.http.api.ollama.truncation import asks_for_more, check_fits
from llmsrv.http.api.prompts import kept, naming, tokenizing
from llmsrv.http.body import as_shape
from llmsrv.http.responses import Json, json_reply, large_reply
from llmsrv.runtime.loaded_model import LoadedModel

routes = Blueprint("ollama_embed", __name__)


class OllamaEmbed(OllamaFields, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=MOST_SEQUENCES)] = ""
    dimensions: Annotated[int, Meta(ge=0)] = 0


class OllamaEmbedOne(OllamaFields, kw_only=True):
    prompt: str = ""


@routes.post("/api/embed")
@reads(OllamaEmbed)
async def embed(body: OllamaEmbed) -> Response:
    """Embed one text or several as vectors of length 1, in Ollama's dialect."""
    model = await held_model(body, check_pools if body.input else None)
    name = name_in_reply(body.model)
    if not body.input:
        return json_reply({"model": name, "embeddings": []})
    texts = [body.input] if isinstance(body.input, str) else body.input
    shape = {"embd_normalize": 2, "dimensions": body.dimensions or None}
    vectors, tokens, size = await _embed(texts, shape, body, model)
    reply = {"model": name, "embeddings": vectors, **durations(), "prompt_eval_count": tokens}
    return await large_reply(lambda: reply, size)


@routes.post("/api/embeddings")
@reads(OllamaEmbedOne)
async def embed_one(body: OllamaEmbedOne) -> Response:
    """Embed one text and leave the vector's length as it is, in Ollama's older dialect."""
    model = await held_model(body, check_pools if body.prompt else None)
    if not body.prompt:
        return json_reply({"embedding": []})
    vectors, _, size = await _embed([body.prompt], {"embd_normalize": -1}, body, model)
    return await large_reply(lambda: {"embedding": next(vectors)}, size)


async def _embed(
    texts: list[str], shape: Json, body: OllamaFields, model: LoadedModel
) -> tuple[Iterator[Floats], int, int]:
    check_pools(model.card)
    most = None
    if body.truncate and not asks_for_more(body, model):
        asked = body.counts.num_ctx
        most = min(asked, model.longest_prompt) if asked > 0 else model.longest_prompt

    def read() -> list[Prompt]:
        prompts = []
        for place, text in enumerate(texts):
            with naming(f"input {place}"):
                tokens = _encode(text, most, model)
                check_fits(len(tokens), body, model)
                prompts.append(Prompt(kept(tokens, model)))
        return prompts

    rows, tokens, size = await embed_prompts(read, "input", as_shape(body.scheduling | shape, Embed), model)
    return (row for (row,) in rows), tokens, size


def _encode(text: str, most: int | None, model: LoadedModel) -> list[int]:
    """Gives at most `most` tokens, the last of which is still the one that the model expects at the end."""
    with tokenizing([text], model, must_fit=most is None):
        tokens = model.tokenizer.encode(text, add_special=True, parse_special=True)
    if most is None or len(tokens) <= most:
        return tokens
    return tokens[:most] if model.tokenizer.closing_id is None else tokens[: most - 1] + tokens[-1:]
