"""Reranking, in Jina's dialect and in that of Text Embeddings Inference."""

from typing import Annotated

from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.engine.request import Request
from llmsrv.errors import NotEnabledError, RequestError
from llmsrv.http.body import off_loop, takes
from llmsrv.http.fields import check_batch
from llmsrv.http.prompts import check_could_fit, checked_part
from llmsrv.http.state import Served
from llmsrv.http.wire import Json, json_reply, submit

routes = Blueprint("rerank", __name__)


class Document(Struct):
    text: str


class Rerank(Struct):
    query: str
    documents: list[str | Document] | None = None
    texts: list[str] | None = None  # asks for the other dialect
    model: str | None = None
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
    state.service.check_room()

    def request_for(index: int, text: str) -> Request:
        check_could_fit(len(fields.query) + len(text), state)
        prompt, second = ranker.prompt(fields.query, text)
        request = Request(prompt, 0, pooling=ranker.pooling, second_text=second, reuse_cache=state.defaults.reuse_cache)
        # Now, or a long query would be cut into tokens once for every document.
        return checked_part(request, f"document {index} with the query", state)

    requests = await off_loop(lambda: [request_for(*each) for each in enumerate(texts)])
    finished = await submit(state, requests).finished()
    scores = await off_loop(
        lambda: [ranker.score(each.embedding[0]) for each in finished if each.embedding is not None]
    )
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: fields.top_n]

    def entry(index: int, label: str, text: Json, *, with_text: bool) -> Json:
        return {"index": index, label: scores[index]} | (text if with_text else {})

    if not fields.documents:
        return json_reply([entry(at, "score", {"text": texts[at]}, with_text=fields.return_text) for at in best])
    results = [
        entry(at, "relevance_score", {"document": {"text": texts[at]}}, with_text=fields.return_documents)
        for at in best
    ]
    tokens = sum(len(request.prompt) for request in requests)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"object": "list", "model": fields.model or state.card.name, "usage": usage, "results": results})
