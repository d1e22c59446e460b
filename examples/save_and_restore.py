"""Saves and restores a slot; the server needs --slot-save-path.  python examples/save_and_restore.py [URL]"""

import sys

import httpx

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"


def post(route, **body):
    reply = httpx.post(url + route, json=body, timeout=600).json()
    return sys.exit(reply["error"]["message"]) if "error" in reply else reply


document = "The lighthouse keeper wrote down every ship that passed. " * 20
post("/completion", prompt=document, n_predict=0, id_slot=0)
print("saved", post("/slots/0?action=save", filename="example.slot")["n_saved"], "tokens")
post("/slots/0?action=erase")
print("restored in", round(post("/slots/0?action=restore", filename="example.slot")["timings"]["restore_ms"]), "ms")
timings = post("/completion", prompt=document + "Who wrote?", n_predict=8)["timings"]
print("reused", timings["cache_n"], "tokens and computed", timings["prompt_n"])
