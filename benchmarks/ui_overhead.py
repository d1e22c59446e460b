"""Measures what streaming to the page costs, by timing one seeded reply through the API and into Chromium in turn."""

import argparse
import statistics
import time

from tests.server.running import CHAT, Server, serve, user
from tests.ui.browser import Tab, chromium

PROMPT = "Write a Markdown guide to sorting in Python, with headings, a list and code."
SETTINGS = {"seed": 1, "ignore_eos": True}

# Waits inside the page, since polling from outside would take the model's cores.
_SEND_AND_WAIT = """async () => {
    const stop = document.getElementById("stop");
    await new Promise((resolve) => {
        new MutationObserver(() => stop.hidden && resolve()).observe(stop, { attributes: true });
        document.getElementById("composer").requestSubmit();
    });
    const [chat] = await (await import("./ui/store.js")).loadAll();
    return chat.messages.find(({ role }) => role === "assistant");
}"""


def through_api(server: Server, tokens: int) -> tuple[float, str]:
    chunks = list(server.events(CHAT, messages=user(PROMPT), max_tokens=tokens, **SETTINGS))[:-1]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return chunks[-1]["timings"]["predicted_per_second"], text


def through_page(tab: Tab) -> tuple[float, str]:
    tab.page.get_by_role("link", name="New chat").click()
    tab.page.locator("#welcome").wait_for()
    tab.input.fill(PROMPT)
    reply = tab.page.evaluate(_SEND_AND_WAIT)
    tab.input.blur()  # or its caret would blink through the API's turn
    return (reply["stats"]["written"] - 1) / reply["stats"]["seconds"], reply["content"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=-1, help="the server's; by default all cores, none for Chromium")
    parser.add_argument("--tokens", type=int, default=256, help="in each reply, up to 1900")
    parser.add_argument("--seconds", type=float, default=50, help="start no round after this")
    options = parser.parse_args()
    with serve(options.model, "-t", options.threads, "-c", 2048) as server, chromium() as browser:
        tab = Tab(browser.new_page())
        tab.page.goto(server.url)
        tab.ready().set(extra='{"ignore_eos": true}', seed=SETTINGS["seed"], max_tokens=options.tokens)
        deadline, ratios = time.monotonic() + options.seconds, []
        through_page(tab)  # starts the renderer and fills the prompt cache
        while not ratios or time.monotonic() < deadline:
            (api, expected), (page, shown) = through_api(server, options.tokens), through_page(tab)
            assert shown == expected
            ratios.append(page / api)
            print(f"API {api:.1f} tok/s, page {page:.1f} tok/s")
    print(f"page / API is {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
