"""The order of an update, and what each failure leaves behind."""

import asyncio
import dataclasses

import pytest

from support.key_values import DictKeyValues
from support.pin_holders import Holder, submission, until
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import FleetPlan
from warmfleet.controller.supervisor.shared import Shared
from warmfleet.controller.supervisor.updates import WeightUpdater
from warmfleet.core.errors import ModelError, UnavailableError
from warmfleet.core.options import EngineOptions, FleetOptions
from warmfleet.core.spec import MTP_DIGEST, FleetSpec
from warmfleet.core.tasks import wait_until
from warmfleet.wire.channels import Credentials

OLD = FleetSpec("old", "bfloat16+fp8", "none", 16, 1, 64)
NEW = dataclasses.replace(OLD, model_fingerprint="new")


class Worker:
    """It is up unless it `finds` nothing. One that cannot start finds `starts_on` in a rescue."""

    def __init__(self, shared, finds):
        self.shared, self.finds, self.settled_on = shared, finds, None
        self.cannot_start, self.starts_on = False, None

    @property
    def is_up(self):
        return self.finds is not None

    async def stage_weights(self, model, revision):
        if isinstance(self.finds, Exception):
            raise self.finds
        return [(self.finds, "commit")] if self.finds else []

    async def start_on_weights(self, model, revision):
        if isinstance(self.starts_on, Exception):
            raise self.starts_on
        return [(self.starts_on, "commit")]

    async def settle_weights(self):
        self.settled_on = self.shared.spec.weights_version


def updating(*found, gateways=(), can_record=True, pins=None, placement_timeout=0.05):
    options = FleetOptions(model="base", drain_timeout=0, placement_timeout=placement_timeout)
    stored = DictKeyValues()
    if not can_record:
        stored.changes_left = 0
    desired = DesiredState(FleetRecord(Credentials.create(), len(found), OLD), stored.archive())
    shared = Shared(FleetPlan(options, 1, 0), desired, runtime=None)
    workers = [Worker(shared, each) for each in found]
    pins = pins or PinKeeper(dict)
    updater = WeightUpdater(shared, lambda: workers, lambda: gateways, pins)
    return updater, shared, workers


async def test_nothing_changes_until_every_gateway_has_drained():
    updater, shared, workers = updating(NEW, None, gateways="ab")
    update = asyncio.create_task(updater.update("next", "main"))
    assert await wait_until(lambda: updater.hold, 5)
    updater.note_drained("a", updater.hold)
    updater.note_drained("b", updater.hold - 1)
    await asyncio.sleep(0.05)
    assert shared.spec == OLD and shared.engine_options.model == "base"
    with pytest.raises(UnavailableError, match="under way"):
        await updater.update("third", None)
    updater.note_drained("b", updater.hold)
    assert await update == "1-new" and not updater.hold
    assert [worker.settled_on for worker in workers] == ["1-new"] * 2
    options = shared.engine_options
    assert (options.model, options.revision, options.dtype) == ("next", "commit", "bfloat16")


@pytest.mark.parametrize("had_head", [True, False])
def test_a_worker_that_starts_on_new_weights_keeps_the_fleets_room_for_a_head(had_head):
    _, shared, _ = updating()
    spec = dataclasses.replace(OLD, head_digest=MTP_DIGEST if had_head else "")
    stored = shared.options_for(spec, "next", None).model_dump_json()
    drafts = EngineOptions.model_validate_json(stored).speculative_config
    assert (drafts.kind, drafts.allow_missing_head) == ("mtp" if had_head else "ngram", had_head)


@pytest.mark.parametrize(
    ("found", "gateways", "words"),
    [
        ((NEW, ModelError("truncated")), "", "truncated"),
        ((UnavailableError("died"), NEW), "", "died"),
        ((NEW, OLD), "", "the same weights"),
        ((None, None), "", "No worker is up"),
        ((NEW, NEW), "a", "still running"),
        ((NEW, NEW), "", "store does not answer"),
    ],
)
async def test_a_failure_leaves_the_old_version_and_holds_nothing(found, gateways, words):
    updater, shared, workers = updating(
        *found, gateways=gateways, can_record=words != "store does not answer"
    )
    with pytest.raises((ModelError, UnavailableError), match=words):
        await updater.update("next", None)
    assert (shared.spec, shared.engine_options.model, updater.hold) == (OLD, "base", 0)
    assert [worker.settled_on for worker in workers] == ["0-old"] * 2


async def test_an_update_rescues_workers_that_cannot_start_though_requests_wait_for_them():
    updater, shared, workers = updating(None, None, gateways="a")  # which never drains
    workers[1].cannot_start, workers[1].starts_on = True, NEW
    assert await updater.update("next", None) == "1-new"
    assert shared.engine_options.model == "next"
    assert [worker.settled_on for worker in workers] == ["1-new"] * 2


@pytest.mark.parametrize(
    ("starts_on", "words"),
    [
        (ModelError("truncated"), "truncated"),
        (dataclasses.replace(NEW, block_size=32), "block_size"),
    ],
)
async def test_a_rescue_that_is_refused_changes_nothing_and_can_be_repeated(starts_on, words):
    updater, shared, (worker,) = updating(None)
    worker.cannot_start, worker.starts_on = True, starts_on
    with pytest.raises(ModelError, match=words):
        await updater.update("next", None)
    assert (shared.spec, shared.engine_options.model, worker.settled_on) == (OLD, "base", "0-old")
    worker.starts_on = NEW
    assert await updater.update("next", None) == "1-new"


async def test_an_update_waits_for_workers_that_are_only_starting():
    updater, _, (worker,) = updating(None, placement_timeout=60)
    update = asyncio.create_task(updater.update("next", None))
    await asyncio.sleep(0.05)
    worker.finds = NEW
    assert await update == "1-new"


async def test_requests_are_held_only_once_a_long_pin_has_left_its_worker():
    holder = Holder()
    holder.computing.clear()  # The pin's prompt takes for ever.
    pins = PinKeeper(lambda: {0: holder}, lambda: shared.spec)
    updater, shared, _ = updating(NEW, gateways="a", pins=pins)
    pinning = asyncio.create_task(pins.pin("", [submission(OLD, range(64))]))
    await until(lambda: holder.offered)
    holder.between_steps.clear()
    update = asyncio.create_task(updater.update("next", None))
    await until(lambda: holder.num_checks)
    assert not updater.hold
    holder.between_steps.set()
    await until(lambda: updater.hold)
    updater.note_drained("a", updater.hold)
    assert await asyncio.wait_for(update, 60) == "1-new"

    holder.computing.set()
    assert (await pinning).num_warm_prompts == 1
    assert holder.roots() == {submission(shared.spec, range(64)).root}


def test_weights_with_one_fingerprint_share_blocks_only_if_all_of_them_were_read():
    again = dataclasses.replace(OLD, num_updates=1)
    assert again.digest() != OLD.digest()
    whole = [dataclasses.replace(spec, arithmetic_digest="all") for spec in (OLD, again)]
    assert whole[0].digest() == whole[1].digest()
