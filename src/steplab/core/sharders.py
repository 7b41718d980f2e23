"""Ways to give each of a model's embedding tables to one rank."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from steplab.core.errors import unknown

SHARDERS = ("round-robin", "contiguous", "random", "greedy-bytes", "greedy-lookups")
"""The values of the setup key `sharder`. The first is the default."""


class EmbeddingTable(NamedTuple):
    rows: int
    width: int
    lookups: int
    """The pooling factor: how many rows one sample reads."""


def place_tables(
    sharder: str, tables: Sequence[EmbeddingTable], ranks: int, seed: int = 0
) -> list[int]:
    """The rank of each table. A rank may get none."""
    match sharder:
        case "round-robin":
            return [index % ranks for index in range(len(tables))]
        case "contiguous":
            each, spare = divmod(len(tables), ranks)
            return [rank for rank in range(ranks) for _ in range(each + (rank < spare))]
        case "random":
            rng = random.Random(seed)
            return [rng.randrange(ranks) for _ in tables]
        case "greedy-bytes":
            return _greedy([table.rows * table.width for table in tables], ranks)
        case "greedy-lookups":
            return _greedy([table.width * table.lookups for table in tables], ranks)
    raise unknown("sharder", sharder, SHARDERS)


def _greedy(costs: Sequence[int], ranks: int) -> list[int]:
    """Assigns the tables from the costliest down, each to the rank with the least load so far."""
    loads, places = [0] * ranks, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        places[index] = loads.index(min(loads))
        loads[places[index]] += costs[index]
    return places
