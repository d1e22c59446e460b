"""Infers a template's reasoning markers, and the wrappers of an answer."""

from dataclasses import replace

from llmsrv.chat.calls.formats import Frame, Thoughts
from llmsrv.chat.calls.inference.differences import LONGEST_PHRASE, common_start, tags_in
from llmsrv.chat.calls.inference.known import GEMMA_THOUGHTS
from llmsrv.chat.calls.inference.probes import KEY, NAME, TEXT, THOUGHT, Probes, call, said
from llmsrv.chat.calls.phrases import atoms, is_tag

# Some templates never write reasoning, and only name its markers. Each frame here follows the text that does.
_NAMED = {
    "[END FINAL RESPONSE]": Frame(
        Thoughts("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"), answer_closers=("[END FINAL RESPONSE]",)
    ),
    "<response></response>": Frame(answer_opener="<response>", answer_closers=("</response>",)),
    "</think>": Frame(),
    "[/THINK]": Frame(Thoughts("[THINK]", "[/THINK]")),
    "<|inner_suffix|>": Frame(Thoughts("<|inner_prefix|>", "<|inner_suffix|>")),
    "<channel|>": Frame(GEMMA_THOUGHTS),
}


def infer_frame(probes: Probes) -> Frame:
    prompt, source = probes.prompt(), probes.template.source
    frame = next((replace(frame, reasons=True) for text, frame in _NAMED.items() if text in source), Frame())
    # Some templates show reasoning only before a call.
    messages = (said(TEXT, reasoning_content=THOUGHT), said("", call(NAME, {KEY: "a"}), reasoning_content=THOUGHT))
    reply = next((reply for reply in map(probes.reply, messages) if THOUGHT in reply), "")
    if thoughts := _thoughts_in(reply, prompt):
        frame = replace(frame, reasons=True) if thoughts == frame.thoughts else Frame(thoughts, reasons=True)
    return frame if frame.wrappers else _with_wrappers(frame, probes.reply(said(TEXT)), prompt)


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
    if opener in before + prompt:
        start = start.rpartition(closer)[2].partition(opener)[0]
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
