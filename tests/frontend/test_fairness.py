import asyncio

from warmfleet.frontend.fairness import PASSES_PER_TURN, Turns


async def test_turns_are_passes_apart_in_order_and_skip_the_cancelled():
    turns, served, this_pass = Turns(), {}, 0

    async def stream(number):
        await turns.take()
        served[number] = this_pass

    tasks = [asyncio.create_task(stream(number)) for number in range(20)]
    while this_pass < 25 * PASSES_PER_TURN:
        await asyncio.sleep(0)
        tasks[10].cancel()
        this_pass += 1
    assert list(served) == [number for number in range(20) if number != 10]
    assert served[19] - served[1] == 17 * PASSES_PER_TURN
    await stream("later")
    assert served["later"] == this_pass
