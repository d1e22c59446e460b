"""The fields that Ollama's requests share, and their translation to llmsrv's own."""

from dataclasses import fields as fields_of
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llmsrv.chat.conversation import effort_variables
from llmsrv.http.api.chats import ChatFields
from llmsrv.http.api.fields import Integer, Salt, Schema
from llmsrv.http.body import as_shape, whole
from llmsrv.http.responses import Json
from llmsrv.media.limits import MOST_IMAGES
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import RequestError

Images = Annotated[list[str], Meta(max_length=MOST_IMAGES)]
Name = Annotated[str, Meta(max_length=1024)]

_SAME_OPTIONS = frozenset({"stop", *(field.name for field in fields_of(Sampling))})


class Counts(Struct):
    """The options that llmsrv knows under other names. For the first two, 0 or less leaves it to the server."""

    num_ctx: Integer = 0
    num_predict: Integer = 0
    num_keep: Integer | None = None


class OllamaFields(Struct, kw_only=True):
    model: Name = ""
    keep_alive: float | Annotated[str, Meta(max_length=64)] | None = None
    options: Annotated[dict[str, Any], Meta(max_length=256)] | None = None
    truncate: bool = True
    cache_salt: Salt | None = None
    priority: Integer = 0

    @property
    def counts(self) -> Counts:
        return as_shape({name: whole(value) for name, value in (self.options or {}).items()}, Counts, "options")

    @property
    def scheduling(self) -> Json:
        return {"cache_salt": self.cache_salt, "priority": self.priority}


class WritingFields(OllamaFields, kw_only=True):
    stream: bool = True
    format: Literal["", "json"] | Schema = ""
    think: bool | Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    shift: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0

    @property
    def variables(self) -> dict[str, Any]:
        """Gives the template's variables that `think` asks for."""
        if isinstance(self.think, str):
            return {"enable_thinking": True} | effort_variables(self.think)
        return {} if self.think is None else {"enable_thinking": self.think}


def own_fields(body: WritingFields) -> ChatFields:
    """Checks the options, and gives the request's settings as every other dialect has them."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true")
    counts = body.counts
    options = {name: whole(value) for name, value in (body.options or {}).items() if name in _SAME_OPTIONS}
    fields = as_shape(options | body.scheduling, ChatFields, "options")
    fields.stream, fields.n_keep = body.stream, counts.num_keep
    if counts.num_predict > 0:
        fields.n_predict = counts.num_predict
    if body.format != "":
        fields.json_schema = body.format if isinstance(body.format, dict) else {"type": "object"}
    return fields
