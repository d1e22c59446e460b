"""Reranking in Cohere's dialect, which shortens what is too long and has scores from 0 to 1."""

import uuid
from typing import Annotated, Literal

from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.http.abilities import check_ranks
from llmsrv.http.api.rerank import Rerank, rank
from llmsrv.http.body import takes
from llmsrv.http.caller import caller
from llmsrv.http.responses import Json, error_reply, large_reply
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("cohere", __name__)


class _Spans(Struct):
    mode: Literal["enabled", "disabled"] = "enabled"


class CohereRerank(Rerank, kw_only=True):
    truncate: bool = True
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] = 4096
    relevant_spans: _Spans | None = None


def cohere_error_reply(described: Json) -> Response:
    return error_reply(described, message=described["message"])


@routes.post("/v2/rerank")
@takes(CohereRerank, check_ranks)
async def rerank(fields: CohereRerank, model: LoadedModel) -> Response:
    """Order documents by how well each answers a query, in Cohere's dialect."""
    if fields.relevant_spans and fields.relevant_spans.mode == "enabled":
        raise RequestError("`relevant_spans` is not supported, since a reranker gives one score; leave it out")
    texts, scores, best, tokens = await rank(fields, model, fields.max_tokens_per_doc)
    ranker = model.ranker
    assert ranker

    def result(index: int) -> Json:
        scored = {"index": index, "relevance_score": ranker.chance(scores[index])}
        return scored | {"document": {"text": texts[index]}} if fields.return_documents else scored

    meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": tokens}}
    body = {"id": str(uuid.uuid4()), "results": map(result, best), "meta": meta}
    return await large_reply(lambda: body, caller().body_bytes)
