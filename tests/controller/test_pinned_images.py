"""A pin keeps its images' files, so that it can be computed again."""

from dataclasses import replace

import numpy as np
import pytest

from support.engines import make_submission, with_images
from support.fake_runner import PLACEHOLDER, fake_image
from support.key_values import DictKeyValues
from warmfleet.controller.supervisor import pin_prompts
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.controller.supervisor.pin_prompts import PinBudget, PinRecord, PromptRecord
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.channels import Credentials

SPEC = FleetSpec("model", "float32", "none", 16, 1, 4096)
TOKENS = np.full(40, PLACEHOLDER, np.int32)


def pin_of(seed, tenant="a"):
    image = replace(fake_image(0, 40, seed), grid=(5, 8))
    return PinRecord(tenant, f"pin_{seed}", seed, (PromptRecord(TOKENS, "", "", (image,)),))


async def test_a_new_supervisor_hashes_a_stored_image_as_a_gateway_would():
    stored = DictKeyValues()
    old, new = (DesiredState(FleetRecord(Credentials.create(), 1), stored.archive()) for _ in "ab")
    await old.resume()
    await old.write_pin(pin_of(1))
    ((prompt,),) = (pin.prompts for pin in (await new.resume()).pins)
    images = pin_of(1).prompts[0].images
    submission = prompt.submission("a", SPEC, "")
    assert submission.images == images
    expected = with_images(make_submission(SPEC, TOKENS), images, SPEC, "a")
    np.testing.assert_array_equal(submission.hashes, expected.hashes)
    assert prompt.identity("a") != pin_of(2).prompts[0].identity("a")


def test_pinned_files_are_bounded_for_each_tenant(monkeypatch):
    monkeypatch.setattr(pin_prompts, "MAX_PINNED_IMAGE_BYTES", 200)
    budget = PinBudget()
    budget.add(pin_of(1))
    budget.check(pin_of(2, "b"))
    with pytest.raises(InvalidRequestError, match="pinned images"):
        budget.check(pin_of(2))
    budget.remove(pin_of(1))
    budget.check(pin_of(2))
