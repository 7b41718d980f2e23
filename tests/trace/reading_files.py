"""Small traces in the spellings of real writers, and the rows that a reader should find in them."""

import json
import random

from steplab.trace.events import EventKind
from steplab.trace.reading import read_trace

EPOCH_US = 1_712_195_495_505_582
KINDS = {"cpu_op": EventKind.OPERATOR, "cuda_runtime": EventKind.LAUNCH, "kernel": EventKind.KERNEL}
LAYOUTS = {
    "one line": {"separators": (",", ":")},
    "spaced": {},
    "indented": {"indent": 2},
    "sorted": {"indent": "\t", "sort_keys": True},
}
# Valid in a JSON string, and each looks like a place to cut.
TRICKY = ['}, {"ph": "X"}, {"a":', '"traceEvents": [', "}]}", "naïve µ 😀", "ends in \\", "ph"]


def event(name="aten::mm", ts=100, dur=5, cat="cpu_op", ph="X", pid=1, tid=1, **args):
    fields = {"ph": ph, "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
    return fields | {"args": args}


def random_events(seed, count, tricky=True):
    rng = random.Random(seed)
    events = []
    for index in range(count):
        name = rng.choice(TRICKY) if tricky and rng.random() < 0.2 else f"op{index}"
        ts, dur = EPOCH_US + 10 * index, rng.randrange(1000)
        events.append(event(name, ts, dur, rng.choice(list(KINDS)), correlation=index))
        events[-1]["args"]["Input Dims"] = [[index, 2], []]
        if tricky and rng.random() < 0.2:
            events[-1]["args"]["nested"] = [{"name": "a"}, {"name": "b"}, {"ts": [{}, {"c": 1}]}]
        if rng.random() < 0.3:
            events.append({"ph": "s", "id": index, "pid": 1, "tid": 1, "ts": ts, "name": "ac2g"})
    return events


def document(events, layout="indented", **metadata):
    whole = {"schemaVersion": 1, "traceEvents": events, **metadata}
    return json.dumps(whole, ensure_ascii=False, **LAYOUTS[layout]).encode()


def read(folder, data):
    path = folder / "trace.json"
    path.write_bytes(document(data) if isinstance(data, list) else data)
    return read_trace(path)


def rows(trace):
    names = [trace.names[name] for name in trace.name]
    columns = (trace.start, trace.duration, trace.kind, trace.correlation)
    return list(zip(names, *(column.tolist() for column in columns), strict=True))


def expected_rows(events):
    return [
        (e["name"], e["ts"] * 1000, e["dur"] * 1000, KINDS[e["cat"]], e["args"]["correlation"])
        for e in events
        if e["ph"] == "X"
    ]
