import numpy as np

from warmfleet.models.lora_norms import NormWeight, norm_origin


def stored():
    return NormWeight.of("model.norm.weight", np.array([1, 2], np.float32))


def test_arithmetic_with_numbers_is_repeated_on_other_values():
    weight = 6 / (1 + stored()) - 1
    assert weight.tolist() == [2, 1]
    assert norm_origin(weight).derive(np.array([0, 5])).tolist() == [5, 0]


def test_anything_else_leaves_no_origin_that_could_mislead():
    in_place = stored()
    in_place += 1
    assert in_place.tolist() == [2, 3]
    for weight in (in_place, stored()[::-1], stored() * stored(), stored() + np.ones(2)):
        assert norm_origin(weight) is None
