"""Measures what speculation gains: two servers give the same seeded replies in turn, one with --draft-max 0."""

import argparse
import statistics

from tests.server.running import CHAT, Server, serve, user

_TEXT = """\
The harbour at Velmar was rebuilt three times before anyone thought to ask why it kept silting up. The first \
engineers blamed the river, and dug a new channel for it to the north. The second blamed the tides, and raised a \
wall that can still be seen at low water. It was a schoolteacher, keeping notes on the wind for her pupils, who saw \
that the sand came from the dunes behind the town, where the grass had been cut for thatch. The council planted the \
dunes again, forbade the cutting, and paid for slate roofs out of the dredging money. Within nine years the harbour \
was deep enough for the grain ships, and it has not been dredged since."""
_CODE = """def summarize(orders, currency):
    total = 0
    largest = None
    for order in orders:
        if order.currency != currency:
            raise ValueError(f"order {order.number} is not in {currency}")
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    average = total / len(orders) if orders else 0
    return {"total": total, "average": average, "largest": largest}
"""
TASKS = {
    "copy": user(f"Repeat this text exactly, word for word:\n\n{_TEXT}"),
    "edit": user(f"Rename the variable `total` to `amount` in this code:\n\n```python\n{_CODE}```"),
    "prose": user("Write a long story about a lighthouse keeper."),
}
_TEMPERATURES = {"copy": 0, "edit": 0, "prose": 0.8}


def ask(server: Server, task: str, seed: int, tokens: int) -> tuple[str, dict[str, float]]:
    body = {"messages": TASKS[task], "temperature": _TEMPERATURES[task], "seed": seed, "max_tokens": tokens}
    *chunks, _ = server.events(CHAT, **body)
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks), chunks[-1]["timings"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, such as -md, go to the drafting server.")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=200)
    options, flags = parser.parse_known_args()
    with (
        serve(options.model, "-t", -1, "-c", 4096, *flags) as drafting,
        serve(options.model, "-t", -1, "-c", 4096, "--draft-max", 0) as plain,
    ):
        for task in TASKS:
            ratios, drafted, accepted = [], 0.0, 0.0
            for seed in range(options.rounds):
                order = (drafting, plain) if seed % 2 else (plain, drafting)
                replies = {server: ask(server, task, seed, options.tokens) for server in order}
                (text, timings), (expected, usual) = replies[drafting], replies[plain]
                assert text == expected
                ratios.append(timings["predicted_per_second"] / usual["predicted_per_second"])
                drafted, accepted = drafted + timings.get("draft_n", 0), accepted + timings.get("draft_n_accepted", 0)
            print(
                f"{task}: {statistics.median(ratios):.3f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}); "
                f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted; the last reply began {text[:60]!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
