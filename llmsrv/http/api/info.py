"""Routes that describe the server: its health, its models and its settings."""

from quart import Blueprint, Response, current_app, request
from werkzeug.exceptions import HTTPException, NotFound

from llmsrv import __version__
from llmsrv.http.access import Access
from llmsrv.http.api.model_list import card_json, download_json, entry_json, plain_json
from llmsrv.http.api.reports import own_settings_json, workers_json
from llmsrv.http.caller import caller
from llmsrv.http.current_model import (
    asked_name,
    check_started,
    hold_model,
    named_entry,
    query_switch,
    registry,
    switches,
)
from llmsrv.http.responses import Json, json_reply
from llmsrv.runtime.card import ModelCard
from llmsrv.runtime.entry import Entry
from llmsrv.system.errors import NotEnabledError

routes = Blueprint("info", __name__)
open_routes = Blueprint("open", __name__)  # these need no API key

ACCESS = "llmsrv.access"


@open_routes.get("/health")
@open_routes.get("/v1/health")
async def health() -> Response:
    """Answer 200 once the server has started, and 503 until then or while a loaded model cannot compute."""
    models = registry()
    models.check_started()
    name = request.args.get("model")
    for model in filter(None, [models.find(name).model]) if name else models.loaded:
        model.check_health()
    return json_reply({"status": "ok"})


def _check_caller() -> None:
    """Refuses a caller of an open route as any other route would."""
    access: Access = current_app.extensions[ACCESS]
    access.check_host(request.method, request.headers)
    access.check_key(request.headers)


def _is_trusted() -> bool:
    try:
        _check_caller()
    except HTTPException:
        return False
    return True


@open_routes.get("/v1/models")
@open_routes.get("/models")
async def models() -> Response:
    """List the models."""
    check_started()
    offered = registry()
    if not offered.is_router:
        card = offered.entries[0].card
        assert card
        return json_reply({"object": "list", "data": [card_json(card)], "models": [plain_json(card.name, card)]})
    if query_switch("reload"):
        _check_caller()
        await offered.reload()
    entries, trusted = [each for each in offered.entries if not each.offer.hidden], _is_trusted()
    downloads = offered.downloads.running
    data = [entry_json(each, downloads.get(each.name), with_paths=trusted) for each in entries]
    data += [download_json(name, each) for name, each in downloads.items() if not offered.knows(name)]
    return json_reply(
        {"object": "list", "data": data, "models": [plain_json(each.name, each.card) for each in entries]}
    )


@open_routes.get("/v1/models/<path:name>")
async def describe_model(name: str) -> Response:
    """Describe a model, by any of its names."""
    entry, offered = named_entry(name), registry()
    if offered.is_router:
        return json_reply(entry_json(entry, offered.downloads.running.get(entry.name), with_paths=_is_trusted()))
    if not entry.card or name not in entry.names:
        raise NotFound("no model has this name; GET /v1/models lists the one that is served")
    return json_reply(card_json(entry.card))


@routes.get("/props")
async def properties() -> Response:
    """Show the server's switches, and a model's defaults and template."""
    offered, features = registry(), switches()
    own = {
        "media_marker": features.media_marker,
        "build_info": f"llmsrv-{__version__}",
        "endpoint_slots": features.slots,
        "endpoint_props": False,
        "endpoint_metrics": features.metrics,
        "tenant": caller().tenant.name or None,
        "ui": features.ui,
        "webui": features.ui,
        "ui_settings": features.ui_settings,
        "cors_proxy_enabled": False,
    }
    if offered.is_router and not asked_name():
        rules, default = offered.rules, offered.default
        own |= {"role": "router", "max_instances": rules.most_loaded, "models_autoload": rules.autoload}
        return json_reply((_model_properties(default, default.card) if default and default.card else {}) | own)
    entry = named_entry()
    return json_reply(_model_properties(entry, entry.card or (await hold_model()).card) | own)


def _model_properties(entry: Entry, card: ModelCard) -> Json:
    return {
        "default_generation_settings": {"n_ctx": card.context_length, "params": own_settings_json(card.defaults)},
        "total_slots": card.slots,
        "model_alias": card.name,
        "model_path": card.path,
        "model_ftype": card.weight_types,
        "modalities": {"vision": card.sees_images, "video": False, "audio": False},
        "chat_template": card.chat_template,
        "chat_template_caps": card.chat_capabilities,
        "chat_format": card.chat_format,
        "bos_token": card.bos_token,
        "eos_token": card.eos_token,
        "is_sleeping": entry.state == "sleeping",
        "endpoint_slot_actions": card.saves_slots,
        "workers": workers_json(entry.model.workers() if entry.model else []),
    }


@routes.get("/lora-adapters")
async def adapters() -> Response:
    """List the adapters, of which llmsrv loads none."""
    named_entry()
    return json_reply([])


@routes.post("/props")
async def change_properties() -> Response:
    raise NotEnabledError("settings cannot change while the server runs; restart it with other flags")
