"""Proposes positions where the level may have shifted, by seeded binary segmentation.

Overlapping intervals of every scale each propose their best split. This finds a short level between
two long ones, which splitting the whole series would miss, and it costs n log n.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from steplab.track.changes.detection.noise import MIN_LEVEL_LENGTH, Floats, Noise

_CANDIDATE_SCORE = 10.0
"""The squared z-score that makes a split a candidate. A step needs much more to be reported."""
_LONGEST = 400


def candidate_edges(values: Floats, noise: Noise) -> list[int]:
    """Sorted segment boundaries, including 0 and the length, at least MIN_LEVEL_LENGTH apart."""
    edges = [0, len(values)]
    for _, start, split, end in sorted(_proposals(values, noise), reverse=True):
        place = bisect_right(edges, start)
        if edges[place] >= end:
            edges.insert(place, split)
    return edges


def _proposals(values: Floats, noise: Noise) -> Iterator[tuple[float, int, int, int]]:
    """The score, start, best split and end of each interval that scores high enough."""
    count, autocorrelation = len(values), noise.autocorrelation
    sums = np.concatenate([[0.0], np.cumsum(values)])
    longest = min(count, _LONGEST)
    for width in {min(MIN_LEVEL_LENGTH << scale, longest) for scale in range(1, 9)}:
        stride = max(1, width // 4)
        starts = np.minimum(np.arange(0, count - width + stride, stride), count - width)
        left = np.arange(MIN_LEVEL_LENGTH, width - MIN_LEVEL_LENGTH + 1)
        first, last = sums[starts, None], sums[starts + width, None]
        excess = sums[starts[:, None] + left] - first - (last - first) * (left / width)
        weight = left * (width - left) / width
        # Autocorrelation inflates the variance of a mean, and less so for a short segment.
        inflation = np.minimum((1 + autocorrelation) / (1 - autocorrelation), weight)
        gains = excess**2 / (weight * noise.variance * inflation)
        best = gains.max(axis=1)
        for row in np.flatnonzero(best > _CANDIDATE_SCORE):
            start = int(starts[row])
            yield (
                float(best[row]),
                start,
                start + MIN_LEVEL_LENGTH + int(gains[row].argmax()),
                start + width,
            )
