"""Renders a model's Jinja chat template as transformers does, in a helper process with limits on time and memory."""

import pickle
import secrets
from contextvars import ContextVar
from typing import Any

from llmsrv.chat.conversation import Message
from llmsrv.chat.marking import FindMarkers, Marking, no_markers, own, unmarked
from llmsrv.system.errors import RequestError, ServerError, StartupError, UnavailableError
from llmsrv.system.helper_pool import HelperPool, OverLimitError

MOST_SECONDS = 5.0
MOST_BYTES = 768 << 20
MOST_SOURCE = 1 << 20

CHATML_END = "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_JOBS = "llmsrv.chat.template_jobs"
# There are more helpers than the server has threads that prepare chats, so no chat waits for another's.
_HELPERS = HelperPool("run the chat template", most=8, most_idle=8, spare_for=_JOBS)
_CORRECT_IT = "correct it, or give another with --chat-template-file"
_REFUSED = "the chat template refused these messages"
_ROLES = {role: own(role) for role in ("system", "user", "assistant", "tool", "function")}
_helper_seconds = ContextVar("helper_seconds", default=0.0)


class TemplateLimitError(RequestError):
    """A rendering took too much time or memory."""


class ChatTemplate:
    """A template that is known to compile, which threads may share. A source of None stands for ChatML.

    It holds only data. Each job carries the source and `find_markers`, so that must be picklable and import little.
    """

    def __init__(
        self, source: str | None, *, bos_token: str, eos_token: str, find_markers: FindMarkers = no_markers
    ) -> None:
        # Windows editors add a byte order mark and carriage returns, which would end up in the prompt.
        self.source = CHATML if source is None else source.removeprefix("\ufeff").replace("\r\n", "\n")
        self.marking = Marking(find_markers)
        defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        self._defaults: dict[str, Any] = self.marking.mark_value(defaults)
        self._finder = pickle.dumps(find_markers)
        if len(self.source) > MOST_SOURCE:
            raise StartupError(f"the chat template is longer than {MOST_SOURCE:,} characters; {_CORRECT_IT}")
        try:
            problem = self._run("check")
        except OverLimitError as error:
            problem = str(error)
        except (ServerError, UnavailableError) as error:
            raise StartupError(str(error)) from error
        if problem:
            raise StartupError(f"the chat template does not compile ({problem}); {_CORRECT_IT}")

    def markers_in(self, text: str) -> set[str]:
        return {text[start:end] for start, end in self.marking.spans(text)}

    def render(self, /, messages: list[Message], **options: Any) -> str:
        """Returns the prompt as plain text."""
        return unmarked(self.render_marked(messages, **options))

    def render_marked(
        self,
        /,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """Returns the prompt with the template's own markers marked.

        With `continue_final_message`, the prompt stops within the last message, and no new turn is opened.
        """
        if not continue_final_message:
            return self._render(messages, add_generation_prompt, variables)
        # A mark shows where the text ends, whatever the template does to it. The space after it shows trimming.
        mark = f"end{secrets.token_hex(8)}"
        prompt, found, rest = self._render(_with_ending(messages, mark + " "), False, variables).rpartition(mark)
        if not found:
            raise RequestError("the chat template leaves the last message out, so it cannot be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, messages: list[Message], add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        given = {"messages": list(map(_with_own_role, messages)), "add_generation_prompt": add_generation_prompt}
        try:
            pieces, problem = self._run("render", self._defaults | variables | given)
        except OverLimitError as error:
            raise TemplateLimitError(f"{_REFUSED}: {error}") from None
        except RecursionError:  # while they were pickled
            problem = "they are nested too deeply"
        if problem:
            raise RequestError(f"{_REFUSED}: {problem}")
        return "".join(pieces)

    def _run(self, job: str, *arguments: object) -> Any:
        arguments = (self.source, self._finder, *arguments)
        result, seconds = _HELPERS.run(f"{_JOBS}:{job}", *arguments, seconds=MOST_SECONDS, most_bytes=MOST_BYTES)
        _helper_seconds.set(helper_time() + seconds)
        return result


def helper_time() -> float:
    """Gives the processor time that helpers have spent on this thread's templates, whatever else has run."""
    return _helper_seconds.get()


def _with_own_role(message: Message) -> Message:
    """Lets the template build a marker from the role, which a client can only choose and not write."""
    return message | {"role": _ROLES[message["role"]]} if message.get("role") in _ROLES else message


def _with_ending(messages: list[Message], ending: str) -> list[Message]:
    match messages:
        case [*earlier, {"content": str(text)} as last]:
            return [*earlier, last | {"content": text + ending}]
        case [*earlier, {"content": [*parts, {"text": str(text)} as part]} as last]:
            return [*earlier, last | {"content": [*parts, part | {"text": text + ending}]}]
    raise RequestError("the last message does not end in text, so it cannot be continued")
