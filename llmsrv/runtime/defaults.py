"""What requests get unless they say otherwise: the chat template, sampling and constraint of flags and model."""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import ReasoningFormat
from llmsrv.chat.named_templates import TEMPLATE_NAMES, named_template
from llmsrv.chat.template import ChatTemplate
from llmsrv.cli.settings import Settings
from llmsrv.engine.request import Request
from llmsrv.grammar.constraint import Constraint
from llmsrv.grammar.grammars import Grammars
from llmsrv.http.api.chats import effort_variables
from llmsrv.models import Model
from llmsrv.runtime.model_sampling import model_sampling, suppressed_tokens
from llmsrv.sampling.checks import check_sampling
from llmsrv.system.errors import RequestError, StartupError

log = logging.getLogger(__name__)


class Defaults(NamedTuple):
    template: ChatTemplate
    chat: Callable[[ReasoningFormat | None], Chat]
    grammars: Grammars
    request: Request


def read_defaults(settings: Settings, model: Model) -> Defaults:
    tokenizer, template = model.tokenizer, _template(settings, model)
    controls = {tokenizer.decode([token]): token for token in tokenizer.control_ids}
    effort = effort_variables(None if settings.reasoning_effort == "default" else settings.reasoning_effort)

    @cache
    def chat(reasoning_format: ReasoningFormat | None) -> Chat:
        return Chat(
            template,
            controls,
            reasoning_format=reasoning_format or settings.reasoning_format,
            thinking=settings.reasoning and settings.reasoning_allowed,
            variables=effort | settings.chat_template_kwargs,
        )

    chat(None)  # so that a fault shows now
    grammars = Grammars(tokenizer)
    if model.writes_text and not model.ranker:
        grammars.index_vocabulary()
    try:
        check_sampling(settings.sampling, len(tokenizer.pieces))
        constraint = _constraint(settings, grammars)
    except RequestError as error:
        raise StartupError(f"a flag is wrong: {error}") from error
    request = Request(
        prompt=[],
        max_tokens=settings.predict if settings.predict >= 0 else None,
        sampling=model_sampling(model.sampling, settings.sampling, settings.sampling_given),
        suppressed_ids=suppressed_tokens(model.sampling, len(tokenizer.pieces)),
        stop=settings.stop,
        ignore_eos=settings.ignore_eos,
        reuse_cache=settings.cache_prompt,
        keep=settings.keep,
        constraint=constraint,
        visible_ids=tokenizer.control_ids | tokenizer.end_ids if settings.special else frozenset(),
    )
    return Defaults(template, chat, grammars, request)


def _constraint(settings: Settings, grammars: Grammars) -> Constraint | None:
    if settings.json_schema is not None:
        return grammars.json_schema(settings.json_schema)
    return grammars.gbnf(settings.grammar) if settings.grammar else None


def _template(settings: Settings, model: Model) -> ChatTemplate:
    source, tokenizer = model.chat_template, model.tokenizer
    if given := settings.chat_template:
        source = given if "{{" in given or "{%" in given else named_template(given.strip())
        if source is None:
            raise StartupError(
                f"the chat template {given[:40]!r} is neither Jinja nor a name that llmsrv knows; "
                f"give a Jinja file with --chat-template-file, or one of: {', '.join(TEMPLATE_NAMES)}"
            )
    if source is None and model.writes_text and not model.ranker:
        log.warning("the model has no chat template, so chats use ChatML; give another with --chat-template-file")
    bos, eos = ("" if token is None else tokenizer.decode([token]) for token in (tokenizer.bos_id, tokenizer.eos_id))
    return ChatTemplate(source, bos_token=bos, eos_token=eos, find_markers=tokenizer.markers.find)
