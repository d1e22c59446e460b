"""Rewrites messages into what a template can render. Nothing here changes its argument."""

import json
from typing import Any

from llmsrv.chat.conversation import Message


def normalized(messages: list[Message]) -> list[Message]:
    """Makes arguments objects, and drops empty keys, since templates test for keys."""
    result: list[Message] = []
    for original in messages:
        message: Message = {key: value for key, value in original.items() if value}
        message.setdefault("content", "")
        if message["role"] == "developer":
            message["role"] = "system"
        if "tool_calls" in message:
            message["tool_calls"] = [_normalized_call(call) for call in message["tool_calls"]]
        result.append(message)
    return result


def _normalized_call(call: dict[str, Any]) -> dict[str, Any]:
    text = call["function"].get("arguments") or "{}"
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    # Clients send a call that was cut short back with its error, and the conversation must be able to go on.
    function = {
        "name": call["function"]["name"],
        "arguments": arguments if isinstance(arguments, dict) else {"raw": text},
    }
    return {"id": call.get("id") or "", "type": "function", "function": function}


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": paragraphs(messages[0]["content"], text)}, *messages[1:]]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the system messages at the start, and makes later ones the user's, in their place."""
    count = _leading_system_messages(messages)
    later = [message | {"role": "user"} if message["role"] == "system" else message for message in messages[count:]]
    return joined_runs(messages[:count]) + later


def with_system_in_user_turn(messages: list[Message], *, last: bool) -> list[Message]:
    system, *rest = messages
    if system["role"] != "system":
        return messages
    places = [place for place, message in enumerate(rest) if message["role"] == "user"]
    if not places or (places[0] > 0 and not last):
        return [system | {"role": "user"}, *rest]
    place = places[-1 if last else 0]
    rest[place] = rest[place] | {"content": paragraphs(system["content"], rest[place]["content"])}
    return rest


def joined_runs(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role into one message, unless they are calls or results."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(joined, runs))


def joined(run: list[Message]) -> Message:
    whole = run[-1] | {"content": paragraphs(*(message["content"] for message in run))}
    if reasoning := paragraphs(*(message.get("reasoning_content", "") for message in run)):
        whole["reasoning_content"] = reasoning
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    return whole


def with_user_first(messages: list[Message]) -> list[Message]:
    """Adds an empty user's turn after the leading system messages, unless the user speaks there."""
    count = _leading_system_messages(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def with_replies_after_results(messages: list[Message]) -> list[Message]:
    """Adds an empty assistant's turn wherever the user spoke before the assistant could answer a result."""
    result: list[Message] = []
    for message in messages:
        if message["role"] == "user" and result and result[-1]["role"] == "tool":
            result.append({"role": "assistant", "content": ""})
        result.append(message)
    return result


def with_spaces_as_empty_replies(messages: list[Message]) -> list[Message]:
    """Puts a space in each empty assistant's turn but a final one, which the model is to continue."""
    *earlier, last = messages
    return [*(message | {"content": " "} if _is_empty_reply(message) else message for message in earlier), last]


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _leading_system_messages(messages: list[Message]) -> int:
    return next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Splits a turn of several calls into several turns, each followed by its result."""
    result: list[Message] = []
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        answers: dict[str, list[Message]] = {}
        while place < len(messages) and messages[place]["role"] == "tool":
            answers.setdefault(messages[place].get("tool_call_id", ""), []).append(messages[place])
            place += 1
        for call in message["tool_calls"]:
            result.append(message | {"tool_calls": [call]})
            if answers.get(call["id"]):
                result.append(answers[call["id"]].pop(0))
            message = {"role": "assistant", "content": ""}
        result += [answer for unmatched in answers.values() for answer in unmatched]
    return result


def with_preambles_as_reasoning(messages: list[Message]) -> list[Message]:
    """Moves the text before a call into its turn's reasoning, for templates that have no other place for it."""
    return [
        message
        | {"content": "", "reasoning_content": paragraphs(message.get("reasoning_content", ""), message["content"])}
        if "tool_calls" in message and message["content"]
        else message
        for message in messages
    ]
