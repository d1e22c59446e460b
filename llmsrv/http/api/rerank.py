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
from llmsrv.http.responses import Json, large_reply, submit
from llmsrv.runtime.loaded_model import LoadedModel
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
async def rerank(fields: Rerank, model: LoadedModel) -> Response:
    """Order documents by how well each answers a query."""
    if (ranker := model.ranker) is None:
        raise NotEnabledError("this model has no classifier to rank with; serve a reranker")
    texts = [each if isinstance(each, str) else each.text for each in fields.documents or fields.texts or ()]
    if not texts:
        raise RequestError("the body has no `documents`; send a list of at least one text")
    check_batch(len(texts))
    model.check_room(caller().tenant)
    reuse = model.defaults.reuse_cache
    usual = Request(fields.empty_prompt(), 0, pooling=ranker.pooling, reuse_cache=reuse, priority=fields.priority)

    def request_for(index: int, text: str) -> Request:
        with tokenizing([fields.query, text], model):
            prompt, second = ranker.prompt(fields.query, text)
        request = replace(usual.with_tokens(kept(prompt, model)), second_text=second)
        # Now, or a long query would be cut into tokens once for every document.
        return checked_part(request, f"document {index} with the query", model)

    size = caller().body_bytes + len(texts) * len(fields.query)
    requests = await off_loop(lambda: [request_for(*each) for each in enumerate(texts)], size=size)
    finished = await submit(model, requests).finished()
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
    body = {"object": "list", "model": model.card.name, "usage": usage, "results": results}
    return await large_reply(lambda: body, caller().body_bytes)
