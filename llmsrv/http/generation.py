"""The generation fields and reply parts that every dialect shares."""

from dataclasses import replace
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from llmsrv.engine.request import Finished, Logprobs, Request, Sampling
from llmsrv.errors import NotEnabledError
from llmsrv.http.state import Served, Tokenizer
from llmsrv.http.wire import Json

RANDOM_SEED = 2**32 - 1  # how llama-server spells -1
MOST_ALTERNATIVES = 1024

T = TypeVar("T")
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=MOST_ALTERNATIVES)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Stop = Annotated[str, Meta(max_length=1024)]

# Fields that would change the answer, with the values at which they do not. Any other value is refused.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "grammar": ("",),
    "json_schema": (),
    "logit_bias": ([], {}),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n": (1,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "post_sampling_probs": (False,),
    "presence_penalty": (0,),
    "repeat_penalty": (1,),
    "response_format": ({}, {"type": "text"}),
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tool_choice": ("auto", "none"),
    "tools": ([],),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}


class GenerationFields(Struct, kw_only=True):
    """Null means absent, and unknown fields are ignored."""

    n_predict: Integer | None = None
    max_completion_tokens: Integer | None = None
    max_tokens: Integer | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    stream: bool | None = None
    ignore_eos: bool | None = None
    n_probs: Alternatives | None = None
    id_slot: Annotated[int, Meta(ge=-1)] | None = None
    cache_prompt: bool | None = None
    n_keep: Integer | None = None
    n_discard: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None


def refuse_unsupported(body: Json) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) is not None and body[name] not in neutral:
            raise NotEnabledError(f"this version of llmsrv does not support `{name}`; leave it out")


def first_given(*values: T | None, otherwise: T) -> T:
    return next((value for value in values if value is not None), otherwise)


def to_request(fields: GenerationFields, prompt: list[int], state: Served) -> Request:
    defaults, usual = state.defaults, state.defaults.sampling
    asked = first_given(fields.n_predict, fields.max_completion_tokens, fields.max_tokens, otherwise=-1)
    limits = [limit for limit in (asked, defaults.max_tokens) if limit is not None and limit >= 0]
    seed = usual.seed if fields.seed is None else fields.seed
    keep = first_given(fields.n_keep, otherwise=defaults.keep)
    return replace(
        defaults,
        prompt=prompt,
        max_tokens=min(limits, default=None),
        sampling=Sampling(
            temperature=first_given(fields.temperature, otherwise=usual.temperature),
            top_k=first_given(fields.top_k, otherwise=usual.top_k),
            top_p=first_given(fields.top_p, otherwise=usual.top_p),
            min_p=first_given(fields.min_p, otherwise=usual.min_p),
            seed=None if seed in (-1, RANDOM_SEED) else seed,
        ),
        stop=(fields.stop,) if isinstance(fields.stop, str) else tuple(fields.stop or ()),
        ignore_eos=first_given(fields.ignore_eos, otherwise=defaults.ignore_eos),
        logprobs=fields.n_probs or None,
        stream=bool(fields.stream),
        slot=None if fields.id_slot == -1 else fields.id_slot,
        reuse_cache=first_given(fields.cache_prompt, otherwise=defaults.reuse_cache),
        keep=keep + state.tokenizer.adds_bos if keep >= 0 else -1,  # a model goes astray without its BOS
        discard=fields.n_discard or 0,
    )


def settings_json(job: Request) -> Json:
    limit = -1 if job.max_tokens is None else job.max_tokens
    return {
        "seed": RANDOM_SEED if job.sampling.seed is None else job.sampling.seed,
        "temperature": job.sampling.temperature,
        "top_k": job.sampling.top_k,
        "top_p": job.sampling.top_p,
        "min_p": job.sampling.min_p,
        "max_tokens": limit,
        "n_predict": limit,
        "n_keep": min(job.keep, 2**63 - 1),
        "n_discard": job.discard,
        "ignore_eos": job.ignore_eos,
        "stream": job.stream,
        "n_probs": job.logprobs or 0,
    }


def timings_json(finished: Finished) -> Json:
    def rates(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
        timed = timed_tokens > 0 and seconds > 0
        return {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / timed_tokens if timed else 0.0,
            f"{name}_per_second": timed_tokens / seconds if timed else 0.0,
        }

    computed, generated = finished.prompt_tokens - finished.cached_tokens, len(finished.tokens)
    return {
        "cache_n": finished.cached_tokens,
        **rates("prompt", computed, computed, finished.prompt_seconds),
        # The first token comes with the prompt, so it took none of the generation's time.
        **rates("predicted", generated, generated - 1, finished.generation_seconds),
    }


def logprobs_json(steps: list[Logprobs], tokenizer: Tokenizer) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        piece = tokenizer.pieces[token]
        return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

    return [
        entry(step.token, step.logprob) | {"top_logprobs": [entry(*other) for other in step.alternatives]}
        for step in steps
    ]
