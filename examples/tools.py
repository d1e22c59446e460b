"""Makes the model call a function, and gives it the result.  python examples/tools.py [URL]

The call is always valid. A good answer from its result needs a model that was trained on tools, unlike the default one.
"""

import json
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
client = OpenAI(base_url=f"{url}/v1", api_key="none")

WEATHER = {"Oslo": "snow, -3 degrees", "Lima": "sun, 24 degrees"}
parameters = {"type": "object", "properties": {"city": {"enum": list(WEATHER)}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
ask = {"model": "any", "messages": messages, "tools": tools, "max_tokens": 60, "temperature": 0}

message = client.chat.completions.create(**ask, tool_choice="required").choices[0].message
messages.append(message)
for call in message.tool_calls:
    city = json.loads(call.function.arguments)["city"]  # a grammar makes sure that this is one of the two
    print(f"weather({city}) = {WEATHER[city]}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": WEATHER[city]})
print(client.chat.completions.create(**ask, tool_choice="none").choices[0].message.content)
