"""Ollama's routes that describe the server and its models, and those that llmsrv refuses."""

import hashlib
import math
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from quart import Blueprint, Response

from llmsrv import __version__
from llmsrv.http.api.ollama.bodies import Name
from llmsrv.http.api.ollama.holding import reads
from llmsrv.http.api.ollama.names import with_tag
from llmsrv.http.api.ollama.replies import time_text
from llmsrv.http.caller import caller, in_worker
from llmsrv.http.current_model import check_started, named_entry, registry
from llmsrv.http.responses import Json, json_reply
from llmsrv.runtime.card import ModelCard
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.preview import described_card, known_card
from llmsrv.system.errors import NotEnabledError

routes = Blueprint("ollama_listing", __name__)

_API_VERSION = "0.33.0"  # the release of Ollama whose API this follows; apps refuse a server with a low number
_NEVER = "2318-01-01T00:00:00Z"  # about what Ollama reports for a model that stays
_UNITS = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K"))
_NO_DETAILS = dict.fromkeys(("parent_model", "format", "family", "parameter_size", "quantization_level"), "")


class OllamaShow(Struct):
    model: Name = ""
    name: Name = ""  # its older spelling


@routes.get("/api/version")
async def version() -> Response:
    """Give the version of Ollama's API that is served, and llmsrv's own."""
    return json_reply({"version": _API_VERSION, "llmsrv": __version__})


@routes.get("/api/tags")
async def tags() -> Response:
    """List the models, each followed by its adapters, in Ollama's dialect."""
    entries = _offered()
    stored = await in_worker(lambda: list(map(_stored, entries)))
    listed = [
        described | _named(name)
        for entry, described in zip(entries, stored, strict=True)
        for name in (entry.name, *entry.adapter_names)
    ]
    return json_reply({"models": listed})


@routes.get("/api/ps")
async def loaded() -> Response:
    """List the models that are loaded, in Ollama's dialect."""
    return json_reply({"models": [_resident(each, each.model.card) for each in _offered() if each.model]})


@routes.post("/api/show")
@reads(OllamaShow)
async def show(body: OllamaShow) -> Response:
    """Describe a model without loading it, in Ollama's dialect."""
    entry = named_entry(body.model or body.name)
    card = await described_card(entry, caller().tenant)
    facts = {
        "general.architecture": card.family,
        "general.basename": card.name,
        "general.parameter_count": card.parameters,
        f"{card.family}.context_length": card.context_length,  # apps fill this much, so it is what is served
        f"{card.family}.embedding_length": card.width,
    }
    return json_reply(
        {
            "parameters": f"num_ctx {card.context_length}",
            "template": card.chat_template if card.writes_text else "",
            "details": _details(card),
            "model_info": facts,
            "capabilities": _capabilities(card),
            "modified_at": (await in_worker(lambda: _stored(entry)))["modified_at"],
        }
    )


def _offered() -> list[Entry]:
    check_started()
    return registry().offered


def _named(name: str) -> Json:
    tagged = with_tag(name)
    return {"name": tagged, "model": tagged, "digest": hashlib.sha256(tagged.encode()).hexdigest()}


def _stored(entry: Entry) -> Json:
    """Describes a model's file, which blocks. What is in it is known once the model has been loaded or shown."""
    card, modified, size = known_card(entry), 0.0, 0
    if path := Path(card.path) if card else entry.offer.spec.path:
        with suppress(OSError):
            modified = path.stat().st_mtime
            size = sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
    listed = _named(entry.name) | {"modified_at": time_text(modified)}
    if card is None:
        return listed | {"size": size, "details": _NO_DETAILS | {"families": []}}
    return listed | {"size": card.file_bytes, "details": _details(card), "capabilities": _capabilities(card)}


def _resident(entry: Entry, card: ModelCard) -> Json:
    size = entry.memory.total()
    sizes = {"size": size, "size_vram": size - entry.memory["CPU"], "context_length": card.context_length}
    return _named(entry.name) | sizes | {"details": _details(card), "expires_at": _expiry(entry)}


def _expiry(entry: Entry) -> str:
    if entry.expires_at is not None:
        return time_text(entry.expires_at)
    usual = entry.offer.spec.sleep_idle_seconds
    seconds = entry.keep_alive if entry.keep_alive is not None else usual if usual > 0 else math.inf
    return _NEVER if entry.offer.pinned or seconds == math.inf else time_text(time.time() + seconds)


def _details(card: ModelCard) -> Json:
    unit, letter = next((each for each in _UNITS if card.parameters >= each[0]), _UNITS[-1])
    return {
        "parent_model": "",
        "format": card.file_format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{card.parameters / unit:.1f}{letter}",
        "quantization_level": card.weight_types.split(",")[0].split()[-1],
        "context_length": card.context_length,
        "embedding_length": card.width,
    }


def _capabilities(card: ModelCard) -> list[str]:
    writes = card.writes_text and not card.ranks
    abilities = {
        "completion": writes,
        "tools": writes,
        "insert": writes and card.infills,
        "vision": card.sees_images,
        "thinking": writes and card.reasons,
        "embedding": card.pooling not in (None, "none"),
    }
    return [name for name, has in abilities.items() if has]


@routes.post("/api/pull")
async def pull() -> Response:
    raise NotEnabledError("llmsrv does not download from Ollama's registry; start it with -hf OWNER/REPO, or -m FILE")


@routes.post("/api/create")
@routes.post("/api/copy")
@routes.route("/api/blobs/<path:digest>", methods=["HEAD", "POST"])
async def create(digest: str = "") -> Response:
    raise NotEnabledError("llmsrv makes no models from Modelfiles; give a model its name and its defaults with flags")


@routes.post("/api/push")
@routes.delete("/api/delete")
async def manage() -> Response:
    raise NotEnabledError("llmsrv keeps no store of Ollama's models to push or delete from; manage the files yourself")
