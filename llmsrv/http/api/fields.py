"""The generation fields that every dialect takes, and their translation to engine requests."""

import math
from collections.abc import Iterator
from dataclasses import fields as fields_of
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from llmsrv.engine.generation import gate_of
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.grammar.constraint import Constraint
from llmsrv.grammar.schema.wrappers import unwrap_schema
from llmsrv.http.api.lazy_grammars import GivenTriggers, made_lazy
from llmsrv.http.caller import caller
from llmsrv.kv.tenants import Root, salt_digest
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.sampling.checks import check_sampling, check_target_is_used, sampler_order
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import RequestError

RANDOM_SEED = 2**32 - 1  # how llama-server spells -1
MOST_CHOICES = 128
MOST_SEQUENCES = 2048  # prompts times choices
_MOST_BIASES = 1 << 17  # in tokens, of which a text may have many
_BIAS_BYTES = 160

T = TypeVar("T")
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Budget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 leaves it to the server
Alternatives = Annotated[int, Meta(ge=0, le=1024)]
Stops = Annotated[list[Annotated[str, Meta(max_length=1024)]], Meta(max_length=64)]
Salt = Annotated[str, Meta(max_length=1024)]
Schema = dict[str, Any]
_Choices = Annotated[int, Meta(ge=1, le=MOST_CHOICES)]
_TokenText = Annotated[str, Meta(max_length=256)]
_Biases = (
    Annotated[list[tuple[int | _TokenText, float | bool]], Meta(max_length=_MOST_BIASES)]
    | Annotated[dict[_TokenText, float | bool], Meta(max_length=_MOST_BIASES)]
)

_SAMPLING_NAMES = [field.name for field in fields_of(Sampling)]
_NO_SIGHT = "this model reads only text, so leave it out, or start the server with the model's --mmproj"
_IMAGE_PLACES = (
    "put an image in a message's `content`, or send `prompt` as an object with `prompt_string` and `multimodal_data`"
)


class _NamedSchema(Struct):
    schema: Schema | bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    """A response format. Chat completions put its schema in `json_schema`, and other APIs beside the type."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    name: str | None = None
    schema: Schema | bool | None = None
    json_schema: _NamedSchema | None = None

    def answer_schema(self) -> Schema | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise RequestError("a format of the type json_schema has no `schema`; add one, or use json_object")
        if self.type == "json_object" and schema in (None, {}):
            return {"type": "object"}
        return None if self.type == "text" else only_schema(schema)


def only_schema(*given: Schema | bool | None) -> Schema | None:
    schemas = [unwrap_schema(schema) for schema in given if schema is not None]
    if len(schemas) > 1:
        raise RequestError("`json_schema` and a response format cannot both be enforced; send one")
    if schemas == [False]:
        raise RequestError("the JSON Schema `false` admits no reply; send another")
    return next((schema if isinstance(schema, dict) else {} for schema in schemas), None)


class SchedulingFields(Struct, kw_only=True):
    """What every route that runs the model takes."""

    cache_salt: Salt | None = None
    priority: Integer = 0

    def empty_prompt(self) -> Prompt:
        """Gives a prompt under the caller's root, for `Request.with_tokens` to fill."""
        return Prompt([], Root(caller().tenant.space, salt_digest(self.cache_salt)))


class GenerationFields(SchedulingFields, kw_only=True):
    """The fields of every route that generates. Null means absent, and unknown fields are ignored."""

    n_predict: Integer | None = None
    max_completion_tokens: Integer | None = None
    max_tokens: Integer | None = None
    n_cmpl: _Choices | None = None
    n: _Choices | None = None
    stop: Annotated[str, Meta(max_length=1024)] | Stops | None = None
    stream: bool = False
    sse_ping_interval: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    ignore_eos: bool | None = None
    t_max_predict_ms: float = 0
    n_indent: Count = 0
    grammar: str = ""
    grammar_lazy: bool = False
    grammar_triggers: GivenTriggers | None = None
    preserved_tokens: Annotated[list[_TokenText], Meta(max_length=256)] | None = None
    json_schema: Schema | bool | None = None
    response_format: ResponseFormat | None = None
    n_probs: Alternatives = 0
    post_sampling_probs: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    verbose: bool = False
    id_slot: Annotated[int, Meta(ge=-1)] = -1
    cache_prompt: bool | None = None
    n_cache_reuse: Integer = 0  # needless: only exact prefixes are reused, and those always
    n_keep: Integer | None = None
    n_discard: Count = 0

    # These are refused where they would have an effect.
    reasoning_budget_tokens: Budget = -1  # but by the chat routes
    lora: list[Any] | None = None
    image_data: list[Any] | None = None
    images: Any = None
    multimodal_data: Any = None
    reasoning_budget_end_tags: list[str] | None = None
    reasoning_budget_end_tag: str | None = None

    # The engine checks these, under the same names.
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    min_keep: Integer | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    mirostat: Integer | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Integer | None = None
    dry_sequence_breakers: tuple[str, ...] | None = None
    samplers: Annotated[str, Meta(max_length=256)] | Annotated[list[str], Meta(max_length=32)] | None = None
    logit_bias: _Biases | None = None

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n or 1

    @property
    def schema(self) -> Schema | None:
        return only_schema(self.json_schema, self.response_format.answer_schema() if self.response_format else None)

    def compiles_grammar(self, model: LoadedModel) -> bool:
        return bool(self.grammar or model.defaults.constraint) or self.schema is not None


def first_given(*values: T | None, otherwise: T) -> T:
    return next((value for value in values if value is not None), otherwise)


def to_request(fields: GenerationFields, model: LoadedModel) -> Request:
    """Makes the engine's request, with no tokens yet. Call it off the loop if `fields.compiles_grammar`."""
    if fields.lora:
        raise RequestError("`lora` names adapters, and llmsrv loads none; merge the adapter into the model")
    if name := next((each for each in ("image_data", "images", "multimodal_data") if getattr(fields, each)), None):
        raise RequestError(
            f"`{name}` is not read at the top of a request; {_NO_SIGHT if model.images is None else _IMAGE_PLACES}"
        )
    if fields.reasoning_budget_tokens >= 0:
        raise RequestError("`reasoning_budget_tokens` needs a template to know the reasoning by; use a chat route")
    if fields.reasoning_budget_end_tags or fields.reasoning_budget_end_tag:
        raise RequestError("`reasoning_budget_end_tags` is not supported; set a budget on a chat, which knows its tags")
    defaults = model.defaults
    asked = first_given(fields.n_predict, fields.max_completion_tokens, fields.max_tokens, otherwise=-1)
    limits = [limit for limit in (asked, defaults.max_tokens) if limit is not None and limit >= 0]
    keep = first_given(fields.n_keep, otherwise=defaults.keep)
    if keep >= 0 and model.tokenizer.adds_bos:
        keep += 1  # a model goes astray without its BOS
    request = replace(
        defaults,
        prompt=fields.empty_prompt(),
        max_tokens=min(limits, default=None),
        sampling=_sampling(fields, defaults.sampling, model.tokenizer),
        stop=(fields.stop,) if isinstance(fields.stop, str) else tuple(fields.stop or defaults.stop),
        ignore_eos=first_given(fields.ignore_eos, otherwise=defaults.ignore_eos),
        logprobs=fields.n_probs or None,
        stream=fields.stream,
        slot=None if fields.id_slot == -1 else fields.id_slot,
        reuse_cache=first_given(fields.cache_prompt, otherwise=defaults.reuse_cache),
        keep=max(keep, -1),
        discard=fields.n_discard,
        constraint=_constraint(fields, model),
        visible_ids=defaults.visible_ids | _preserved(fields.preserved_tokens or [], model.tokenizer),
        post_sampling_probs=fields.post_sampling_probs,
        time_limit=fields.t_max_predict_ms / 1000 if fields.t_max_predict_ms > 0 else None,
        min_indent=fields.n_indent,
        priority=fields.priority,
        report_progress=fields.stream and (fields.return_progress or fields.timings_per_token),
    )
    return with_first_token(request, model)


def with_first_token(request: Request, model: LoadedModel) -> Request:
    """Refuses a stream whose bans leave it no first token, while that can still be told by a status."""
    if request.stream and (request.constraint or request.sampling.logit_bias):
        gate_of(request, model.tokenizer)
    return request


def for_each_choice(request: Request, prompts: list[Prompt], choices: int) -> list[Request]:
    """Makes a request for each prompt and choice. Later choices wait for the first one's prefill, and share it."""
    check_batch(len(prompts) * choices)
    requests = []
    for prompt in prompts:
        requests.append(first := request.with_prompt(prompt))
        requests += [replace(first, choice=choice, slot=None) for choice in range(1, choices)]
    return requests


def check_batch(sequences: int) -> None:
    if sequences > MOST_SEQUENCES:
        raise RequestError(f"a request may have at most {MOST_SEQUENCES} prompts times choices; send it in parts")


def _constraint(fields: GenerationFields, model: LoadedModel) -> Constraint | None:
    if fields.grammar_lazy and fields.grammar and fields.schema is None:
        return made_lazy(model.grammars.gbnf(fields.grammar), fields.grammar_triggers or [], model.tokenizer)
    if fields.grammar_lazy and not fields.grammar and fields.compiles_grammar(model):
        raise RequestError("`grammar_lazy` applies only to a request's own `grammar`; send one, or leave it out")
    if (schema := fields.schema) is None:
        usual = model.defaults.constraint
        return model.grammars.gbnf(fields.grammar) if fields.grammar else usual and usual.unshared()
    if fields.grammar:
        raise RequestError("`grammar` and a JSON Schema cannot both be enforced; send one")
    return model.grammars.json_schema(schema)


def _preserved(texts: list[str], tokenizer: Tokenizer) -> set[int]:
    """Finds the control tokens whose text the reply is to show."""
    encoded = (tokenizer.encode(text, add_special=False, parse_special=True) for text in texts)
    return {tokens[0] for tokens in encoded if len(tokens) == 1}


def _sampling(fields: GenerationFields, usual: Sampling, tokenizer: Tokenizer) -> Sampling:
    given = {name: value for name in _SAMPLING_NAMES if (value := getattr(fields, name)) is not None}
    if fields.seed in (-1, RANDOM_SEED):
        given["seed"] = None
    if fields.samplers is not None:
        given["samplers"] = sampler_order(fields.samplers)
    if fields.logit_bias is not None:
        biases = given["logit_bias"] = tuple(islice(_biases(fields.logit_bias, tokenizer), _MOST_BIASES + 1))
        if len(biases) > _MOST_BIASES:
            raise RequestError(f"`logit_bias` has over {_MOST_BIASES} tokens, counting those of its texts; send fewer")
        caller().account.charge(len(biases) * _BIAS_BYTES, "its `logit_bias`", "send fewer biases")
    sampling = replace(usual, **given)
    check_sampling(sampling, len(tokenizer.pieces))
    if fields.adaptive_target is not None:
        check_target_is_used(sampling)
    return sampling


def _biases(biases: _Biases, tokenizer: Tokenizer) -> Iterator[tuple[int, float]]:
    if isinstance(biases, dict):
        biases = [(int(key) if key.removeprefix("-").isdecimal() else key, bias) for key, bias in biases.items()]
    for target, bias in biases:
        if bias is True:
            raise RequestError("`logit_bias` takes a number, or false to ban a token, but not true")
        tokens = _tokens_of(target, tokenizer) if isinstance(target, str) else [target]
        yield from ((token, -math.inf if bias is False else bias) for token in tokens)


def _tokens_of(text: str, tokenizer: Tokenizer) -> list[int]:
    """Reads a marker such as <think> as its token, which is what the model would write, but no control token."""
    tokens = tokenizer.encode(text, add_special=False, parse_special=True)
    if tokenizer.control_ids.isdisjoint(tokens):
        return tokens
    return tokenizer.encode(text, add_special=False, parse_special=False)
