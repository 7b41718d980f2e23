"""What a calibration found, as tables."""

from collections.abc import Iterator

from rich.text import Text

from steplab.sim.hardware.processor import CpuProfile
from steplab.sim.hardware.profile import HardwareProfile
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import figure, memory, plural


def lines(profile: HardwareProfile, width: int) -> Iterator[Text]:
    sheet = profile.datasheet
    units = plural(sheet.multiprocessors, "core" if profile.processor else "multiprocessor")
    yield paragraph(f"{profile.name}: {units}, {memory(profile.memory_bytes / 1e6)}", width, "bold")
    yield from _of_cpu(profile.processor, width) if profile.processor else _of_gpu(profile, width)
    if profile.links.lines:
        yield Text()
        yield from _of_links(profile, width)


def _of_cpu(processor: CpuProfile, width: int) -> Iterator[Text]:
    rates = list(processor.rates.values())
    slowdowns = [max(each.slowdown.items(), default=(1, 1.0)) for each in rates]
    columns = [
        Column("GFLOP/s", [figure(each.gflops) for each in rates]),
        Column("GB/s", [figure(each.gbps) for each in rates]),
        Column("new pages GB/s", [figure(each.fresh_gbps) for each in rates]),
        Column("host µs/op", [figure(each.pass_call_us) for each in rates]),
        Column("operators", [f"{sum(map(len, each.samples.values())):,}" for each in rates]),
        Column("slowdown", [f"{by:.2f}× with {n} ranks" if n > 1 else "" for n, by in slowdowns]),
    ]
    return table([Column("threads", list(map(str, processor.rates)))], columns, width)


def _of_gpu(profile: HardwareProfile, width: int) -> Iterator[Text]:
    bases = Column("fitted to", [part.basis for part in profile.parts.values()], left=True)
    return table([Column("kernels", list(profile.parts), left=True)], [bases], width)


def _of_links(profile: HardwareProfile, width: int) -> Iterator[Text]:
    links = profile.links.lines
    rows = [(kind, ranks, found) for kind in links for ranks, found in sorted(links[kind].items())]
    columns = [
        Column("ranks", [str(ranks) for _, ranks, _ in rows]),
        Column("latency µs", [figure(min(line.us for line in found)) for *_, found in rows]),
        Column("GB/s", [figure(max(line.gbps for line in found)) for *_, found in rows]),
    ]
    return table([Column("transfer", [kind for kind, *_ in rows], left=True)], columns, width)
