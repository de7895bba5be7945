"""The order of an update, and what each failure leaves behind."""

import asyncio
import dataclasses

import pytest

from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import FleetPlan, Shared
from warmfleet.controller.supervisor.updates import WeightUpdater
from warmfleet.core.errors import ModelError, UnavailableError
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import wait_until

OLD = FleetSpec("old", "bfloat16+fp8", "none", 16, 1, 64)
NEW = dataclasses.replace(OLD, model_fingerprint="new")


class Worker:
    def __init__(self, shared, finds):
        self.shared, self.finds, self.settled_on = shared, finds, None

    async def stage_weights(self, model, revision):
        if isinstance(self.finds, Exception):
            raise self.finds
        return [(self.finds, "commit")] if self.finds else []

    async def settle_weights(self):
        self.settled_on = self.shared.spec.weights_version


def updating(*found, gateways=(), can_record=True):
    shared = Shared(FleetPlan(FleetOptions(model="base", drain_timeout=0), 1, 0), None, spec=OLD)
    workers = [Worker(shared, each) for each in found]

    async def record(spec, updated):
        assert shared.spec == OLD and (spec.num_updates, updated.model) == (1, "next")
        if not can_record:
            raise UnavailableError("not recorded")

    updater = WeightUpdater(shared, lambda: workers, lambda: gateways, PinKeeper(dict), record)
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


@pytest.mark.parametrize(
    ("found", "gateways", "words"),
    [
        ((NEW, ModelError("truncated")), "", "truncated"),
        ((UnavailableError("died"), NEW), "", "died"),
        ((NEW, OLD), "", "the same weights"),
        ((None, None), "", "No worker is up"),
        ((NEW, NEW), "a", "still running"),
        ((NEW, NEW), "", "not recorded"),
    ],
)
async def test_a_failure_leaves_the_old_version_and_holds_nothing(found, gateways, words):
    updater, shared, workers = updating(
        *found, gateways=gateways, can_record=words != "not recorded"
    )
    with pytest.raises((ModelError, UnavailableError), match=words):
        await updater.update("next", None)
    assert (shared.spec, shared.engine_options.model, updater.hold) == (OLD, "base", 0)
    assert [worker.settled_on for worker in workers] == ["0-old"] * 2


def test_weights_with_one_fingerprint_share_blocks_only_if_all_of_them_were_read():
    again = dataclasses.replace(OLD, num_updates=1)
    assert again.digest() != OLD.digest()
    whole = [dataclasses.replace(spec, arithmetic_digest="all") for spec in (OLD, again)]
    assert whole[0].digest() == whole[1].digest()
