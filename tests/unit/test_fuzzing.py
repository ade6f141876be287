"""A short, seeded run of `scripts/fuzz`, and the inputs that longer runs have found."""

import pytest

from tests.fuzz.mutation import finds
from tests.fuzz.targets import TARGETS, Target


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_takes_its_seeds_and_refuses_damage_only_in_its_own_way(name):
    for seed in TARGETS[name].seeds:
        TARGETS[name].parse(seed)
    assert list(finds(TARGETS[name], seed=1, count=500)) == []


def test_a_parser_that_fails_in_another_way_is_found():
    assert "UnicodeDecodeError" in next(finds(Target(bytes.decode, [b"text"], (KeyError,)), 1, 100))[1]
