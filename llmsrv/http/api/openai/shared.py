"""What chat completions and text completions have in common."""

import secrets
import time

from msgspec import Struct

from llmsrv import __version__
from llmsrv.engine.request import Finished
from llmsrv.http.api.reports import slot_json, timings_json
from llmsrv.http.responses import Json
from llmsrv.http.streams import DONE, event
from llmsrv.runtime.loaded_model import LoadedModel


class StreamOptions(Struct):
    include_usage: bool | None = None


def envelope(id_prefix: str, kind: str, model: LoadedModel) -> Json:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": model.card.name,
        "system_fingerprint": f"llmsrv-{__version__}",
    }


def finish_reason(finished: Finished, *, has_calls: bool = False) -> str:
    if finished.reason not in ("eos", "word"):
        return "length"
    return "tool_calls" if has_calls else "stop"


def usage(results: list[Finished], choices: int) -> Json:
    """Counts each prompt once, and every choice's output."""
    prompts = results[::choices]
    read, written = sum(each.prompt_tokens for each in prompts), sum(len(each.tokens) for each in results)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }


def extras(results: list[Finished]) -> Json:
    dropped = max(each.dropped_tokens for each in results)
    return {"timings": timings_json(results[0]), "tokens_dropped": dropped} | slot_json(results[0])


def last_events(chunk: Json, results: list[Finished], choices: int, options: StreamOptions | None) -> bytes:
    if not (options and options.include_usage):
        return event(chunk | extras(results)) + DONE
    return event(chunk) + event(chunk | {"choices": [], "usage": usage(results, choices)} | extras(results)) + DONE
