"""The Responses API: what it gives, whole or as events."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from llmsrv.engine.request import Finished, Progress, Token, Update
from llmsrv.http.api.chat_output import Block, BlockChange, BlockReader
from llmsrv.http.api.chats import ChatJob
from llmsrv.http.api.logprobs import logprobs_json
from llmsrv.http.api.openai.custom_tools import InputReader
from llmsrv.http.api.openai.response_history import History
from llmsrv.http.api.openai.response_tools import ResponseTools, call_item
from llmsrv.http.api.openai.shared import extras, finish_reason
from llmsrv.http.api.reports import Tally
from llmsrv.http.responses import Json
from llmsrv.http.streams import EventWriter, named_event, named_event_chunks
from llmsrv.runtime.loaded_model import LoadedModel

TOO_LONG = "context_length_exceeded"  # OpenAI's code

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMED_FIELDS = {"text": "output_text", "reasoning": "reasoning_text"}
_PROGRESS_FIELDS = ("id", "object", "created_at", "model", "status", "output")


class ResponseWriter(EventWriter):
    def __init__(
        self, job: ChatJob, echoed: Json, model: LoadedModel, tools: ResponseTools, history: History, tally: Tally
    ) -> None:
        self._job, self._model = job, model
        self._tools, self._history, self._tally = tools, history, tally
        self._input = InputReader()  # of the latest call
        self._reader = BlockReader(job)
        self._id = secrets.token_hex(16)
        self._numbers = count()
        self._begun = self._cut_short = False
        self._put_off: Iterator[Json] = iter(())
        self._response: Json = echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.card.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "temperature": job.request.sampling.temperature,
            "top_p": job.request.sampling.top_p,
            "usage": None,
        }

    def whole(self, finished: Finished) -> Json:
        *_, last = self._events(finished)
        response: Json = last["response"]
        return response

    def closing_events(self) -> Iterator[bytes]:
        """Writes the events that `encode` has put off, four of which repeat every log-probability."""
        for body in self._put_off:
            yield from named_event_chunks(body | {"sequence_number": next(self._numbers)})

    def encode(self, index: int, update: Update) -> bytes:
        if isinstance(update, Finished) and self._job.request.logprobs is not None:
            self._put_off = self._events(update)
            return b""
        events = list(self._events(update))
        if isinstance(update, Token) and (timings := self._tally.token()) and events:
            events[-1] |= timings
        return b"".join(map(self._numbered, events))

    def keep_alive(self) -> bytes:
        events = list(self._opening()) or [{"type": "response.in_progress", "response": self._response}]
        return b"".join(map(self._numbered, events))

    def held_bytes(self, index: int) -> int:
        return self._reader.held_bytes

    def encode_error(self, described: Json) -> bytes:
        problem = {"code": described["type"], "message": described["message"]}
        code = TOO_LONG if "n_ctx" in described else "server_error"
        failed = self._response | {"status": "failed", "error": problem | {"code": code}}
        error = {"type": "error", **problem, "param": None, "error": described}
        events = *self._opening(), error, {"type": "response.failed", "response": failed}
        return b"".join(map(self._numbered, events))

    def _numbered(self, body: Json) -> bytes:
        return named_event(body | {"sequence_number": next(self._numbers)})

    def _opening(self) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield {"type": "response.created", "response": self._response}
            yield {"type": "response.in_progress", "response": self._response}

    def _events(self, update: Update) -> Iterator[Json]:
        yield from self._opening()
        if isinstance(update, Progress):
            if progress := self._tally.progress(update):
                brief = {name: self._response[name] for name in _PROGRESS_FIELDS}
                yield {"type": "response.in_progress", "response": brief} | progress
            return
        if isinstance(update, Finished):
            self._cut_short = finish_reason(update) == "length"
        for change in self._reader.changes(update):
            yield from self._call_events(change) if change.block.kind == "call" else self._block_events(change)
        if isinstance(update, Finished):
            response = self._final(update)
            if response["store"]:
                output = [self._item(block, done=True) for block in self._reader.blocks]
                response["store"] = self._history.store(response | {"output": list(map(_without_logprobs, output))})
            yield {"type": f"response.{response['status']}", "response": response, "timings": response["timings"]}

    def _call_events(self, change: BlockChange) -> Iterator[Json]:
        """Streams what a function or a custom tool is given. A built-in tool's action comes only in its last item."""
        block, target = change.block, self._tools.target_of(change.block.name)
        place = {"output_index": block.index}
        within = place | {"item_id": self._item_id(block)}
        if change.what == "opened":
            self._input = InputReader()
            yield {"type": "response.output_item.added", **place, "item": self._item(block, done=False)}
        elif change.what == "grew":
            if target.kind == "function":
                yield {"type": "response.function_call_arguments.delta", **within, "delta": change.text}
            elif target.kind == "custom" and (text := self._input.feed(change.text)):
                yield {"type": "response.custom_tool_call_input.delta", **within, "delta": text}
        else:
            item = self._item(block, done=True)
            if target.kind == "function":
                call = {"name": target.name, "arguments": block.text}
                yield {"type": "response.function_call_arguments.done", **within, **call}
            elif target.kind == "custom":
                yield {"type": "response.custom_tool_call_input.done", **within, "input": item["input"]}
            yield {"type": "response.output_item.done", **place, "item": item}

    def _block_events(self, change: BlockChange) -> Iterator[Json]:
        block = change.block
        item = {"output_index": block.index}
        within = item | {"item_id": self._item_id(block), "content_index": 0}
        streamed = f"response.{_STREAMED_FIELDS[block.kind]}"
        if change.what == "opened":
            yield {"type": "response.output_item.added", **item, "item": self._item(block, done=False)}
            yield {"type": "response.content_part.added", **within, "part": self._part(block, "")}
        elif change.what == "grew":
            yield {"type": f"{streamed}.delta", **within, "delta": change.text} | self._new_logprobs(change)
        else:
            yield {"type": f"{streamed}.done", **within, "text": block.text, "logprobs": self._all_logprobs(block)}
            yield {"type": "response.content_part.done", **within, "part": self._part(block, block.text)}
            yield {"type": "response.output_item.done", **item, "item": self._item(block, done=True)}

    def _new_logprobs(self, change: BlockChange) -> Json:
        if change.block.kind != "text":
            return {}
        return {"logprobs": logprobs_json(change.logprobs, self._job.request, self._model.tokenizer)}

    def _all_logprobs(self, block: Block) -> Iterator[Json]:
        return logprobs_json(block.logprobs, self._job.request, self._model.tokenizer)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._all_logprobs(block)}

    def _item(self, block: Block, *, done: bool) -> Json:
        cut = self._cut_short and block is self._reader.blocks[-1]
        common = {
            "id": self._item_id(block),
            "status": ("incomplete" if cut else "completed") if done else "in_progress",
        }
        if block.kind == "call":
            call = call_item(self._tools.target_of(block.name), block.text if done else "")
            return call | common | {"call_id": block.call_id}
        content = {"content": [self._part(block, block.text)] if done else []}
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], **common, **content}
        return {"type": "message", "role": "assistant", **common, **content}

    def _final(self, finished: Finished) -> Json:
        read, written = finished.prompt_tokens, len(finished.tokens)
        # The parser sees text and not tokens, so reasoning is counted by tokenizing it again.
        thoughts = "".join(block.text for block in self._reader.blocks if block.kind == "reasoning")
        thought = len(self._model.tokenizer.encode(thoughts, add_special=False, parse_special=False)) if thoughts else 0
        ending = {
            "status": "incomplete" if self._cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_short else None,
            "output": [self._item(block, done=True) for block in self._reader.blocks],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": min(thought, written)},
                "total_tokens": read + written,
            },
        }
        return self._response | ending | extras([finished])


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
