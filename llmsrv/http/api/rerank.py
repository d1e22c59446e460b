"""Reranking, in Jina's dialect and in that of Text Embeddings Inference."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.engine.request import Request
from llmsrv.http.api.fields import SchedulingFields, check_batch
from llmsrv.http.api.prompts import checked_part, kept, tokenizing
from llmsrv.http.body import takes
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.current_model import Served
from llmsrv.http.responses import Json, large_reply, submit
from llmsrv.kv.tenants import salt_digest
from llmsrv.system.errors import NotEnabledError, RequestError

routes = Blueprint("rerank", __name__)


class Document(Struct):
    text: str


class Rerank(SchedulingFields, kw_only=True):
    query: str
    documents: list[str | Document] | None = None
    texts: list[str] | None = None  # asks for the other dialect
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    return_text: bool = False


@routes.post("/rerank")
@routes.post("/reranking")
@routes.post("/v1/reranking")
@routes.post("/v1/rerank")
@takes(Rerank)
async def rerank(fields: Rerank, state: Served) -> Response:
    """Order documents by how well each answers a query."""
    if (ranker := state.ranker) is None:
        raise NotEnabledError("this model has no classifier to rank with; serve a reranker")
    texts = [each if isinstance(each, str) else each.text for each in fields.documents or fields.texts or ()]
    if not texts:
        raise RequestError("the body has no `documents`; send a list of at least one text")
    check_batch(len(texts))
    state.service.check_room(caller().tenant)
    salt, reuse = salt_digest(fields.cache_salt), state.defaults.reuse_cache
    usual = Request([], 0, pooling=ranker.pooling, reuse_cache=reuse, salt=salt, priority=fields.priority)

    def request_for(index: int, text: str) -> Request:
        with tokenizing([fields.query, text], state):
            prompt, second = ranker.prompt(fields.query, text)
        request = replace(usual, prompt=kept(prompt, state), second_text=second)
        # Now, or a long query would be cut into tokens once for every document.
        return checked_part(request, f"document {index} with the query", state)

    size = caller().body_bytes + len(texts) * len(fields.query)
    requests = await off_loop(lambda: [request_for(*each) for each in enumerate(texts)], size=size)
    finished = await submit(state, requests).finished()
    scores = await off_loop(
        lambda: [ranker.score(each.embedding[0]) for each in finished if each.embedding is not None]
    )
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: fields.top_n]

    def entry(index: int, label: str, text: Json, *, with_text: bool) -> Json:
        return {"index": index, label: scores[index]} | (text if with_text else {})

    if not fields.documents:
        ranked = (entry(at, "score", {"text": texts[at]}, with_text=fields.return_text) for at in best)
        return await large_reply(lambda: ranked, caller().body_bytes)
    results = (
        entry(at, "relevance_score", {"document": {"text": texts[at]}}, with_text=fields.return_documents)
        for at in best
    )
    tokens = sum(len(request.prompt) for request in requests)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "model": state.card.name, "usage": usage, "results": results}
    return await large_reply(lambda: body, caller().body_bytes)
