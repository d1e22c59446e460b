"""Writes the results as the JSON of docs/bench.md. A change that could break a reader raises FORMAT_VERSION."""

import json
import re
import shlex
import statistics
from datetime import UTC, datetime
from typing import Any

from llmsrv import __version__
from llmsrv.bench.figures import Result
from llmsrv.bench.plan import Plan, Target

FORMAT_VERSION = 1
_SECRET_FLAG = re.compile(r"-hft|--(api|hf)[-_](key|token)|[A-Z_]+_(KEY|TOKEN)")
_SETTINGS = ("api", "rounds", "warmup", "seed", "prompt_tokens", "max_tokens", "shared_prefix", "extra_body", "timeout")


def document(plan: Plan, results: list[Result], problems: list[str], *, complete: bool) -> str:
    whole = {
        "format_version": FORMAT_VERSION,
        "llmsrv_version": __version__,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": complete,
        "problems": problems,
        "settings": {name: getattr(plan, name) for name in _SETTINGS} | {"data": plan.data and str(plan.data)},
        "servers": [_server(target) for target in plan.targets],
        "results": [_result(result) for result in results],
    }
    return json.dumps(whole, indent=2) + "\n"


def _server(target: Target) -> dict[str, Any]:
    """Describes a server, with the keys in its command hidden, since results get passed around."""
    words: list[str] = []
    for word in target.command:
        name, equals, _ = word.partition("=")
        if words and _SECRET_FLAG.fullmatch(words[-1]):
            word = "HIDDEN"
        elif equals and _SECRET_FLAG.fullmatch(name):
            word = f"{name}=HIDDEN"
        words.append(word)
    return {"name": target.name, "url": target.endpoint and target.endpoint.url, "command": shlex.join(words) or None}


def _result(result: Result) -> dict[str, Any]:
    errors = [{"kind": kind, "message": text, "count": count} for (kind, text), count in result.errors.most_common()]
    return {
        "server": result.server,
        "model": result.model,
        "concurrency": result.load.concurrency,
        "rate": result.load.rate,
        "kv_source": result.kv_source,
        "errors": errors,
        "median": {name: result.across(name, statistics.median) for name in result.rounds[0]},
        "min": {name: result.across(name, min) for name in result.rounds[0]},
        "max": {name: result.across(name, max) for name in result.rounds[0]},
        "rounds": result.rounds,
    }
