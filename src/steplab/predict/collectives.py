"""The time of collectives and messages, within a node and between nodes."""

import math
from bisect import bisect_left

from steplab.sim.hardware.profile import HardwareProfile, LatencyAndBandwidth, TypicalGpu

# Nothing was measured between nodes. These values are typical of NCCL over InfiniBand.
_NETWORK_EFFICIENCY = 0.9
_NETWORK_HOP = 6e-6
_NETWORK_HALF_RATE = 250_000  # the message size at which an adapter reaches half its rate
_LOCAL_HOP = 0.8e-6

Lines = dict[int, list[LatencyAndBandwidth]]


def sent_share(kind: str, ranks: int) -> float:
    """The bytes that each rank sends, divided by the size of the whole buffer."""
    if kind in ("broadcast", "send"):
        return 1.0
    return (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


def fastest(lines: list[LatencyAndBandwidth], sent: float) -> float:
    """The seconds to send these bytes with the fastest protocol. Each line describes one
    protocol."""
    return min(line.us * 1e-6 + sent / (line.gbps * 1e9) for line in lines)


class Network:
    def __init__(self, profile: HardwareProfile, typical: TypicalGpu) -> None:
        self._sheet = sheet = profile.datasheet
        self._gpu = profile.device == "cuda"
        self._lines = {kind: lines for kind, lines in profile.links.lines.items() if lines}
        rate = sheet.link_gbps or sheet.pcie_gbps
        self._plain = {2: [LatencyAndBandwidth(10, 0.7 * rate)]}
        if self._gpu and not self._lines:
            usual = typical.links.get("nvlink" if sheet.link_gbps else "pcie", {})
            self._lines = {kind: _scaled(lines, rate / 100) for kind, lines in usual.items()}

    def seconds(self, kind: str, size: float, ranks: int, nodes: int = 1) -> float:
        if ranks <= 1:
            return 0.0
        if kind == "barrier":
            kind, size = "all_reduce", 4
        nodes = min(nodes, ranks)
        if nodes <= 1:
            return self._within(kind, size * sent_share(kind, ranks), ranks)
        return self._between(kind, size, ranks, nodes)

    def _within(self, kind: str, sent: float, ranks: int) -> float:
        """Within one node. A number of ranks that was not measured is interpolated."""
        if ranks <= 1:
            return 0.0
        # Without timings of its own, a send counts as an all-to-all, and the rest as an all-gather.
        alike = {"send": "all_to_all", "broadcast": "all_gather"}.get(kind, "all_gather")
        choices = (self._lines.get(name) for name in (kind, alike, "all_reduce"))
        by_ranks = next(filter(None, choices), self._plain)
        counts = sorted(by_ranks)
        place = bisect_left(counts, ranks)
        if place == len(counts):
            lines = by_ranks[counts[-1]]
            return fastest(lines, sent) + fastest(lines, 0) * self._more_hops(ranks, counts[-1])
        upper = fastest(by_ranks[counts[place]], sent)
        if place == 0:
            return upper
        below = counts[place - 1]
        share = math.log(ranks / below) / math.log(counts[place] / below)
        return share * upper + (1 - share) * fastest(by_ranks[below], sent)

    def _more_hops(self, ranks: int, measured: int) -> float:
        """NCCL's latency grows by about half with each doubling; Gloo's with the ring's size."""
        if self._gpu:
            return (ranks / measured) ** 0.6 - 1
        return (ranks - 1) / max(measured - 1, 1) - 1

    def _between(self, kind: str, size: float, ranks: int, nodes: int) -> float:
        """Across nodes. Each rank sends its share of the node's data through its own adapter. The
        transfers within a node overlap with that, so the slower of the two decides the time."""
        local = 1 if kind == "send" else math.ceil(ranks / nodes)
        inside = size * sent_share(kind, ranks)
        if kind == "all_reduce":  # a tree over the nodes
            crossing = size * sent_share(kind, nodes) / local
            latency = 2 * math.log2(nodes) * _NETWORK_HOP
        elif kind == "all_to_all":
            crossing, inside = size * (ranks - local) / ranks, size * (local - 1) / ranks
            latency = _NETWORK_HOP + (ranks - local) * _LOCAL_HOP
        else:  # a ring, or with one rank on each node a tree
            crossing = inside / local
            hops = math.log2(nodes) if local == 1 else nodes - 1
            latency = hops * _NETWORK_HOP + (nodes - 1) * (local - 1) * _LOCAL_HOP
        rate = self._sheet.network_gbps * 1e9 * _NETWORK_EFFICIENCY
        ramp = _NETWORK_HALF_RATE * crossing / (crossing + _NETWORK_HALF_RATE / 8)
        start = self._within(kind, 0, max(local, 2))
        return latency + max(start + (crossing + ramp) / rate, self._within(kind, inside, local))


def _scaled(by_ranks: Lines, factor: float) -> Lines:
    return {
        ranks: [LatencyAndBandwidth(line.us, line.gbps * factor) for line in lines]
        for ranks, lines in by_ranks.items()
    }
