"""Infers a template's reasoning markers, the key from which it reads reasoning, and the wrappers of an answer."""

from dataclasses import replace

from llmsrv.chat.calls.formats import Frame, Thoughts
from llmsrv.chat.calls.inference.differences import LONGEST_PHRASE, common_start, tags_in
from llmsrv.chat.calls.inference.probes import KEY, NAME, TEXT, THOUGHT, Probes, call, said
from llmsrv.chat.calls.phrases import atoms, is_tag
from llmsrv.chat.calls.rewrites import Rewrites

_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
# Some templates never write reasoning, and only name its markers. Each frame here follows the text that does.
_NAMED = {
    "[END FINAL RESPONSE]": Frame(
        Thoughts("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"), answer_closers=("[END FINAL RESPONSE]",)
    ),
    "<response></response>": Frame(answer_opener="<response>", answer_closers=("</response>",)),
    "</think>": Frame(),
    "[/THINK]": Frame(Thoughts("[THINK]", "[/THINK]")),
    "<|inner_suffix|>": Frame(Thoughts("<|inner_prefix|>", "<|inner_suffix|>")),
    "<channel|>": Frame(Thoughts("<|channel>", "<channel|>", "thought")),
}


def infer_frame(probes: Probes, rewrites: Rewrites) -> tuple[Frame, Rewrites]:
    """Gives the frame of a template's replies, and `rewrites` with the place of reasoning added."""
    prompt = probes.prompt(rewrites)
    named = next((replace(frame, reasons=True) for text, frame in _NAMED.items() if text in probes.template.source), None)
    frame = named or Frame()
    reply, key = _with_reasoning(probes, rewrites)
    if thoughts := _thoughts_in(reply, prompt):
        if thoughts != frame.thoughts:
            frame = Frame(thoughts, reasons=True)
        if key == "content":
            mark = probes.template.marking.mark
            between = (mark(thoughts.opener + thoughts.label), mark(thoughts.closer))
            rewrites = replace(rewrites, reasoning_between=between)
        else:
            rewrites = replace(rewrites, reasoning_key=key)
    frame = replace(frame, reasons=frame.reasons or thoughts is not None)
    if not frame.wrappers:
        frame = _with_wrappers(frame, probes.reply(said(TEXT), rewrites), prompt)
    return frame, rewrites


def _with_reasoning(probes: Probes, rewrites: Rewrites) -> tuple[str, str]:
    """Gives a rendering that shows reasoning, and the key that held it. Some show it only before a call."""
    reasoning = {key: f"{THOUGHT} {key} " for key in _KEYS}
    blocks = [{"type": "thinking", "thinking": f"{THOUGHT} content "}, {"type": "text", "text": TEXT}]
    with_call = said("", call(NAME, {KEY: "a"}), **reasoning)
    for message in (said(TEXT, **reasoning), with_call, said() | {"content": blocks}):
        before, found, after = probes.reply(message, rewrites).partition(f"{THOUGHT} ")
        key = next((key for key in (*_KEYS, "content") if after.startswith(key)), "")
        # A template that does not know blocks may print them whole.
        if found and key and "thinking'" not in before[-16:] and 'thinking"' not in before[-16:]:
            return before + THOUGHT + after.removeprefix(key), key
    return "", ""


def _thoughts_in(reply: str, prompt: str) -> Thoughts | None:
    before, found, after = reply.partition(THOUGHT)
    before, after = before.rstrip(), after.lstrip()
    if not found or not after or not is_tag(closer := atoms(after)[0]):
        return None
    # Where reasoning is a message of its own, the header of the next message belongs to its closer.
    header = next((each for each in _endings(prompt) if after.startswith(closer + each)), "")
    shared = common_start(before, prompt)
    if shared == before and (rest := prompt[len(shared) :].strip()) and closer not in rest:
        opener, label = rest, ""  # only the prompt opens it
    elif header:
        opener, label = before[len(shared) :].strip(), ""
    elif tags := tags_in(before):
        opener, label = tags[-1], before.rpartition(tags[-1])[2]
    else:
        return None
    thoughts = Thoughts(opener, closer + header, label)
    is_fit = opener and opener != closer and "\n" not in label and len("".join(thoughts)) <= LONGEST_PHRASE
    return thoughts if is_fit else None


def _endings(prompt: str) -> list[str]:
    """Lists the endings of a prompt that start with a tag and go on with a word, such as <|start|>assistant."""
    parts = atoms(prompt[-LONGEST_PHRASE:])
    return ["".join(parts[at:]) for at, part in enumerate(parts[:-1]) if is_tag(part) and parts[-1].isalpha()]


def _with_wrappers(frame: Frame, reply: str, prompt: str) -> Frame:
    """Adds what a template writes between the prompt and an answer, and the tag that matches it after the answer."""
    before, found, after = reply.partition(TEXT)
    opener, closer, _ = frame.thoughts
    start = before[len(common_start(before, prompt)) :]
    if opener in before:
        start = start.rpartition(closer)[2] if closer in start else ""
    start = start.strip()
    if not found or not tags_in(start) or len(start) > LONGEST_PHRASE or not before.startswith(_opened(prompt, frame)):
        return frame
    first, *_ = atoms(after.lstrip()) or [""]
    if closer != first and closer.startswith(first) and is_tag(first):
        return replace(frame, answer_opener=start, answer_closers=(closer, first))
    # The first tag after the answer is a wrapper if another one, which ends the turn, follows it.
    is_wrapper = start != closer and is_tag(first) and len(tags_in(after)) > 1
    return replace(frame, answer_opener=start, answer_closers=(first,) if is_wrapper else ())


def _opened(prompt: str, frame: Frame) -> str:
    """Gives the prompt's header of the assistant's turn, without any reasoning markers."""
    return prompt.partition(frame.thoughts.opener)[0].partition(frame.thoughts.closer)[0].rstrip()
