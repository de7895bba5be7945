import asyncio

import typer
from typer.testing import CliRunner

from support.grpc_gateway import grpc_gateway
from support.scripted import ScriptedBackend
from warmfleet import AuthenticationError, DeadlineExceededError
from warmfleet.cli.admin import scale
from warmfleet.cli.generate import generate

app = typer.Typer()
app.command()(generate)
app.command()(scale)


async def run(gateway, *arguments, **settings):
    arguments = [*arguments, "--address", gateway.address]
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, **settings)


async def test_generate_prints_only_the_answer_on_standard_output(tiny_model):
    backend = ScriptedBackend(lambda submission: submission.prompt)
    async with grpc_gateway(backend, tiny_model, api_key=["user"]) as gateway:
        assert isinstance((await run(gateway, "generate", "Hi")).exception, AuthenticationError)
        key = {"env": {"WARMFLEET_API_KEY": "user"}}
        raw = await run(gateway, "generate", "-", "--raw", "--seed", "0", input="one two", **key)
        chat = await run(gateway, "generate", "Hi", "--system", "Be brief.", **key)
    assert (raw.exit_code, raw.stdout) == (0, "one two\n")
    assert "2 prompt tokens (0 cached), 2 generated" in raw.stderr
    assert backend.calls[0].submission.sampling.seed == 0
    assert chat.stdout == "system\nBe brief.\nuser\nHi\nassistant\n\n"


async def test_scale_waits_for_the_workers_unless_told_not_to(tiny_model):
    async with grpc_gateway(ScriptedBackend(), tiny_model, admin_key="boss") as gateway:
        waited = await run(gateway, "scale", "3", "--admin-key", "boss")
        assert (waited.stdout, gateway.fleet.ready) == ("The fleet has 3 workers.\n", 3)
        assert "2 of 3 workers are ready; worker 2 is starting" in waited.stderr
        await run(gateway, "scale", "5", "--no-wait", "--api-key", "boss")
        assert (gateway.fleet.wanted, gateway.fleet.ready) == (5, 3)
        late = await run(gateway, "scale", "9", "--timeout", "0", "--admin-key", "boss")
        assert isinstance(late.exception, DeadlineExceededError)
