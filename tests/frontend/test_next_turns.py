"""An answer that its template writes back differently is computed again before the next turn."""

import contextlib

import numpy as np
import pytest

from support.http_gateway import Engine
from support.scripted import Heard, ScriptedBackend, until
from warmfleet import GenerationError, SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.core.options import GatewayOptions
from warmfleet.core.ownership import ForgetOrder
from warmfleet.frontend import next_turns
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint
from warmfleet.wire.generation import EndReason, Priority

EOS = 2
KEEPS = """{{ tools | tojson if tools }}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if opening %}{{ opening }}{% endif %}"""
# As Qwen 3's, this keeps only the reasoning that follows the user's last message.
DROPS = KEEPS.replace(
    "if m.reasoning_content",
    "if m.reasoning_content and 'user' not in messages[loop.index0:] | map(attribute='role')",
)
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {}}}]
LONG = "and so on " * 30
THOUGHT = f"<think>Let me see, {LONG}</think>"
CALL = f'<tool_call>\n{{"name": "read", "arguments": {{"path": "{LONG}"}}}}\n</tool_call>'
QUESTION = {"role": "user", "content": "Tell me."}
NEW = "What is new in this turn, and takes a few tokens to say."


class Agent:
    """Sends each answer back as a client does."""

    def __init__(self, model):
        self.backend, self.heard = ScriptedBackend(), Heard()
        self.frontend = Frontend(
            self.backend, open_checkpoint(model), GatewayOptions(), [self.heard]
        )
        self.outcomes = self.frontend.next_turns.outcomes

    def begin(self, template, **params):
        self.template, self.params, self.messages = template, params, [QUESTION]
        self.backend.idle_calls.clear()
        self.heard.records.clear()
        self.outcomes.clear()

    async def ask(self):
        chat = Chat(list(self.messages), TOOLS, template=self.template, split_reasoning=True)
        return await self.frontend.start(
            Request(chat, SamplingParams(max_tokens=900, **self.params))
        )

    async def turn(self, text):
        generation = await self.ask()
        call = self.backend.calls[-1]
        call.say([*self.frontend.preparer.tokenizer.encode(text, False), EOS])
        call.end(EndReason.STOP)
        [said] = (await generation.result()).outputs
        calls = [
            {"id": "1", "function": {"name": each.name, "arguments": each.arguments}}
            for each in said.tool_calls
        ]
        answer = {"content": said.content, "reasoning": said.reasoning, "tool_calls": calls}
        self.messages.append({"role": "assistant", **answer})
        self.messages.append({"role": "tool" if calls else "user", "content": NEW})
        await until(lambda: self.outcomes or self.backend.idle_calls or not self.is_preparing)

    @property
    def is_preparing(self):
        return self.frontend.gate.num_inside > self.frontend.num_active


@pytest.fixture(scope="module")
def shared_agent(tiny_model):
    return Agent(tiny_model)


@pytest.fixture
def agent(shared_agent):
    yield shared_agent
    shared_agent.frontend.forget(ForgetOrder())
    assert shared_agent.frontend.gate.num_inside == 0


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        pytest.param(DROPS, [THOUGHT + LONG], id="thinking dropped"),
        pytest.param(KEEPS, [CALL.replace('": ', '":')], id="a call respaced"),
        pytest.param(DROPS, [THOUGHT + CALL, LONG], id="an earlier step's thinking dropped"),
        pytest.param("{% set opening = 'Well:' %}" + KEEPS, [LONG], id="an opening dropped"),
    ],
)
async def test_all_of_the_next_prompt_but_its_new_text_is_prepared(agent, template, answers):
    agent.begin(template)
    for answer in answers:
        agent.outcomes.clear()
        await agent.turn(answer)
    [idle] = agent.backend.idle_calls
    prepared = idle.submission
    assert (prepared.priority, prepared.sampling.max_tokens) == (Priority.IDLE, 0)
    idle.end()
    assert agent.outcomes == {"prepared": 1}
    assert len(agent.heard.records) == len(answers)

    with await agent.ask():
        following = agent.backend.calls[-1].submission
    assert np.array_equal(following.hashes[: len(prepared.hashes)], prepared.hashes)
    rest = agent.frontend.preparer.tokenizer.decode(following.prompt[len(prepared.prompt) :])
    assert rest.lstrip().startswith(NEW)


@pytest.mark.parametrize("answer", [THOUGHT + "Yes, " + LONG, THOUGHT + CALL])
async def test_a_history_is_not_rendered_again_for_an_answer_that_is_kept(
    agent, answer, monkeypatch
):
    agent.begin(KEEPS)
    preparer = agent.frontend.preparer
    tokenized = []
    tokenize = preparer.tokenize
    monkeypatch.setattr(preparer, "tokenize", lambda *each: tokenized.append(0) or tokenize(*each))
    await agent.turn(answer)
    assert agent.outcomes == {"unchanged": 1}
    assert len(tokenized) == 1


async def test_a_template_that_keeps_plain_answers_costs_no_work_at_all(agent):
    agent.begin(None)
    await agent.turn(LONG)
    assert not agent.outcomes and not agent.is_preparing


async def test_nothing_is_prepared_for_a_request_that_keeps_nothing(agent):
    agent.begin(DROPS, cache_store=False)
    await agent.turn(THOUGHT + LONG)
    assert not agent.outcomes and not agent.is_preparing


async def test_it_is_skipped_while_a_request_waits_and_when_its_time_is_used_up(agent, monkeypatch):
    agent.begin(DROPS)
    with await agent.ask():
        other = agent.backend.calls[-1]
        await agent.turn(THOUGHT + LONG)
        other.say([5])
        monkeypatch.setattr(next_turns, "_BURST_S", 0)
        await agent.turn(THOUGHT + LONG)
    assert agent.outcomes == {"skipped": 2}


@pytest.mark.parametrize("cause", ["the turn comes", "forgotten", "the worker drops it"])
async def test_a_turn_that_is_no_longer_wanted_is_dropped(agent, cause):
    agent.begin(DROPS)
    await agent.turn(THOUGHT + LONG)
    [idle] = agent.backend.idle_calls
    if cause == "the turn comes":
        (await agent.ask()).close()
    elif cause == "forgotten":
        assert agent.frontend.forget(ForgetOrder.of("another"))["next_turns"] == 0
        assert agent.frontend.forget(ForgetOrder.of(""))["next_turns"] == 1
    else:
        idle.cancel()
        idle.sink.on_error(GenerationError("No time."))
    assert not idle.open and not agent.is_preparing
    assert agent.outcomes == {"dropped": 1}


@pytest.mark.slow
def test_a_real_engine_then_computes_only_the_new_text(tiny_model, tmp_path):
    (tmp_path / "chat.jinja").write_text(
        KEEPS.replace("m.content", "m.content.split('</think>')[-1]")
    )
    with (
        contextlib.closing(Engine(tiny_model, num_blocks=128)) as engine,
        engine.gateway(chat_template=tmp_path / "chat.jinja") as gateway,
    ):
        create = gateway.client().chat.completions.create
        forced = {"guided_choice": [f"<think>Hm.</think>{LONG}"]}
        first = create(model="tiny", messages=[QUESTION], extra_body=forced)
        content = first.choices[0].message.content.partition("</think>")[2]
        engine.call(until(lambda: gateway.frontend.next_turns.outcomes))
        assert gateway.frontend.next_turns.outcomes == {"prepared": 1}
        messages = [QUESTION, {"role": "assistant", "content": content}, QUESTION]
        usage = create(model="tiny", messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens > 100
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 32
    assert len(gateway.records) == 2
