"""What requests get unless they say otherwise: the chat template, sampling and constraint of flags and model."""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import ReasoningFormat, effort_variables
from llmsrv.chat.named_templates import TEMPLATE_NAMES, named_template
from llmsrv.chat.template import ChatTemplate
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.grammar.constraint import Constraint
from llmsrv.grammar.grammars import Grammars
from llmsrv.models import Model
from llmsrv.runtime.model_sampling import model_sampling, suppressed_tokens
from llmsrv.runtime.spec import ModelSpec
from llmsrv.sampling.checks import check_sampling, check_target_is_used
from llmsrv.system.errors import RequestError, StartupError

log = logging.getLogger(__name__)


class ReasoningDefaults(NamedTuple):
    budget: int | None
    message: str
    effort: str


class Defaults(NamedTuple):
    template: ChatTemplate
    chat: Callable[[ReasoningFormat | None], Chat]
    grammars: Grammars
    request: Request
    reasoning: ReasoningDefaults


def read_defaults(spec: ModelSpec, model: Model) -> Defaults:
    tokenizer, template = model.tokenizer, _template(spec, model)
    controls = {tokenizer.decode([token]): token for token in tokenizer.control_ids | tokenizer.end_ids}
    effort = effort_variables(None if spec.reasoning_effort == "default" else spec.reasoning_effort)

    @cache
    def chat(reasoning_format: ReasoningFormat | None) -> Chat:
        return Chat(
            template,
            controls,
            reasoning_format=reasoning_format or spec.reasoning_format,
            thinking=spec.reasoning,
            preserve_reasoning=spec.reasoning_preserve,
            variables=effort | spec.chat_template_kwargs,
        )

    chat(None)  # so that a fault shows now
    grammars = Grammars(tokenizer)
    if model.writes_text and not model.ranker:
        grammars.index_vocabulary()
    sampling = model_sampling(model.sampling, spec.sampling, spec.sampling_given)
    try:
        check_sampling(spec.sampling, len(tokenizer.pieces))
        check_target_is_used(sampling)
        constraint = _constraint(spec, grammars)
    except RequestError as error:
        raise StartupError(f"a flag is wrong: {error}") from error
    request = Request(
        prompt=Prompt([]),
        max_tokens=spec.predict if spec.predict >= 0 else None,
        sampling=sampling,
        suppressed_ids=suppressed_tokens(model.sampling, len(tokenizer.pieces)),
        stop=spec.stop,
        ignore_eos=spec.ignore_eos,
        reuse_cache=spec.cache_prompt,
        keep=spec.keep,
        constraint=constraint,
        visible_ids=tokenizer.control_ids | tokenizer.end_ids if spec.special else frozenset(),
    )
    budget = spec.reasoning_budget if spec.reasoning_budget >= 0 else None
    reasoning = ReasoningDefaults(budget, spec.reasoning_budget_message, spec.reasoning_effort)
    return Defaults(template, chat, grammars, request, reasoning)


def _constraint(spec: ModelSpec, grammars: Grammars) -> Constraint | None:
    if spec.json_schema is not None:
        return grammars.json_schema(spec.json_schema)
    return grammars.gbnf(spec.grammar) if spec.grammar else None


def _template(spec: ModelSpec, model: Model) -> ChatTemplate:
    source, tokenizer = model.chat_template, model.tokenizer
    if given := spec.chat_template:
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
