"""One agent, written as each framework's manual would have it. `agent_reuse.py` runs this.

    python agent_clients.py NAME URL MODEL

It needs the frameworks and not warmfleet, and prints the tools' calls and the answers as JSON.
"""

import asyncio
import json
import sys

SYSTEM = "You help to plan a journey. Look facts up with the tools, and answer in one sentence."
QUESTIONS = [
    "What is the weather in Oslo?",
    "What is the weather in Bergen and in Paris?",
    "When does the next train from Oslo to Bergen leave?",
]
KEY = "any"
MAX_TOKENS = 128
MAX_STEPS = 6  # for one question

calls = []


def get_weather(city: str) -> str:
    """Gives today's weather in a city."""
    calls.append(["get_weather", city])
    return f"{city}: {len(city) + 5} degrees, light rain"


def next_train(origin: str, destination: str) -> str:
    """Gives the time of the next train between two cities."""
    calls.append(["next_train", origin, destination])
    return "It leaves at 14:25 from platform 3."


TOOLS = {tool.__name__: tool for tool in (get_weather, next_train)}


def described(tool, schema_key):
    names = [name for name in tool.__annotations__ if name != "return"]
    properties = {name: {"type": "string"} for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    return {"name": tool.__name__, "description": tool.__doc__, schema_key: schema}


def agents_sdk(url, model, stored):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY), False)
    settings = agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS)
    tools = list(map(agents.function_tool, TOOLS.values()))
    agent = agents.Agent(
        "guide", instructions=SYSTEM, model=model, model_settings=settings, tools=tools
    )

    async def converse():
        answers, history, last = [], [], None
        for question in QUESTIONS:
            if stored:
                chained = {"previous_response_id": last, "auto_previous_response_id": True}
                run = agents.Runner.run_streamed(agent, question, max_turns=MAX_STEPS, **chained)
                async for _ in run.stream_events():
                    pass
            else:
                asked = [*history, {"role": "user", "content": question}]
                run = await agents.Runner.run(agent, asked, max_turns=MAX_STEPS)
            history, last = run.to_input_list(), run.last_response_id
            answers.append(run.final_output)
        return answers

    return asyncio.run(converse())


def anthropic_client(url, model):
    import anthropic

    client, messages = anthropic.Anthropic(base_url=url, api_key=KEY), []
    tools = [described(tool, "input_schema") for tool in TOOLS.values()]
    fixed = {"model": model, "max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        for _ in range(MAX_STEPS):
            billing = f"x-anthropic-billing-header: cc_version=2; cch={len(messages):05x};"
            system = [{"type": "text", "text": text} for text in (billing, SYSTEM)]
            with client.messages.stream(
                system=system, messages=messages, tools=tools, **fixed
            ) as s:
                message = s.get_final_message()
            messages.append({"role": "assistant", "content": message.content})
            if message.stop_reason != "tool_use":
                break
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": TOOLS[b.name](**b.input)}
                for b in message.content
                if b.type == "tool_use"
            ]
            messages.append({"role": "user", "content": results})
        yield message.content[0].text


def langchain(url, model, dialect):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    fixed = {"model": model, "api_key": KEY, "temperature": 0, "max_tokens": MAX_TOKENS}
    if dialect == "messages":
        chat = ChatAnthropic(base_url=url, streaming=True, **fixed)
    else:
        is_responses = dialect == "responses"
        chat = ChatOpenAI(
            base_url=f"{url}/v1", streaming=True, use_responses_api=is_responses, **fixed
        )
    agent, messages = create_agent(chat, list(TOOLS.values()), system_prompt=SYSTEM), []
    for question in QUESTIONS:
        state = {"messages": [*messages, {"role": "user", "content": question}]}
        messages = agent.invoke(state, {"recursion_limit": 2 * MAX_STEPS})["messages"]
        yield messages[-1].text


def litellm_client(url, model, provider):
    import litellm

    litellm.telemetry = False
    messages = [{"role": "system", "content": SYSTEM}]
    tools = [{"type": "function", "function": described(t, "parameters")} for t in TOOLS.values()]
    fixed = {"api_key": KEY, "temperature": 0, "max_tokens": MAX_TOKENS, "tools": tools}
    fixed["api_base"] = url if provider == "anthropic" else f"{url}/v1"
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        for _ in range(MAX_STEPS):
            message = (
                litellm.completion(f"{provider}/{model}", messages, **fixed).choices[0].message
            )
            messages.append(message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield message.content


CLIENTS = {
    "agents-sdk": (agents_sdk, False),
    "agents-sdk-stored": (agents_sdk, True),
    "anthropic": (anthropic_client,),
    "langchain-chat": (langchain, "chat"),
    "langchain-responses": (langchain, "responses"),
    "langchain-messages": (langchain, "messages"),
    "litellm-chat": (litellm_client, "hosted_vllm"),
    "litellm-responses": (litellm_client, "openai/responses"),
    "litellm-messages": (litellm_client, "anthropic"),
}

if __name__ == "__main__":
    name, url, model = sys.argv[1:]
    run, *variant = CLIENTS[name]
    answers = list(run(url, model, *variant))
    print(json.dumps({"calls": calls, "answers": answers}))
