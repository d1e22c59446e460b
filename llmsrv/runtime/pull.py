"""Downloads all that a load would, and loads nothing."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from llmsrv.runtime.adapters import open_adapters
from llmsrv.runtime.draft import find_draft
from llmsrv.runtime.load import check_model, check_room, demand_of
from llmsrv.runtime.locate import fetch_model, open_model
from llmsrv.runtime.mtp import choose_mtp_of
from llmsrv.runtime.projector import find_sight
from llmsrv.runtime.spec import ModelSpec


def pull(spec: ModelSpec) -> Path:
    """Fetches the model with its projector and drafter, and gives its path."""
    check = partial(check_model, spec)
    path = fetch_model(spec, check)
    model = open_model(spec, check)
    adapted = replace(model, graph=open_adapters(spec, model)[0])
    named = find_draft(model, spec)
    sight = find_sight(spec, model, partial(check_room, spec, adapted))
    choose_mtp_of(model, spec, named, adapted.graph, demand_of(spec, adapted, sight.plan if sight else None))
    return path
