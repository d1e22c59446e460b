"""Gives a template the variables that it may expect, under each name that published templates use."""

import json
from datetime import date
from typing import Any

Variables = dict[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
EFFORT_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")

_NO_THINKING = {"thinking": False, "reasoning": False, "thinking_mode": "disabled", "thinking_budget": 0}
# Each has the value that keeps the reasoning of earlier turns, and then the value that drops it.
_PRESERVING = {
    "preserve_thinking": (True, False),
    "preserved_thinking": (True, False),
    "clear_thinking": (False, True),
    "drop_thinking": (False, True),
    "truncate_history_thinking": (False, True),
    "think_render_option": ("all", "lastthink"),
}


def implied_variables(given: Variables, source: str) -> Variables:
    """Gives those variables that follow from the given ones and the day, and that the template's source names."""
    today = date.today()
    implied: Variables = {
        "date_string": f"{today:%d %b %Y}",
        "datetime": f"{today:%b %d %Y}",  # it has no time of day, which would change the prompt with each request
        "current_date": today.isoformat(),
    }
    if given.get("enable_thinking") is False:
        implied |= _NO_THINKING
    if isinstance(preserve := given.get("preserve_reasoning"), bool):
        implied |= {name: keeps if preserve else drops for name, (keeps, drops) in _PRESERVING.items()}
    if effort := given.get("reasoning_effort"):
        implied |= dict.fromkeys(EFFORT_NAMES, effort)
    return {name: value for name, value in implied.items() if name in source}


def functions_text(tools: list[dict[str, Any]] | None) -> str:
    """Writes the tools for a template that wants them as text, in `functions`."""
    return json.dumps([tool["function"] for tool in tools], indent=2, ensure_ascii=False) if tools else ""


def by_nearness(effort: str) -> list[str]:
    """Orders the levels of effort by their distance from one of them. The higher of two comes first."""
    distances = {level: place - EFFORTS.index(effort) for place, level in enumerate(EFFORTS)}
    return sorted(EFFORTS, key=lambda level: (abs(distances[level]), -distances[level]))
