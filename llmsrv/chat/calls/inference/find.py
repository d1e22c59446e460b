"""Chooses a template's syntax: a known one, an inferred one that has passed its trial, or else the generic one."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.formats import CallFormat, Frame
from llmsrv.chat.calls.inference import known
from llmsrv.chat.calls.inference.call_formats import ARGUMENTS, Turns, infer_format
from llmsrv.chat.calls.inference.differences import NotInferredError
from llmsrv.chat.calls.inference.frames import infer_frame
from llmsrv.chat.calls.inference.probes import DESCRIPTION, NAME, OTHER_NAME, RESULT, Probes, call, said
from llmsrv.chat.calls.inference.round_trip import check_round_trip
from llmsrv.chat.calls.rewrites import Rewrites
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.syntaxes.formatted import Formatted, written_calls
from llmsrv.chat.calls.syntaxes.generic import Generic
from llmsrv.chat.renderer import Renderer

_log = logging.getLogger(__name__)
_FIRST, _SECOND = call(NAME, ARGUMENTS), call(OTHER_NAME, ARGUMENTS)
_EXAMPLE = call("tool_name", {"parameter": "value"})


def find_syntax(renderer: Renderer) -> Syntax:
    probes = Probes(renderer, Rewrites())
    if NAME not in probes.reply(said("", _FIRST)):
        indexed = Probes(renderer, Rewrites(ids="indexed"))  # Kimi's templates may show a name only within the id
        probes = indexed if NAME in indexed.reply(said("", _FIRST)) else probes
    frame = infer_frame(probes)
    try:
        return _own_syntax(probes, frame)
    except NotInferredError as error:
        _log.debug("the chat template gets the generic tool syntax, since %s", error)
    return Generic(frame)


def _own_syntax(probes: Probes, frame: Frame) -> Syntax:
    used = probes.exchange(said("", _FIRST))
    if RESULT not in used:
        raise NotInferredError("it does not show a call's result")
    signed = used if DESCRIPTION in used else ""
    for signature, syntax in known.OWN_SYNTAXES.items():
        if re.search(signature, signed):
            return syntax(frame)
    if entry := _matching(known.BEYOND_INFERENCE, signed):
        return _formatted(probes, entry.name, entry.form, entry.frame or frame, probes.rewrites)
    try:
        return _inferred(probes, frame)
    except NotInferredError:
        if entry := _matching(known.USUAL, signed):
            return _formatted(probes, entry.name, entry.form, frame, probes.rewrites)
        if entry := _matching(known.UNWRITTEN, probes.template.source):
            write = partial(written_calls, entry.form, probes.template.marking.mark)
            return _formatted(probes, entry.name, entry.form, frame, Rewrites(write_calls=write))
        raise


def _matching(entries: Iterable[known.Known], text: str) -> known.Known | None:
    return next((entry for entry in entries if re.search(entry.signature, text)), None)


def _inferred(probes: Probes, frame: Frame) -> Syntax:
    turns = Turns(probes, frame)
    form = infer_format(turns, parallel=OTHER_NAME in probes.reply(said("", _FIRST, _SECOND)))
    if DESCRIPTION not in probes.offer() and not isinstance(form.arguments, JsonObject):
        raise NotInferredError("it does not show the tools")
    if form.trigger:
        frame = replace(frame, answer_closers=(*frame.answer_closers, turns.turn_end))
    rewrites = probes.rewrites
    if not probes.exchange(said("", call(NAME, ARGUMENTS, "call_" + "a" * 32))):
        rewrites = Rewrites(ids="short")
    syntax = _formatted(probes, known.name_of(form), form, frame, rewrites)
    check_round_trip(syntax, turns)
    return syntax


def _formatted(probes: Probes, name: str, form: CallFormat, frame: Frame, rewrites: Rewrites) -> Syntax:
    """Adds what is known of a family's models, beyond what their templates show."""
    form = replace(form, may_omit_opener=name in known.OPENER_OMITTED)
    example = "" if DESCRIPTION in probes.offer() else written_calls(form, probes.template.marking.mark, [_EXAMPLE])
    return Formatted(name, form, frame, known.REWRITES.get(name, rewrites), example=example)
