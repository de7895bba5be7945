"""Streams of messages within a fleet: who may open one, what arrives, and how one ends."""

import asyncio
import contextlib
import dataclasses

import pytest

from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.channels import Credentials
from warmfleet.wire.message_streams import PEER_ERRORS, StreamKind, StreamPort, open_stream

KIND = StreamKind.GENERATE


@contextlib.asynccontextmanager
async def echoing(credentials):
    """Yields a port that sends every message back, its address, and the streams that have ended."""
    ended = asyncio.Queue()

    async def echo(stream):
        try:
            while True:
                await stream.write(await stream.read(pb.LendRequest))
        finally:
            ended.put_nowait(stream)

    server, address = credentials.listen("127.0.0.1")
    port = StreamPort(credentials, "127.0.0.1", server)
    await port.start({KIND: echo})
    await server.start()
    try:
        yield port, address, ended
    finally:
        await port.stop()
        await server.stop(None)


@pytest.mark.parametrize("tls", [False, True])
async def test_messages_of_any_size_arrive_in_order_and_the_server_hears_the_end(tls):
    credentials = Credentials.create(tls)
    sent = [pb.LendRequest(hashes=b"x" * size) for size in (0, 1, 5_000_000, 0, 70_000)]
    async with echoing(credentials) as (_, address, ended):
        async with open_stream(credentials, address, KIND) as stream:

            async def write_all():
                for message in sent:
                    await stream.write(message)

            writing = asyncio.create_task(write_all())
            assert [await stream.read(pb.LendRequest) for _ in sent] == sent
            await writing
            assert ended.empty()
        await asyncio.wait_for(ended.get(), 60)


async def test_a_caller_hears_when_the_port_stops():
    credentials = Credentials.create()
    async with (
        echoing(credentials) as (port, address, _),
        open_stream(credentials, address, KIND) as stream,
    ):
        await port.stop()
        with pytest.raises(PEER_ERRORS):
            await stream.read(pb.LendRequest)


async def test_a_caller_that_finds_the_port_without_the_secret_gets_no_stream():
    credentials = Credentials.create()

    class WrongProof(Credentials):
        proof = bytes(32)

    stranger = WrongProof(*dataclasses.astuple(credentials))
    async with (
        echoing(credentials) as (_, address, ended),
        open_stream(stranger, address, KIND) as stream,
    ):
        with pytest.raises(PEER_ERRORS):
            await stream.write(pb.LendRequest(hashes=b"x"))
            await stream.read(pb.LendRequest)
        assert ended.empty()
