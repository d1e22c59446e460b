"""Streams a chat with the OpenAI SDK.  python examples/chat.py [URL]"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
client = OpenAI(base_url=f"{url}/v1", api_key="none")
messages = [{"role": "user", "content": "What is the capital of Italy?"}]

for chunk in client.chat.completions.create(model="any", messages=messages, max_tokens=40, temperature=0, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
