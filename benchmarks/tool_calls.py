"""Measures how often a model makes the right call unforced, and how often it calls when it should not."""

import argparse
from collections import Counter
from typing import Any

from benchmarks.tool_tasks import HELD_OUT, TUNING, Group, Task
from llmsrv.system.fast_json import orjson
from tests.server.running import CHAT, Server, serve, user

_SETS = {"tuning": TUNING, "held-out": HELD_OUT}
_MEASURES = {
    "right": "the right call, where one is needed",
    "needless": "a call, where none is needed",
    "answered": "the answer from a tool's result",
}


def ask(server: Server, group: Group, messages: list[dict[str, Any]], tokens: int) -> dict[str, Any]:
    system = [{"role": "system", "content": group.system}] if group.system else []
    reply = server.call(CHAT, messages=system + messages, tools=group.tools, temperature=0, max_tokens=tokens)
    message: dict[str, Any] = reply["choices"][0]["message"]
    return message


def is_right(task: Task, message: dict[str, Any]) -> bool:
    """Wants one call, with the task's arguments. Case does not count, nor does an optional argument that is added."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if [call["name"] for call in calls] != [task.tool]:
        return False
    try:
        given = orjson.loads(calls[0]["arguments"])
    except ValueError:  # the token limit cut it short
        return False
    return all(_folded(given.get(name)) == _folded(value) for name, value in (task.arguments or {}).items())


def _folded(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value


def measure(server: Server, groups: list[Group], tokens: int) -> Counter[tuple[str, bool]]:
    """Prints each reply, and counts how often each measure holds and how often it does not."""
    counts: Counter[tuple[str, bool]] = Counter()

    def record(name: str, holds: bool, question: str, message: dict[str, Any]) -> None:
        counts[name, holds] += 1
        calls = [f"{call['function']['name']}{call['function']['arguments']}" for call in message.get("tool_calls", ())]
        print(f"{name}={holds}: {question} -> {message['content']!r}", *calls, flush=True)

    for group in groups:
        for task in group.tasks:
            message = ask(server, group, user(task.question), tokens)
            if task.tool:
                record("right", is_right(task, message), task.question, message)
            else:
                record("needless", "tool_calls" in message, task.question, message)
        first = group.tasks[0]
        function = {"name": first.tool, "arguments": orjson.dumps(first.arguments).decode()}
        exchange: list[dict[str, Any]] = [
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": group.follow_up.result},
        ]
        message = ask(server, group, user(first.question) + exchange, tokens)
        answers = "tool_calls" not in message and group.follow_up.fact in message["content"]
        record("answered", answers, first.question, message)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, such as --quantize, go to the server.")
    parser.add_argument("model")
    parser.add_argument("--set", choices=_SETS, default="tuning", help="tune a prompt on the tuning set only")
    parser.add_argument("--tokens", type=int, default=64, help="the most in one reply")
    options, flags = parser.parse_known_args()
    with serve(options.model, "-t", -1, "-c", 2048, "-np", 1, *flags) as server:
        counts = measure(server, _SETS[options.set], options.tokens)
    for name, label in _MEASURES.items():
        print(f"{label}: {counts[name, True]} of {counts[name, True] + counts[name, False]}")


if __name__ == "__main__":
    main()
