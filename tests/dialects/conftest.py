"""Two gateways: one whose model says what a test tells it to, and one with a real engine.

`gateway` is the first, and has a template for tools and thinking. A file that needs the second
overrides `gateway` with `engine_gateway`.
"""

import asyncio
import contextlib
import json

import httpx
import pytest

from support.http_gateway import Engine, Site
from support.scripted import ScriptedBackend
from warmfleet.wire.generation import EndReason

TEMPLATE = """\
{%- if tools %}<|im_start|>tools
{{ tools | tojson }} Call them in <tool_call></tool_call>.<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


class Speaker(ScriptedBackend):
    """Says `text` token by token. Then it stops, or calls `then` with the open call."""

    def __init__(self):
        super().__init__(max_model_len=1024)
        self.text, self.then = "Hello there.", None

    @property
    def prompt(self):
        return self.tokenizer.decode(self.calls[-1].submission.prompt)

    @property
    def sampling(self):
        return self.calls[-1].submission.sampling

    def submit(self, submission, sink):
        call = super().submit(submission, sink)
        if call not in self.idle_calls:
            self._tasks.append(asyncio.create_task(self._speak(call)))
        return call

    async def _speak(self, call):
        tokens, limit = self.tokenizer.encode(self.text, False), call.submission.sampling.max_tokens
        for token in tokens[:limit]:
            call.say([token])
            for _ in range(8):  # passes of the loop, for the reader to take it
                await asyncio.sleep(0)
        if self.then:
            self.then(call)
        else:
            call.end(EndReason.LENGTH if len(tokens) >= limit else EndReason.STOP)


@pytest.fixture(scope="package")
def site(tiny_model):
    with contextlib.closing(Site(tiny_model, Speaker())) as site:
        yield site


@pytest.fixture(scope="package")
def settings(tmp_path_factory):
    template = tmp_path_factory.mktemp("dialects") / "chat.jinja"
    template.write_text(TEMPLATE)
    keys = {"api_key": ["key", "other"], "admin_key": "admin"}
    return {"chat_template": template, "served_model_name": ["tiny", "alias"], **keys}


@pytest.fixture(scope="package")
def gateway(site, settings):
    with site.gateway(**settings) as gateway:
        site.backend.tokenizer = gateway.frontend.preparer.tokenizer
        yield gateway


@pytest.fixture(scope="package")
def engine(tiny_model):
    num_blocks = 480  # a little less than the context
    with contextlib.closing(Engine(tiny_model, num_blocks=num_blocks)) as engine:
        yield engine


@pytest.fixture(scope="package")
def engine_gateway(engine):
    with engine.gateway() as gateway:
        yield gateway


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.client() as client:
        yield client


@pytest.fixture
def model(site, gateway):
    site.backend.text, site.backend.then = "Hello there.", None
    return site.backend


@pytest.fixture(scope="package")
def http(gateway):
    with httpx.Client(
        base_url=gateway.url, headers={"authorization": "Bearer key"}, timeout=60
    ) as http:
        yield http


@pytest.fixture(scope="package")
def events(http):
    def read(path, **body):
        """The events of a stream, each of which must be named by its type."""
        found = []
        for frame in http.post(path, json=body | {"stream": True}).text.split("\n\n")[:-1]:
            name, data = frame.split("\n")
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
        return found

    return read
