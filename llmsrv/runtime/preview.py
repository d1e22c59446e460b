"""Describes a model that has never been loaded, from its files' headers."""

from dataclasses import replace

from llmsrv.engine.settings import EngineSettings
from llmsrv.runtime.card import ModelCard, card_of
from llmsrv.runtime.defaults import read_defaults
from llmsrv.runtime.locate import open_model
from llmsrv.runtime.spec import ModelSpec


def preview_card(spec: ModelSpec) -> ModelCard:
    """Gives the card that a load would, but for a context that memory may shorten. It downloads nothing, and blocks.

    It raises StartupError for a model that is missing or bad.
    """
    model = open_model(replace(spec, offline=True), lambda _: None)
    context = min(length for length in (model.context_length, spec.slot_ctx_size, spec.ctx_size) if length > 0)
    settings = EngineSettings(pages=0, context_length=context, slots=0)
    sees_images = bool(spec.mmproj or spec.mmproj_url)
    return card_of(spec, model, read_defaults(spec, model), settings, sees_images=sees_images, speculates=False)
