"""An image's file crosses a real socket only to a worker that has to encode it."""

import asyncio
import threading
import time

import pytest

from support.engines import with_images
from support.fake_runner import PLACEHOLDER, FakeTower, as_seen, expected_tokens, fake_image
from support.wired import Heard, Wired, submission_of, submit_to, until
from warmfleet.fleet.links import WorkerLink
from warmfleet.wire.generation import Keep, Sampling
from warmfleet.wire.placement import PullSource

IMAGE = fake_image(2, 60)
PROMPT = [1, 2] + [PLACEHOLDER] * 60 + [3] * 5


class Seeing(Wired):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.towers = {}

    def new_tower(self, worker_id):
        return self.towers.setdefault(worker_id, FakeTower())

    def about_image(self, max_tokens=4, prompt=PROMPT, image=IMAGE, **fields):
        plain = submission_of(self.spec, prompt, Sampling(max_tokens), **fields)
        return with_images(plain, [image], self.spec)

    def place(self, submission):
        heard = Heard()
        heard.ticket = self.router.submit(submission, heard)
        return heard


@pytest.fixture
def sent_to(monkeypatch):
    """Lists the worker of each file that a gateway sends."""
    worker_ids, send_image = [], WorkerLink.send_image

    def counted(link, answer):
        worker_ids.append(link.member.worker_id)
        send_image(link, answer)

    monkeypatch.setattr(WorkerLink, "send_image", counted)
    return worker_ids


def is_right(heard, submission):
    return heard.tokens == [expected_tokens(as_seen(submission), submission.sampling)]


async def test_the_worker_and_not_the_index_decides_whether_the_file_travels(sent_to):
    async with Seeing(3) as fleet:
        from_first = PullSource(fleet.workers[0].address, 4)
        # With no hint, a miss, and then a hit. With one, a pull, and then a peer that has lost it.
        for worker_id, source in [(0, None), (0, None), (1, from_first), (2, from_first)]:
            if worker_id == 2:
                await asyncio.wrap_future(fleet.workers[0].engine.reset_cache())
            submission = fleet.about_image()
            heard = await submit_to(fleet.router, worker_id, submission, source)
            assert is_right(heard, submission)
            assert heard.report.hit_peer == (64 if worker_id == 1 else 0)
        assert sent_to == [0, 2]
        assert [each.encoded_images for each in await fleet.stats()] == [1, 0, 1]


async def test_another_question_on_another_worker_needs_neither_the_file_nor_the_tower(sent_to):
    async with Seeing(2) as fleet:
        # The image ends six tokens after the last block that the two prompts share.
        for worker_id, source in enumerate([None, PullSource(fleet.workers[0].address, 4)]):
            prompt = [PLACEHOLDER] * 70 + [worker_id + 1]
            submission = fleet.about_image(prompt=prompt, image=fake_image(0, 70))
            heard = await submit_to(fleet.router, worker_id, submission, source)
            assert is_right(heard, submission)
        assert sent_to == [0]
        assert [each.encoded_images for each in await fleet.stats()] == [1, 0]


async def test_a_request_goes_on_elsewhere_when_its_worker_is_lost_in_mid_answer(sent_to):
    async with Seeing(2, {"before_run": lambda plan: time.sleep(0.002)}) as fleet:
        submission = fleet.about_image(max_tokens=150)
        heard = fleet.place(submission)
        await until(lambda: heard.tokens[0])
        lost = heard.ticket.worker
        await fleet.stop_worker(lost)
        assert is_right(await heard, submission)
        assert sent_to == [lost, 1 - lost]


async def test_a_slow_tower_holds_up_no_stream_and_is_no_hang():
    async with Seeing(1) as fleet:
        has_begun, may_end = threading.Event(), threading.Event()
        fleet.towers[0].before_encode = lambda _: has_begun.set() or may_end.wait(60)
        submission = fleet.about_image()
        heard = fleet.place(submission)
        await until(has_begun.is_set)
        await fleet.submit([5, 6])
        await until(lambda: fleet.workers[0].engine.step_age_s == 0)  # No timeout is running.
        assert not heard.starts
        may_end.set()
        assert is_right(await heard, submission)


async def test_a_pin_brings_its_file_along_and_later_requests_need_none(sent_to):
    async with Seeing(1) as fleet:
        assert await fleet.workers[0].pin(fleet.about_image(0, keep=Keep(0, pin="p"))) is None
        assert (await fleet.place(fleet.about_image())).report.hit_local == 64
        assert not sent_to
