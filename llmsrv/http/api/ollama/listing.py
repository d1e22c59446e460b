"""Ollama's routes that describe the server and its models, and those that llmsrv refuses."""

import hashlib

from msgspec import Struct
from quart import Blueprint, Response

from llmsrv import __version__
from llmsrv.http.api.ollama.bodies import Name
from llmsrv.http.api.ollama.holding import reads
from llmsrv.http.api.ollama.names import with_tag
from llmsrv.http.api.ollama.replies import time_text
from llmsrv.http.api.prompts import can_infill
from llmsrv.http.current_model import current_model
from llmsrv.http.responses import Json, json_reply
from llmsrv.runtime.card import ModelCard
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import NotEnabledError

routes = Blueprint("ollama_listing", __name__)

_API_VERSION = "0.33.0"  # the release of Ollama whose API this follows; apps refuse a server with a low number
_NEVER = "2318-01-01T00:00:00Z"  # about what Ollama reports for a model that stays
_UNITS = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K"))


class OllamaShow(Struct):
    model: Name = ""
    name: Name = ""  # its older spelling


@routes.get("/api/version")
async def version() -> Response:
    """Give the version of Ollama's API that is served, and llmsrv's own."""
    return json_reply({"version": _API_VERSION, "llmsrv": __version__})


@routes.get("/api/tags")
async def tags() -> Response:
    """List the models, in Ollama's dialect."""
    model = current_model()
    return json_reply({"models": [_listed(model.card) | {"capabilities": _capabilities(model)}]})


@routes.get("/api/ps")
async def loaded() -> Response:
    """List the models that are loaded, in Ollama's dialect."""
    card = current_model().card
    return json_reply({"models": [_listed(card) | {"expires_at": _NEVER, "context_length": card.context_length}]})


@routes.post("/api/show")
@reads(OllamaShow)
async def show(body: OllamaShow) -> Response:
    """Describe a model, in Ollama's dialect."""
    model = current_model()
    card = model.card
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
            "capabilities": _capabilities(model),
            "modified_at": time_text(card.loaded_at),
        }
    )


def _listed(card: ModelCard) -> Json:
    name = with_tag(card.name)
    return {
        "name": name,
        "model": name,
        "modified_at": time_text(card.loaded_at),
        "size": card.file_bytes,
        "digest": hashlib.sha256(f"{name} {card.file_bytes} {card.parameters}".encode()).hexdigest(),
        "details": _details(card),
    }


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


def _capabilities(model: LoadedModel) -> list[str]:
    writes = model.card.writes_text
    abilities = {
        "completion": writes,
        "tools": writes,
        "insert": writes and can_infill(model),
        "vision": model.card.sees_images,
        "thinking": writes and model.chat(None).reasons,
        "embedding": model.card.pooling not in (None, "none"),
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
