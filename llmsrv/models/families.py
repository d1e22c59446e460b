"""Which file builds which model."""

from collections.abc import Callable
from typing import NamedTuple

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Graph
from llmsrv.models import llama
from llmsrv.models.checkpoint import Checkpoint


class Family(NamedTuple):
    build: Callable[[Checkpoint], Graph]
    architectures: tuple[str, ...]  # general.architecture in GGUF
    model_types: tuple[str, ...]  # model_type in config.json


FAMILIES = (Family(llama.build, architectures=("llama",), model_types=("llama", "mistral")),)


def find_family(settings: Fields, *, is_gguf: bool) -> tuple[str, Family]:
    name = settings.get("general.architecture" if is_gguf else "model_type", str)
    known = {
        alias: family for family in FAMILIES for alias in (family.architectures if is_gguf else family.model_types)
    }
    if name not in known:
        mend = f"use a model of one of these: {', '.join(sorted(known))}"
        raise BadFileError(settings.path, f"the model family {quote(name)} is not supported", mend)
    return name, known[name]
