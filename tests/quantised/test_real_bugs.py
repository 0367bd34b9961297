"""The models of published bugs that the benchmark reports on."""

import pytest
from quantised import BUGS

import lastbit


@pytest.mark.parametrize("name", BUGS)
def test_the_bug_fails_and_its_repair_passes(name):
    bug, inputs = BUGS[name], BUGS[name].inputs()
    assert lastbit.check(bug.faulty, bug.reference, inputs).verdict in ("wrong", "lossy")
    assert lastbit.check(bug.repaired, bug.reference, inputs).passed
