import asyncio
import time

from warmfleet.core.tasks import Outbox, Silence


async def test_a_wake_is_kept_for_the_next_take_and_only_for_that():
    outbox = Outbox()
    outbox.wake()
    assert await asyncio.wait_for(outbox.take(), 60) == []
    asyncio.get_running_loop().call_later(0.01, outbox.put, 1)
    assert await outbox.take() == [1]


async def test_silence_is_counted_from_the_last_word_and_not_through_a_pause_of_our_own():
    silence = Silence()
    waiting = asyncio.create_task(silence.lasted(0.4))
    await asyncio.sleep(0)
    time.sleep(0.6)
    await asyncio.sleep(0.01)
    assert not waiting.done()
    began = time.monotonic()
    silence.broken()
    await waiting
    assert time.monotonic() - began >= 0.4
