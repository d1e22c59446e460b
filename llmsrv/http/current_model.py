"""Gives a view the model that it serves, and the server's switches for its routes."""

from dataclasses import dataclass
from typing import Any

from quart import current_app

from llmsrv.media.sources import Sources
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import UnavailableError

MODEL = "llmsrv.model"
AWAITED = "llmsrv.awaited"  # what loading waits for
SWITCHES = "llmsrv.switches"


@dataclass(frozen=True)
class Switches:
    metrics: bool
    slots: bool
    ui: bool
    ui_settings: dict[str, Any]  # for a page that --path serves
    media_sources: Sources
    media_marker: str  # stands for an image in a `prompt_string`


def current_model() -> LoadedModel:
    """Gives the model, within a view. A response's generator runs after the view's context is gone."""
    model: LoadedModel | None = current_app.extensions.get(MODEL)
    if model is None:
        awaited = current_app.extensions.get(AWAITED)
        raise UnavailableError(f"Loading model; waiting for {awaited}" if awaited else "Loading model")
    return model


def switches() -> Switches:
    found: Switches = current_app.extensions[SWITCHES]
    return found
