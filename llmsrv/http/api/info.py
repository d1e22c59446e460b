"""Routes that describe the server: its health, its model and its settings."""

from quart import Blueprint, Response
from werkzeug.exceptions import NotFound

from llmsrv import __version__
from llmsrv.http.api.reports import own_settings_json, workers_json
from llmsrv.http.caller import caller
from llmsrv.http.current_model import current_model, switches
from llmsrv.http.responses import Json, json_reply
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import NotEnabledError

routes = Blueprint("info", __name__)
open_routes = Blueprint("open", __name__)  # these need no API key

_VOCABULARY_TYPES = {"spm": 1, "bpe": 2, "wordpiece": 3, "unigram": 4}


@open_routes.get("/health")
@open_routes.get("/v1/health")
async def health() -> Response:
    """Answer 200 once the model is loaded, and 503 until then or while it cannot compute."""
    current_model().check_health()
    return json_reply({"status": "ok"})


def _described(model: LoadedModel) -> Json:
    card = model.card
    meta = {
        "vocab_type": _VOCABULARY_TYPES[model.tokenizer.kind],
        "n_vocab": len(model.tokenizer.pieces),
        "n_ctx": model.card.context_length,
        "n_ctx_train": card.trained_context,
        "n_embd": card.width,
        "n_params": card.parameters,
        "size": card.file_bytes,
        "ftype": card.weight_types,
    }
    # "llamacpp" as in llama-server, so that a client which looks for it treats the two alike.
    entry = {"id": card.name, "object": "model", "created": card.loaded_at, "owned_by": "llamacpp"}
    return entry | {"aliases": card.aliases, "tags": card.tags, "meta": meta}


@open_routes.get("/v1/models")
@open_routes.get("/models")
async def models() -> Response:
    """List the one model."""
    model = current_model()
    uses = {"completion": model.card.writes_text, "embedding": model.card.pooling, "rerank": model.ranker}
    uses["multimodal"] = model.images is not None
    capabilities = [name for name, has in uses.items() if has]
    plain = {"name": model.card.name, "model": model.card.name, "type": "model", "capabilities": capabilities}
    return json_reply({"object": "list", "data": [_described(model)], "models": [plain]})


@open_routes.get("/v1/models/<path:name>")
async def describe_model(name: str) -> Response:
    """Describe the model, by any of its names."""
    model = current_model()
    if name not in model.card.aliases:
        raise NotFound("no model has this name; GET /v1/models lists the one that is served")
    return json_reply(_described(model))


@routes.get("/props")
async def properties() -> Response:
    """Show the server's defaults, template and switches."""
    model = current_model()
    card, features, tokenizer = model.card, switches(), model.tokenizer
    bos, eos = ("" if token is None else tokenizer.decode([token]) for token in (tokenizer.bos_id, tokenizer.eos_id))
    return json_reply(
        {
            "default_generation_settings": {
                "n_ctx": model.card.context_length,
                "params": own_settings_json(model.defaults),
            },
            "total_slots": card.slots,
            "model_alias": card.name,
            "model_path": card.path,
            "model_ftype": card.weight_types,
            "modalities": {"vision": model.images is not None, "video": False, "audio": False},
            "media_marker": features.media_marker,
            "chat_template": card.chat_template,
            "chat_template_caps": model.chat(None).capabilities,
            "chat_format": model.chat(None).format_name,
            "bos_token": bos,
            "eos_token": eos,
            "build_info": f"llmsrv-{__version__}",
            "is_sleeping": False,
            "endpoint_slots": features.slots,
            "endpoint_slot_actions": model.slot_actions is not None,
            "endpoint_props": False,
            "endpoint_metrics": features.metrics,
            "tenant": caller().tenant.name or None,
            "ui": features.ui,
            "webui": features.ui,
            "ui_settings": features.ui_settings,
            "cors_proxy_enabled": False,
            "workers": workers_json(model.workers()),
        }
    )


@routes.get("/lora-adapters")
async def adapters() -> Response:
    """List the adapters, of which llmsrv loads none."""
    current_model()
    return json_reply([])


@routes.post("/props")
async def change_properties() -> Response:
    raise NotEnabledError("settings cannot change while the server runs; restart it with other flags")
