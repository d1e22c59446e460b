"""The routes that list LoRA adapters and set their default scales."""

from quart import Blueprint, Response

from llmsrv.http.api.fields import Scales, scales_by_id
from llmsrv.http.body import SHAPES, read_list
from llmsrv.http.caller import caller
from llmsrv.http.current_model import named_entry
from llmsrv.http.responses import json_reply
from llmsrv.runtime.adapters import Adapters
from llmsrv.runtime.preview import described_adapters

routes = Blueprint("adapters", __name__)


@routes.get("/lora-adapters")
async def list_adapters() -> Response:
    """List the adapters, with the scales that apply to a request that names none."""
    adapters = await _adapters()
    scales = adapters.scales(caller().tenant)
    return json_reply(
        [
            {"id": number, "name": each.name, "path": each.path, "scale": scales.get(number, 0.0)}
            | {"task_name": each.task_name, "prompt_prefix": each.prompt_prefix}
            for number, each in enumerate(adapters.loaded)
        ]
    )


@routes.post("/lora-adapters")
async def set_scales() -> Response:
    """Set those scales, for requests that are yet to come. An adapter that is left out gets 0."""
    scales = scales_by_id(await read_list(Scales))
    (await _adapters()).set_scales(caller().tenant, scales)
    return json_reply({"success": True})


SHAPES[set_scales] = Scales


async def _adapters() -> Adapters:
    return await described_adapters(named_entry(), caller().tenant)
