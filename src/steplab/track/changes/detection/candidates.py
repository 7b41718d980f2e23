"""Places where the level may have shifted, by seeded binary segmentation.

Overlapping intervals of every scale each propose their best split. That finds a short level
between two long ones, which splitting the whole series would miss, and costs n log n.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from steplab.track.changes.detection.noise import SHORTEST, Floats, Noise

_WORTH_A_LOOK = 10.0
"""A squared z-score, well below what a shift needs in the end."""
_LONGEST = 400


def candidate_edges(values: Floats, noise: Noise) -> list[int]:
    """In order, from 0 to the length, and at least SHORTEST apart."""
    edges = [0, len(values)]
    for _, start, split, end in sorted(_proposals(values, noise), reverse=True):
        place = bisect_right(edges, start)
        if edges[place] >= end:
            edges.insert(place, split)
    return edges


def _proposals(values: Floats, noise: Noise) -> Iterator[tuple[float, int, int, int]]:
    count, memory = len(values), noise.memory
    sums = np.concatenate([[0.0], np.cumsum(values)])
    longest = min(count, _LONGEST)
    for width in {min(SHORTEST << scale, longest) for scale in range(1, 9)}:
        stride = max(1, width // 4)
        starts = np.minimum(np.arange(0, count - width + stride, stride), count - width)
        left = np.arange(SHORTEST, width - SHORTEST + 1)
        first, last = sums[starts, None], sums[starts + width, None]
        excess = sums[starts[:, None] + left] - first - (last - first) * (left / width)
        weight = left * (width - left) / width
        # The variance of a short mean grows less with memory than that of a long one.
        inflation = np.minimum((1 + memory) / (1 - memory), weight)
        gains = excess**2 / (weight * noise.variance * inflation)
        best = gains.max(axis=1)
        for row in np.flatnonzero(best > _WORTH_A_LOOK):
            start = int(starts[row])
            yield (
                float(best[row]),
                start,
                start + SHORTEST + int(gains[row].argmax()),
                start + width,
            )
