"""Shows that a seed gives the same bits alone and in a crowd.  python examples/exact_under_load.py [URL]"""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"


def story(seed):
    body = {"prompt": "Once upon a time", "seed": seed, "n_predict": 12, "n_probs": 5, "cache_prompt": False}
    reply = httpx.post(f"{url}/completion", json=body, timeout=600).raise_for_status().json()
    return reply["content"], reply["completion_probabilities"]


alone = story(0)
with ThreadPoolExecutor(16) as pool:
    crowded = list(pool.map(story, range(16)))
print(f"Once upon a time{alone[0]}")
print("the same text and log-probabilities under load:", crowded[0] == alone)
