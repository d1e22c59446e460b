"""Gives each call of a history an id of its own, and one result right after it.

Nothing after the assistant's next reply changes a turn, so a longer history starts with the same turns.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from llmsrv.chat.conversation import Message
from llmsrv.chat.history import joined

NO_RESULT = "[The call was interrupted, and has no result.]"

_ID_LENGTH = 9  # the only length that every template takes

Call = dict[str, Any]


def with_paired_results(messages: list[Message], *, lone_results: bool, leave_last_open: bool) -> list[Message]:
    """Orders results as their calls, and fills in those that are missing.

    A result that has no call becomes a user's message, unless the template takes `lone_results` after a reply.
    With `leave_last_open`, the calls of a final message get no results.
    """
    history = _History(lone_results=lone_results)
    for replies, followers in _exchanges(messages):
        replies, answers = _answered(replies, followers)
        for reply in replies:
            if leave_last_open and reply is messages[-1]:
                history.messages.append(reply)
            elif reply is replies[-1]:
                history.add_reply(reply, {call: followers[place] for call, place in answers.items()})
            else:
                history.add_reply(reply, {})
        used = set(answers.values())
        for place, message in enumerate(followers):
            if place not in used:
                history.add_follower(message)
    return history.messages


def _exchanges(messages: list[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Yields each run of the assistant's messages, with the others that follow it."""
    replies: list[Message] = []
    followers: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and followers:
            yield replies, followers
            replies, followers = [], []
        (replies if message["role"] == "assistant" else followers).append(message)
    yield replies, followers


def _answered(replies: list[Message], followers: list[Message]) -> tuple[list[Message], dict[int, int]]:
    """Matches results to the last reply's calls. If they also answer earlier replies, those are joined to the last."""
    if not replies:
        return replies, {}
    answers = _matches(replies[-1].get("tool_calls", []), followers)
    owners = [place for place, reply in enumerate(replies) for _ in reply.get("tool_calls", ())]
    of_all = _matches([call for reply in replies for call in reply.get("tool_calls", ())], followers)
    if len(of_all) <= len(answers):
        return replies, answers
    first = owners[min(of_all)]
    whole = joined(replies[first:])
    return [*replies[:first], whole], _matches(whole["tool_calls"], followers)


def _matches(calls: list[Call], followers: list[Message]) -> dict[int, int]:
    """Maps the place of each answered call to that of its result.

    They are matched by id. Where either has none, they are matched by the tool's name, and failing that by order.
    """
    answers: dict[int, int] = {}
    results = {place: message for place, message in enumerate(followers) if message["role"] == "tool"}
    for call_key, result_key in _WAYS_TO_MATCH:
        waiting: defaultdict[object, deque[int]] = defaultdict(deque)
        for place, call in enumerate(calls):
            if place not in answers:
                waiting[call_key(call)].append(place)
        for place, result in list(results.items()):
            if (key := result_key(result)) and waiting[key]:
                answers[waiting[key].popleft()] = place
                del results[place]
    return answers


# A call and a result match if they give the same key, and it is not empty.
_WAYS_TO_MATCH: tuple[tuple[Callable[[Call], object], Callable[[Message], object]], ...] = (
    (lambda call: call["id"], lambda result: result.get("tool_call_id")),
    (lambda call: call["function"]["name"], lambda result: "tool_call_id" not in result and result.get("name")),
    (lambda call: not call["id"], lambda result: True),
    (lambda call: True, lambda result: "tool_call_id" not in result),
)


class _History:
    def __init__(self, *, lone_results: bool) -> None:
        self.messages: list[Message] = []
        self._lone_results = lone_results
        self._names: dict[str, str] = {}  # of the tools, by the ids that the client gave their calls
        self._ids = {""}

    def add_reply(self, reply: Message, results: dict[int, Message]) -> None:
        if "tool_calls" not in reply:
            self.messages.append(reply)
            return
        self._names |= {call["id"]: call["function"]["name"] for call in reply["tool_calls"] if call["id"]}
        calls = [call | {"id": self._unused(call["id"])} for call in reply["tool_calls"]]
        self.messages.append(reply | {"tool_calls": calls})
        for place, call in enumerate(calls):
            result = results.get(place, {"role": "tool", "content": NO_RESULT})
            self.messages.append({"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]})

    def add_follower(self, message: Message) -> None:
        if message["role"] != "tool":
            self.messages.append(message)
            return
        call_id = message.get("tool_call_id", "")
        name = message.get("name") or self._names.get(call_id)
        if self._lone_results and self.messages and self.messages[-1]["role"] in ("assistant", "tool"):
            named = {"name": name} if name else {}
            self.messages.append(message | named | {"tool_call_id": self._unused(call_id)})
        else:
            heading = f"[The result of an earlier call of {name or 'a tool'}:]"
            self.messages.append({"role": "user", "content": f"{heading}\n{message['content']}"})

    def _unused(self, call_id: str) -> str:
        while call_id in self._ids:
            call_id = hashlib.sha256(f"{len(self._ids)} {call_id}".encode()).hexdigest()[:_ID_LENGTH]
        self._ids.add(call_id)
        return call_id
