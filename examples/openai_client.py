"""Uses the official OpenAI client: a streamed answer, a second turn, and a tool call.

Start `warmfleet serve`, `pip install openai`, then run: python examples/openai_client.py [URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="any, unless the gateway has keys")
weather = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Lima", "Oslo", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 48}
# Tools are at the head of a prompt, so every turn has the same ones, and only the choice differs.
settings["tools"] = [{"type": "function", "function": weather}]

messages = [{"role": "user", "content": "What is the capital of Norway?"}]
answer = ""
stream = client.chat.completions.create(
    messages=messages, tool_choice="none", stream=True, **settings
)
for chunk in stream:
    answer += (text := chunk.choices[0].delta.content or "")
    print(text, end="", flush=True)

messages += [
    {"role": "assistant", "content": answer},
    {"role": "user", "content": "Look up the weather in that city."},
]
reply = client.chat.completions.create(
    messages=messages,
    tool_choice="required",
    parallel_tool_calls=False,
    **settings,
)
call, usage = reply.choices[0].message.tool_calls[0].function, reply.usage
print(f"\n{call.name}({call.arguments})")
print(
    f"[reused {usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} prompt tokens]"
)
