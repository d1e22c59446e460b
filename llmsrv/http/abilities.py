"""What a route needs of its model. Each check raises the route's refusal from the card, so it needs no load."""

from collections.abc import Callable

from llmsrv.runtime.card import ModelCard
from llmsrv.system.errors import NotEnabledError, RequestError

Need = Callable[[ModelCard], None]


def check_writes(card: ModelCard) -> None:
    if not card.writes_text:
        raise NotEnabledError("this model writes no text; an embedder serves /v1/embeddings, a reranker /v1/rerank")


def check_infills(card: ModelCard) -> None:
    if not card.infills:
        raise NotEnabledError("this model has no fill-in-the-middle tokens; serve a code model that has them")


def check_ranks(card: ModelCard) -> None:
    if not card.ranks:
        raise NotEnabledError("this model has no classifier to rank with; serve a reranker")


def check_embeds(card: ModelCard) -> None:
    if card.pooling is None:
        instead = "use /v1/rerank with this model, or " if card.ranks else ""
        raise NotEnabledError(
            f"embeddings are off; {instead}start the server with --embeddings, and --pooling if the model names none"
        )


def check_pools(card: ModelCard) -> None:
    check_embeds(card)
    if card.pooling == "none":
        raise RequestError(
            "this model gives a vector for each token; start with --pooling mean, cls or last, or use /embedding"
        )


def meets(card: ModelCard | None, need: Need) -> bool:
    """Says whether a model is known to pass a check."""
    if card is None:
        return False
    try:
        need(card)
    except (NotEnabledError, RequestError):
        return False
    return True
