"""One exchange with a tool, as a model writes it and as chat completions send it back."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}


def call_text(city, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


TURN = f"<think>Two cities.</think>Let me look.{call_text('Oslo')}{call_text('Tromsø')}"


def _call(city):
    function = {"name": "weather", "arguments": f'{{"city": "{city}"}}'}
    return {"id": city, "type": "function", "function": function}


NEXT_CHAT = {
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "reasoning_content": "Two cities.",
            "content": "Let me look.",
            "tool_calls": [_call("Oslo"), _call("Tromsø")],
        },
        {"role": "tool", "tool_call_id": "Oslo", "content": "rain"},
        {"role": "tool", "tool_call_id": "Tromsø", "content": "snow"},
    ],
}
