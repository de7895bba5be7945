"""Every family against transformers, in the plain torch that devices are checked against."""

import pytest

from support.families import FAMILIES, family_folder
from support.stepping import assert_scores_like_transformers, random_prompts
from support.torch_runners import plain_runner

PROMPTS = random_prompts(3, 40, 75)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_across_chunks_and_past_its_window(name):
    folder = family_folder(name)
    assert_scores_like_transformers(plain_runner(folder), folder, PROMPTS)
