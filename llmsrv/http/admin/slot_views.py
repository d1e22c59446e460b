"""Writes a snapshot's slots as JSON."""

from llmsrv.engine.snapshot import SlotView
from llmsrv.http.api.reports import settings_json
from llmsrv.http.responses import Json
from llmsrv.runtime.card import ModelCard

_STATE_NAMES = {"prefill": "reading", "decode": "writing"}  # as clients of /slots/overview know them


def described(view: SlotView, card: ModelCard) -> Json:
    """Gives a slot as llama-server's /slots does."""
    facts = {
        "id": view.number,
        "n_ctx": card.context_length,
        "speculative": card.speculates,
        "is_processing": view.is_processing,
        "n_tokens": view.tokens,
        "id_conversation": view.conversation,
    }
    if (request := view.request) is None:
        return facts
    limit = request.settings.max_tokens
    progress = {
        "has_next_token": view.is_processing and view.state != "busy",
        "has_new_line": request.has_new_line,
        "n_remain": -1 if limit is None else limit - request.made,
        "n_decoded": request.made,
    }
    done = request.prompt_tokens if request.made else min(view.tokens, request.prompt_tokens)
    return facts | {
        "id_task": request.id,
        "n_prompt_tokens": view.tokens,  # llama-server counts the reply's too
        "n_prompt_tokens_processed": max(0, done - request.cached),
        "n_prompt_tokens_cache": request.cached,
        "params": settings_json(request.settings),
        "next_token": [progress],
    }


def in_brief(view: SlotView) -> Json:
    request = view.request
    made, seconds = (request.made, request.seconds) if request else (0, 0)
    return {
        "id": view.number,
        "state": _STATE_NAMES.get(view.state, view.state),
        "n_tokens": view.tokens,
        "id_conversation": view.conversation,
        "n_decoded": made,
        "tokens_per_second": round((made - 1) / seconds, 1) if made > 1 and seconds > 0 else 0,
        "n_shifts": view.dropped // request.discard if request and view.dropped > 0 else 0,
    }
