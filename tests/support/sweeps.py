"""Keeps one case of a costly sweep in `make test`, and leaves the rest to `make test-all`."""

import pytest


def sweep(names, cases, quick=0):
    """Works as `pytest.mark.parametrize`, but marks every case slow except number `quick`."""
    cases = list(cases)
    params = [
        pytest.param(
            *([case] if isinstance(names, str) else case),
            marks=() if index == quick % len(cases) else pytest.mark.slow,
        )
        for index, case in enumerate(cases)
    ]
    return pytest.mark.parametrize(names, params)
