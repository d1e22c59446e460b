"""Joins a request's items to the stored ones that it refers to, and stores its response."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from llmsrv.http import json_input, json_output
from llmsrv.http.api.chats import MOST_MESSAGES
from llmsrv.http.api.content import Part
from llmsrv.http.api.openai.response_items import type_of
from llmsrv.http.api.openai.response_store import Exchange, TenantResponses
from llmsrv.http.caller import caller
from llmsrv.http.responses import Json
from llmsrv.system.errors import RequestError

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9]{1,6})")  # holds its response's id, and its place in the output
_PURPOSE, _HINT = "the stored items that it refers to", "start a new conversation"


class History:
    """One request's conversation. Make it and read its items off the event loop."""

    def __init__(self, given: str | list[Part], previous_id: str | None, stored: TenantResponses) -> None:
        """Finds the stored items, which from then on count as part of the caller's body."""
        self._stored = stored
        self._earlier = self._find_previous(previous_id) if previous_id else None
        items: list[Part] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._items = [self._resolved(item) for item in items]
        self._input = b""
        recalled = sum(len(item) for item in self._items if isinstance(item, msgspec.Raw))
        recalled += self._earlier.whole_size if self._earlier else 0
        caller().account.check_could_hold(recalled, _PURPOSE, _HINT)
        caller().body_bytes += recalled

    def items(self) -> Iterator[tuple[Part, str]]:
        """Yields each item, with where it is for an error to name."""
        earlier: list[Part] = []
        for exchange in reversed(list(self._earlier.and_earlier() if self._earlier else ())):
            earlier += [*_load(exchange.input), *map(_load, exchange.output)]
            if len(earlier) + len(self._items) > MOST_MESSAGES:
                raise RequestError(f"with `previous_response_id`, the chat has over {MOST_MESSAGES} items; {_HINT}")
        yield from ((item, "previous_response_id") for item in earlier)
        for place, own in enumerate(self._items):
            yield _load(bytes(own)) if isinstance(own, msgspec.Raw) else own, f"input[{place}]"

    def prepare_to_store(self) -> None:
        """Does beforehand the part of `store` that grows with the request."""
        self._input = msgspec.json.encode(self._items)
        caller().account.charge(len(self._input), "the copy of its input to store", "send less, or set `store` false")

    def store(self, response: Json) -> bool:
        exchange = Exchange(self._earlier, self._input, tuple(_compact(item) for item in response["output"]))
        return self._stored.add(response["id"], exchange, _compact(response))

    def _find_previous(self, response_id: str) -> Exchange:
        if found := self._stored.get(response_id):
            return found[0]
        # Clients look for OpenAI's code before they fall back.
        raise RequestError(
            "`previous_response_id` names a response that is not stored (previous_response_not_found); "
            "send the whole chat as `input`"
        )

    def _resolved(self, item: Part) -> Part | msgspec.Raw:
        parts = _ITEM_ID.fullmatch(str(item.get("id"))) if type_of(item) == "item_reference" else None
        if parts and (found := self._stored.get(f"resp_{parts[1]}")) and int(parts[2]) < len(found[0].output):
            return msgspec.Raw(found[0].output[int(parts[2])])
        return item


def _load(data: bytes) -> Any:
    caller().account.charge(json_input.memory_for(data), _PURPOSE, _HINT)
    return json_input.load(data)


def _compact(body: Json) -> bytes:
    """Writes JSON into no more memory than its length, which orjson's own result may far exceed."""
    return bytes(memoryview(json_output.dumps(body)))
