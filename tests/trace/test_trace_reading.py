"""Every form of file that profilers write gives the same columns."""

import gzip
import json
import os
import random
import threading

import pytest
from reading_files import (
    EPOCH_US,
    LAYOUTS,
    document,
    event,
    expected_rows,
    random_events,
    read,
    rows,
)

from steplab.core.errors import InputError
from steplab.trace.events import (
    ABSENT,
    DEVICE_WORK,
    CollectiveInfo,
    EventKind,
    OperatorInputs,
)
from steplab.trace.reading import document as framing
from steplab.trace.reading import read_trace, read_traces, source

EVENTS = random_events(0, 40)
TEXT = document(EVENTS).decode()
SAVED = {
    "bare array": json.dumps(EVENTS).encode(),
    "gzip under a .json name": gzip.compress(TEXT.encode()),
    "two gzip members": gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 without a mark": TEXT.encode("utf-16-be"),
    "Windows line ends": TEXT.replace("\n", "\r\n").encode() + b"\r\n\x1a",
    "blank lines first": b"\n \n" + TEXT.encode(),
    "an empty last event": document([*EVENTS, {}]),
    "numbers in quotes": document(
        [e | {key: str(e[key]) for key in ("pid", "tid", "ts", "dur") if key in e} for e in EVENTS]
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_forms_of_file(tmp_path, form):
    trace = read(tmp_path, SAVED[form])
    assert rows(trace) == expected_rows(EVENTS)
    assert (trace.threads, trace.repairs) == ([("1", "1")], [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_neither_layout_nor_block_size_matters(tmp_path, monkeypatch, layout):
    for seed, size in enumerate([7, 64, 301, 1000, 4096, 2**18]):
        monkeypatch.setattr(source, "BLOCK_BYTES", size)
        events = random_events(seed, 60)
        devices = [{"id": 0, "name": "A"}, {"id": 1, "name": "B"}]
        trace = read(tmp_path, document(events, layout, deviceProperties=devices))
        assert rows(trace) == expected_rows(events)
        assert ([device.name for device in trace.devices], trace.repairs) == (["A", "B"], [])


@pytest.mark.parametrize("whole", [0, 4_203_669_604_595, 2**43 - 600, 2**43, EPOCH_US])
@pytest.mark.parametrize("quote", ["", '"'])
def test_times_are_exact_to_the_nanosecond(tmp_path, whole, quote):
    times = sorted(random.Random(1).sample(range(1000 * whole + 1, 1000 * whole + 500_000), 300))
    text = document([event(ts=f"@{ns // 1000}.{ns % 1000:03}@", dur=0.007) for ns in times])
    trace = read(tmp_path, text.replace(b'"@', quote.encode()).replace(b'@"', quote.encode()))
    assert trace.start.tolist() == times
    assert set(trace.duration) == {7}


def test_rows_are_in_order_and_keep_their_records(tmp_path):
    comms = {"Collective name": "allreduce", "Group size": 64, "In msg nelems": 9, "Seq": 3}
    comms |= {"Process Group Ranks": "[1, 3, ..., 127]", "Process Group Name": "2"}
    comms |= {"Global rank start": 1, "Global rank stride": 2, "dtype": "Float"}
    shapes = {"Input Dims": [[2, 3], [[4], [5]], []], "Input type": ["float", "TensorList", ""]}
    events = [
        event("Event Sync", 130, cat="cuda_sync"),
        event("dropped", 90, -1, **comms),
        event("record_param_comms", 100, 5, **comms),
        event("outer", 100, 50, **shapes, **{"Sequence number": 0, "External id": 8}),
        event("Memcpy HtoD", 120, cat="Memcpy", pid=3, tid="stream 7"),
        event("ProfilerStep#2", 99, 99, cat="Operator", **{"external id": 0}),
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": "main"}},
    ]
    trace = read(tmp_path, document(events, baseTimeNanoseconds=10**18))
    assert (trace.start - 10**18).tolist() == [99_000, 100_000, 100_000, 120_000, 130_000]
    assert list(trace.kind) == [
        EventKind.ANNOTATION,
        *[EventKind.OPERATOR] * 2,
        EventKind.MEMCPY,
        EventKind.SYNC,
    ]
    assert trace.inputs_of(1) == OperatorInputs(
        ((2, 3), ((4,), (5,)), ()), ("float", "TensorList", "")
    )
    assert trace.inputs_of(0) is None
    assert (trace.sequence[1], trace.external_id[1], trace.external_id[0]) == (0, 8, ABSENT)
    ranks = tuple(range(1, 128, 2))
    assert trace.collectives == {2: CollectiveInfo("allreduce", "2", "", 64, ranks, 9, "Float", 3)}
    assert trace.device[3] == 3 and trace.has_shapes


def test_sizes_may_be_floats_or_text(tmp_path):
    shapes = {"Input Dims": [[2.0, "3"], [2.5], [True], [2**63]]}
    trace = read(tmp_path, document([event("aten::mm", 100, 50, **shapes)]))
    assert trace.inputs_of(0).dims == ((2, 3), (), (), ())


def test_integers_beyond_int64_still_join(tmp_path):
    huge = 2**64 + 5
    events = [
        event("cudaLaunchKernel", 1, cat="cuda_runtime", tid=huge, correlation=huge),
        event("k", 2, cat="kernel", correlation=str(huge), device="0x10"),
        event("k", 3, cat="kernel", correlation=huge + 1, device=[]),
    ]
    trace = read(tmp_path, events)
    assert trace.correlation[0] == trace.correlation[1] != trace.correlation[2]
    assert (trace.threads[0], trace.device[1]) == (("1", str(huge)), 16)


def test_begin_and_end_pairs(tmp_path):
    def end(ts, tid=1):
        return {"ph": "E", "pid": 1, "tid": tid, "ts": ts}

    events = [event("outer", 10, ph="B"), event("inner", 12, ph="B")]
    events += [event("other thread", 13, ph="B", tid=2), end(15), end(30), end(19.5, tid=2)]
    trace = read(tmp_path, [*events, end(31), event("never ends", 40, ph="B")])
    assert [row[:3] for row in rows(trace)] == [
        ("outer", 10_000, 20_000),
        ("inner", 12_000, 3_000),
        ("other thread", 13_000, 6_500),
    ]
    assert trace.repairs == ["dropped 2 events with a begin but no end, or an end but no begin"]


@pytest.mark.parametrize(
    ("ts", "dur", "why"),
    [
        (0, 5, "a timestamp of 0"),
        (EPOCH_US, -3, "a negative duration"),
        (EPOCH_US, 2**64 // 1000, "a duration of over a week"),
        (EPOCH_US, 10**40, "a duration of over a week"),
        (2**64 - 1, 5, "a timestamp over a week from the others"),
        (-(10**25), 5, "a timestamp over a week from the others"),
        ("N/A", 5, "no readable timestamp"),
        (None, 5, "no readable timestamp"),
        (EPOCH_US, "soon", "no readable duration"),
        (EPOCH_US, None, "no readable duration"),
    ],
)
def test_impossible_times_are_dropped(tmp_path, ts, dur, why):
    trace = read(tmp_path, [*EVENTS[:9], event("bad", ts, dur, "kernel"), *EVENTS[9:]])
    assert rows(trace) == expected_rows(EVENTS)
    assert trace.repairs == [f"dropped 1 event with {why}"]


def test_a_clock_may_start_at_zero(tmp_path):
    trace = read(tmp_path, [event(ts=0), event(ts=20), event(ts=900)])
    assert (len(trace), trace.repairs) == (3, [])


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "it is empty"),
        (b"step,loss\n1,2\n", "neither JSON nor gzipped JSON"),
        (b'{"loss": [1, 2]}', "no list of traceEvents"),
        (b"[1, 2]", "no list of traceEvents"),
        (b"[" * 10**6, "no list of traceEvents"),
        (b'{"traceEvents": ' + b"[" * 10**6, "without any usable event"),
        (b'{"schema": "1.0.1", "nodes": []}', "execution trace"),
        (b'{"traceEvents": []}', "without any usable event"),
        (gzip.compress(TEXT.encode())[:12], "cut off before its first event"),
        (document([event(cat="v8")]), "not a trace of the PyTorch profiler"),
        (document([event(), event(cat="mtia_runtime")]), "MTIA, which steplab does not model"),
        (document([event(cat="kernel"), event(cat="xpu_runtime")]), "Intel XPU"),
        (TEXT.encode() * 2, "several traces end to end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, data, why):
    with pytest.raises(InputError, match=f"trace.json .*{why}"):
        read(tmp_path, data)


def test_limits_of_size(tmp_path, monkeypatch):
    with (tmp_path / "sparse.json").open("wb") as file:
        file.truncate(source.MAX_UNPACKED_BYTES + 1)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b" " * 2**24) * 1000)
    for name in ("sparse.json", "bomb.gz"):
        with pytest.raises(InputError, match="over the limit of 4 GB unpacked"):
            read_trace(tmp_path / name)
    with pytest.raises(InputError, match="an event or metadata over the limit of 32 MB"):
        read(tmp_path, [event(), event("x" * (framing.MAX_PIECE_BYTES + 2**19))])
    monkeypatch.setattr(source, "MAX_UNPACKED_BYTES", len(TEXT.encode()))
    assert len(read(tmp_path, gzip.compress(TEXT.encode()))) == 40
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path, gzip.compress(TEXT.encode() + b" "))


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(TEXT.encode())])
    writer.start()
    assert [len(trace) for trace in read_traces([pipe], print)] == [40]
    writer.join()


def ranks_and_notes(folder, *more):
    notes = []
    ranks = [(trace.path.name, trace.rank) for trace in read_traces([folder, *more], notes.append)]
    return ranks, [note.replace(f"{folder}/", "") for note in notes]


def test_a_folder(tmp_path):
    for name, rank in [("a10", 1), ("a2", 0), ("b", 1)]:
        info = {"rank": rank, "world_size": 8}
        (tmp_path / name).write_bytes(document(EVENTS, distributedInfo=info))
    for name in ("c", "rank-5.json"):
        (tmp_path / name).write_text(TEXT)
    (tmp_path / "notes.txt").write_text("hello")
    os.mkfifo(tmp_path / "pipe")
    ranks, notes = ranks_and_notes(tmp_path, tmp_path / "a2")
    assert ranks == [("a2", 0), ("a10", 1), ("b", 1), ("c", 2), ("rank-5.json", 5)]
    assert notes == [
        "b and a10 are both rank 1",
        "skipped: notes.txt is not a profiler trace: it is neither JSON nor gzipped JSON",
        "skipped: pipe is not a regular file",
        "c states no rank; it is taken as rank 2",
        "rank-5.json states no rank; it is taken as rank 5",
        "the files cover 4 of the job's 8 ranks",
    ]


def test_a_folder_without_traces_of_its_own(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(InputError, match=r"holds no trace .*notes\.txt is not a profiler trace"):
        ranks_and_notes(tmp_path)
    with pytest.raises(InputError, match="no such file or folder"):
        ranks_and_notes(tmp_path / "absent")
    (tmp_path / "rank3").mkdir()
    (tmp_path / "rank3" / "t.json").write_text(TEXT)
    assert ranks_and_notes(tmp_path)[0] == [("t.json", 3)]


def test_a_cut_off_rank_takes_its_base_time_from_the_others(tmp_path):
    text = document([event(ts=ts) for ts in range(100, 110)], baseTimeNanoseconds=10**18)
    (tmp_path / "rank0.json").write_bytes(text[:-300])
    (tmp_path / "rank1.json").write_bytes(text)
    starts = {trace.rank: trace.start[0] for trace in read_traces([tmp_path], print)}
    assert starts == {0: 10**18 + 100_000, 1: 10**18 + 100_000}


def test_real_files(shared):
    folder = shared / "data" / "traces"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        if (folder / name).stat().st_size > 800_000 and "oldest" not in name:
            continue
        trace = read_trace(folder / name)
        work = trace.of_kind(*DEVICE_WORK)
        assert (work.sum(), trace.repairs) == (expected["gpu_events"], []), name
        if work.any():
            span = trace.end[work].max() - trace.start[work].min()
            assert span == round(expected["span_us"] * 1000), name
