"""A program written against a release keeps working."""

from surface import released, surface


def test_nothing_that_was_released_is_gone():
    assert len(released()) > 1000
    assert sorted(released() - surface()) == []
