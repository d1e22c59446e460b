"""The parts of replies that several dialects share: settings, timings, log-probabilities, progress and workers."""

import math
import time
from dataclasses import fields as fields_of

from llmsrv.backend.remote import WorkerStatus
from llmsrv.engine.request import Finished, Progress, Request
from llmsrv.http.api.fields import RANDOM_SEED, GenerationFields
from llmsrv.http.responses import Json
from llmsrv.sampling.settings import Sampling
from llmsrv.system.fast_json import orjson

_SAMPLING_NAMES = [field.name for field in fields_of(Sampling)]


def settings_json(job: Request) -> Json:
    """Describes a request's settings, without `stop` and `logit_bias`, which may hold the client's text."""
    limit, sampling = -1 if job.max_tokens is None else job.max_tokens, job.sampling
    return {name: getattr(sampling, name) for name in _SAMPLING_NAMES if name != "logit_bias"} | {
        "seed": RANDOM_SEED if sampling.seed is None else sampling.seed,
        "max_tokens": limit,
        "n_predict": limit,
        "n_keep": min(job.keep, 2**63 - 1),
        "n_discard": job.discard,
        "ignore_eos": job.ignore_eos,
        "stream": job.stream,
        "n_probs": job.logprobs or 0,
        "post_sampling_probs": job.post_sampling_probs,
        "lora": [
            {"id": number, "scale": scale} for number, scale in sorted(each[1:] for each in job.prompt.root.adapters)
        ],
    }


def own_settings_json(job: Request) -> Json:
    """Describes all of a request's settings, for the client that sent them."""
    biases = [(token, bias != -math.inf and bias) for token, bias in job.sampling.logit_bias]
    return settings_json(job) | {"stop": job.stop, "logit_bias": orjson.Fragment(orjson.dumps(biases))}


def slot_json(finished: Finished) -> Json:
    """Says where a reply's conversation is, for saving it."""
    return {"id_slot": finished.slot, "id_conversation": finished.conversation}


def timings_json(finished: Finished) -> Json:
    prompt = Progress(finished.cached_tokens, finished.prompt_tokens, finished.prompt_seconds, None)
    drafts = {"draft_n": finished.drafted_tokens, "draft_n_accepted": finished.accepted_tokens}
    return _timings(prompt, len(finished.tokens), finished.generation_seconds) | (drafts if drafts["draft_n"] else {})


def _timings(prompt: Progress, generated: int, generation_seconds: float) -> Json:
    def rates(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
        timed = timed_tokens > 0 and seconds > 0
        return {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / timed_tokens if timed else 0.0,
            f"{name}_per_second": timed_tokens / seconds if timed else 0.0,
        }

    computed = prompt.done - prompt.cached
    return {
        "cache_n": prompt.cached,
        **rates("prompt", computed, computed, prompt.seconds),
        # The first token comes with the prompt, so it took none of the generation's time.
        **rates("predicted", generated, generated - 1, generation_seconds),
    }


def workers_json(workers: list[WorkerStatus]) -> list[Json]:
    return [
        {
            "name": each.name,
            "state": each.state,
            "problem": each.problem,
            "device": each.device,
            "first_layer": each.layers.start if each.layers else None,
            "n_layers": len(each.layers),
            "weight_bytes": each.weight_bytes,
            "memory_bytes": each.memory_bytes,
            "received_bytes": each.received_bytes,
            "busy_seconds": each.busy_seconds,
            "n_losses": each.losses,
        }
        for each in workers
    ]


class Tally:
    """Follows one streamed choice, for `return_progress` and `timings_per_token`."""

    def __init__(self, job: Request, fields: GenerationFields) -> None:
        self.tokens = 0
        self._total = len(job.prompt)
        self._fields = fields
        self._prompt = Progress(0, 0, 0.0, None)
        self._prompt_done_at = 0.0

    def progress(self, progress: Progress) -> Json | None:
        """Gives what to add to an empty chunk, if one is to be sent."""
        self._prompt, self._prompt_done_at = progress, time.perf_counter()
        counts = {"total": self._total, "cache": progress.cached, "processed": progress.done}
        timed = counts | {"time_ms": round(1000 * progress.seconds)}
        if not self._fields.return_progress:
            return None
        timings = {"timings": _timings(progress, 0, 0.0)} if self._fields.timings_per_token else {}
        return {"prompt_progress": timed} | timings

    def token(self) -> Json:
        """Gives what to add to a token's chunk."""
        self.tokens += 1
        if not self._fields.timings_per_token:
            return {}
        return {"timings": _timings(self._prompt, self.tokens, time.perf_counter() - self._prompt_done_at)}
