"""Reranking, in Jina's dialect and in that of Text Embeddings Inference."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.engine.request import Request
from llmsrv.http.abilities import check_ranks
from llmsrv.http.api.fields import SchedulingFields, check_batch
from llmsrv.http.api.prompts import kept, naming, tokenizing
from llmsrv.http.body import takes
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.responses import Json, large_reply, submit
from llmsrv.models.ranker import Ranker
from llmsrv.models.truncation import Truncator
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("rerank", __name__)


class Document(Struct):
    """A document, or a query, as an object. Jina's and vLLM's may hold images."""

    text: str | None = None
    image: Any = None
    image_url: Any = None
    content: Any = None


class Rerank(SchedulingFields, kw_only=True):
    query: str | Document
    documents: list[str | Document] | None = None
    texts: list[str] | None = None  # asks for the other dialect
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    return_text: bool = False
    truncate: bool = False
    truncation_direction: Literal["right", "left", "Right", "Left"] = "right"


def _text(given: str | Document, where: str) -> str:
    if isinstance(given, str):
        return given
    if given.image or given.image_url or (given.content and given.text is None):
        raise RequestError(f"`{where}` has an image or parts, and llmsrv ranks only text; send a string")
    if given.text is None:
        raise RequestError(f"`{where}` has no `text`; add it")
    return given.text


def _truncator(query: str, fields: Rerank, ranker: Ranker, model: LoadedModel) -> Truncator:
    keeps_end = fields.truncation_direction.lower() == "left"
    with naming("`query`"), tokenizing([query], model, must_fit=False):
        return Truncator(ranker, query, model.longest_prompt, keeps_end=keeps_end)


class Ranking(NamedTuple):
    texts: list[str]
    scores: list[float]
    best: list[int]  # the indices of the `top_n` highest scores
    tokens: int


async def rank(fields: Rerank, model: LoadedModel, most_document_tokens: int | None = None) -> Ranking:
    """Scores the documents. `most_document_tokens` counts only with `truncate`."""
    check_ranks(model.card)
    ranker = model.ranker
    assert ranker
    documents = fields.documents or fields.texts
    if not documents:
        raise RequestError("the body has no `documents`; send a list of at least one text")
    check_batch(len(documents))
    query = _text(fields.query, "query")
    texts = [_text(each, f"documents[{place}]") for place, each in enumerate(documents)]
    model.check_room(caller().tenant)
    reuse = model.defaults.reuse_cache
    usual = Request(fields.empty_prompt(model), 0, pooling=ranker.pooling, reuse_cache=reuse, priority=fields.priority)

    def all_requests() -> list[Request]:
        truncator = _truncator(query, fields, ranker, model) if fields.truncate else None
        return [request_for(index, text, truncator) for index, text in enumerate(texts)]

    def request_for(index: int, text: str, truncator: Truncator | None) -> Request:
        with naming(f"document {index} with the query"):
            with tokenizing([text] if truncator else [query, text], model, must_fit=not truncator):
                prompt, second = (
                    truncator.prompt(text, most_document_tokens) if truncator else ranker.prompt(query, text)
                )
            request = replace(usual.with_tokens(kept(prompt, model)), second_text=second)
            model.check(request)  # now, or a long query would be cut into tokens once for every document
        return request

    requests = await off_loop(all_requests, size=caller().body_bytes + len(texts) * len(query))
    finished = await submit(model, requests).finished()
    scores = await off_loop(
        lambda: [ranker.score(each.embedding[0]) for each in finished if each.embedding is not None]
    )
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: fields.top_n]
    return Ranking(texts, scores, best, sum(len(request.prompt) for request in requests))


@routes.post("/rerank")
@routes.post("/reranking")
@routes.post("/v1/reranking")
@routes.post("/v1/rerank")
@takes(Rerank, check_ranks)
async def rerank(fields: Rerank, model: LoadedModel) -> Response:
    """Order documents by how well each answers a query."""
    texts, scores, best, tokens = await rank(fields, model)

    def entry(index: int, label: str, text: Json, *, with_text: bool) -> Json:
        return {"index": index, label: scores[index]} | (text if with_text else {})

    if not fields.documents:
        ranked = (entry(at, "score", {"text": texts[at]}, with_text=fields.return_text) for at in best)
        return await large_reply(lambda: ranked, caller().body_bytes)
    results = (
        entry(at, "relevance_score", {"document": {"text": texts[at]}}, with_text=fields.return_documents)
        for at in best
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "model": model.card.name, "usage": usage, "results": results}
    return await large_reply(lambda: body, caller().body_bytes)
