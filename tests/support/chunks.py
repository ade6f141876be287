"""Cuts a stream at arbitrary places, as pipes do."""

from itertools import pairwise

from hypothesis import strategies

cuts = strategies.lists(strategies.integers(0, 400))


def pieces(data, cuts):
    return [piece for start, end in pairwise([0, *sorted(cuts), None]) if (piece := data[start:end])]
