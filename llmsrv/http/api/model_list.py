"""Describes models as llama-server's lists do."""

from llmsrv.http.responses import Json
from llmsrv.runtime.card import ModelCard, as_text
from llmsrv.runtime.downloads import Download
from llmsrv.runtime.entry import STAGES, Entry, Stage, State

_VOCABULARY_TYPES = {"spm": 1, "bpe": 2, "wordpiece": 3, "unigram": 4}


def card_json(card: ModelCard) -> Json:
    meta = {
        "vocab_type": _VOCABULARY_TYPES[card.vocabulary_kind],
        "n_vocab": card.vocabulary_size,
        "n_ctx": card.context_length,
        "n_ctx_train": card.trained_context,
        "n_embd": card.width,
        "n_params": card.parameters,
        "size": card.file_bytes,
        "ftype": card.weight_types,
    }
    return _named(card.name, card.loaded_at) | {"aliases": card.aliases, "tags": card.tags, "meta": meta}


def plain_json(name: str, card: ModelCard | None) -> Json:
    """Describes a model for the second list, of names and uses. Its uses are known once it has been loaded."""
    uses = {}
    if card:
        uses = {"completion": card.writes_text, "embedding": bool(card.pooling), "rerank": card.ranks}
        uses["multimodal"] = card.sees_images
    return {"name": name, "model": name, "type": "model", "capabilities": [use for use, has in uses.items() if has]}


def entry_json(entry: Entry, download: Download | None, *, with_paths: bool) -> Json:
    """Describes one of a router's models. A failure's message counts as a path, since it names files."""
    offer, card = entry.offer, entry.card
    described = card_json(card) if card else _named(entry.name) | {"aliases": entry.names, "tags": offer.spec.tags}
    status = {"value": entry.state} | status_json(entry.state, entry.stage, entry.failure)
    if download and entry.state == "downloading":
        status["progress"] = bytes_json(entry.name, download.done, download.total)
    if not with_paths:
        status.pop("error", None)
    elif path := card.path if card else offer.spec.path:
        described["path"] = as_text(str(path))
    sees = card.sees_images if card else bool(offer.spec.mmproj or offer.spec.mmproj_url)
    modalities = {"input_modalities": ["text", "image"] if sees else ["text"], "output_modalities": ["text"]}
    own = {"source": offer.source, "pinned": offer.pinned, "memory": dict(entry.memory)}
    return described | {"status": status, "architecture": modalities} | own


def download_json(name: str, download: Download) -> Json:
    progress = bytes_json(name, download.done, download.total)
    return _named(name) | {"status": {"value": "downloading", "progress": progress}}


def status_json(state: State, stage: Stage, failure: str | None) -> Json:
    """Gives what goes with a state."""
    if state == "loading":
        return {"progress": {"stages": STAGES, "current": stage, "value": STAGES.index(stage) / len(STAGES)}}
    return {"failed": True, "exit_code": 1, "error": as_text(failure)} if failure and state == "unloaded" else {}


def bytes_json(name: str, done: int, total: int) -> Json:
    return {name: {"done": done, "total": total}}


def _named(name: str, created: int = 0) -> Json:
    # "llamacpp" as in llama-server, so that a client which looks for it treats the two alike.
    return {"id": name, "object": "model", "created": created, "owned_by": "llamacpp"}
