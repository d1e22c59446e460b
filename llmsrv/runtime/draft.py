"""Loads the small model that draft tokens for the large one, and checks that the two can work together."""

import logging

from llmsrv.backend import PAGE_TOKENS
from llmsrv.cli.settings import Settings
from llmsrv.engine.draft.model import DraftModel
from llmsrv.formats.hub import repositories
from llmsrv.graph import KvFormat
from llmsrv.models import Model, load_model
from llmsrv.runtime.placement.local import Placement, place
from llmsrv.system.errors import StartupError

log = logging.getLogger(__name__)

_USUAL_POOL_TOKENS = 16384
_USUAL_STREAMS = 8  # with more, checking draft tokens costs too much for them to be made


def load_draft(model: Model, settings: Settings, threads: int | None) -> DraftModel | None:
    """Comes before the large model is placed, since that takes the memory that is left."""
    if not settings.draft_max and (settings.draft_hf_repo or settings.draft_model):
        log.warning("not loading the draft model, since --draft-max is 0")
        return None
    path = repositories.download(settings.draft_hf_repo) if settings.draft_hf_repo else settings.draft_model
    if path is None:
        return None
    draft = load_model(path)
    for each in (model, draft):
        if not each.writes_text:
            raise StartupError(f"{each.name} writes no text, so there is nothing to draft; leave out -md and -hfd")
    shared_ids = _shared_ids(draft, model)
    placed = place(
        draft.graph,
        Placement(settings.backend, settings.draft_gpu_layers, settings.draft_devices or settings.devices),
        ctx_size=settings.draft_ctx_size or settings.ctx_size or _USUAL_POOL_TOKENS,
        context=draft.context_length,
        slots=_USUAL_STREAMS,
        kv_format=KvFormat(),
        threads=threads,
    )
    context_length = min(placed.pages * PAGE_TOKENS, draft.context_length)
    log.info("draft    %s, for sequences of up to %d tokens", draft.name, context_length)
    for line in placed.lines:
        log.info("         %s", line)
    return DraftModel(placed.runner, placed.pages, context_length, shared_ids, placed.other_pools)


def _shared_ids(draft: Model, model: Model) -> int:
    """Sizes of one family pad their vocabularies differently, and fine-tunes rename control tokens."""
    ours, theirs = model.tokenizer, draft.tokenizer
    control_ids = ours.control_ids | theirs.control_ids
    for token, (piece, other) in enumerate(zip(ours.pieces, theirs.pieces, strict=False)):
        if piece != other and piece and other and token not in control_ids:
            raise StartupError(
                f"the draft model {draft.name} has another vocabulary than {model.name}, from token {token} on; "
                "give a smaller model of the same family, or leave out -md"
            )
    return min(len(ours.pieces), len(theirs.pieces))
