"""Chooses a template's syntax: a known one, an inferred one that has passed its trial, or else the generic one."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.formats import CallFormat, Frame
from llmsrv.chat.calls.inference import known
from llmsrv.chat.calls.inference.call_formats import ARGUMENTS, Turns, infer_format
from llmsrv.chat.calls.inference.differences import NotInferredError
from llmsrv.chat.calls.inference.frames import infer_frame
from llmsrv.chat.calls.inference.probes import DESCRIPTION, KEY, NAME, OTHER_NAME, RESULT, TEXT, Probes, call, said
from llmsrv.chat.calls.inference.round_trip import check_round_trip
from llmsrv.chat.calls.rewrites import Rewrites
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.syntaxes.formatted import Formatted, written_calls
from llmsrv.chat.calls.syntaxes.generic import Generic
from llmsrv.chat.template import ChatTemplate

_log = logging.getLogger(__name__)
_FIRST, _SECOND = call(NAME, ARGUMENTS), call(OTHER_NAME, ARGUMENTS)


def find_syntax(template: ChatTemplate, variables: dict[str, Any]) -> Syntax:
    probes = Probes(template, variables)
    rewrites = _basic_rewrites(probes)
    frame, rewrites = infer_frame(probes, rewrites)
    try:
        return _own_syntax(probes, frame, rewrites)
    except NotInferredError as error:
        _log.debug("the chat template gets the generic tool syntax, since %s", error)
    return Generic(frame, Rewrites(reasoning_key=rewrites.reasoning_key, reasoning_between=rewrites.reasoning_between))


def _basic_rewrites(probes: Probes) -> Rewrites:
    """Finds where the template looks for tools, and in which form it takes a call."""
    rewrites = Rewrites(tools_place="system")
    for place in ("functions", "tools"):
        if DESCRIPTION in probes.offer(Rewrites(tools_place=place)):
            rewrites = Rewrites(tools_place=place)
    shown = probes.reply(said("", _FIRST), rewrites)
    # A template that prints an object as it is writes Python, which is not what its model learned.
    if NAME not in shown or str(ARGUMENTS) in shown:
        for other in (replace(rewrites, text_arguments=True), replace(rewrites, ids="indexed")):
            if NAME in probes.reply(said("", _FIRST), other):
                return other
    return rewrites


def _own_syntax(probes: Probes, frame: Frame, rewrites: Rewrites) -> Syntax:
    used = probes.exchange(said("", _FIRST), rewrites)
    if RESULT not in used:
        raise NotInferredError("it does not show a call's result")
    if rewrites.tools_place != "system":
        for signature, syntax in known.OWN_SYNTAXES.items():
            if re.search(signature, used):
                return syntax(frame, rewrites)
        if entry := _matching(known.BEYOND_INFERENCE, used):
            return _formatted(probes, entry.name, entry.form, entry.frame or frame, _with_preambles(probes, rewrites))
    try:
        return _inferred(probes, frame, rewrites)
    except NotInferredError:
        if rewrites.tools_place != "system" and (entry := _matching(known.USUAL, used)):
            return _formatted(probes, entry.name, entry.form, frame, rewrites)
        if entry := _matching(known.UNWRITTEN, probes.template.source):
            write = partial(written_calls, entry.form, probes.template.marking.mark)
            return _formatted(probes, entry.name, entry.form, frame, replace(rewrites, write_calls=write))
        raise


def _matching(entries: Iterable[known.Known], text: str) -> known.Known | None:
    return next((entry for entry in entries if re.search(entry.signature, text)), None)


def _inferred(probes: Probes, frame: Frame, rewrites: Rewrites) -> Syntax:
    parallel = OTHER_NAME in probes.reply(said("", _FIRST, _SECOND), rewrites)
    rewrites = replace(_with_preambles(probes, rewrites), single_calls=not parallel)
    if rewrites.ids == "kept" and not probes.exchange(said("", call(NAME, ARGUMENTS, "call_" + "a" * 32)), rewrites):
        rewrites = replace(rewrites, ids="short")
    turns = Turns(probes, frame, rewrites)
    form = infer_format(turns, parallel=parallel)
    if rewrites.tools_place == "system" and not isinstance(form.arguments, JsonObject):
        raise NotInferredError("it does not show the tools")
    if form.trigger:
        frame = replace(frame, answer_closers=(*frame.answer_closers, turns.turn_end))
    syntax = _formatted(probes, known.name_of(form), form, frame, rewrites)
    check_round_trip(syntax, turns)
    return syntax


def _with_preambles(probes: Probes, rewrites: Rewrites) -> Rewrites:
    before, found, _ = probes.reply(said(TEXT, _FIRST), rewrites).partition(KEY)
    return replace(rewrites, preambles_as_reasoning=not (found and TEXT in before))


def _formatted(probes: Probes, name: str, form: CallFormat, frame: Frame, rewrites: Rewrites) -> Syntax:
    """Adds what is known of a family's models, beyond what their templates show."""
    if name in known.OPENER_OMITTED:
        form = replace(form, may_omit_opener=True)
    if name == "mistral":
        rewrites = replace(rewrites, ids="short")
    elif name == "kimi-k2":
        rewrites = replace(rewrites, ids="indexed")
    return Formatted(name, form, frame, rewrites, probes.template.marking.mark)
