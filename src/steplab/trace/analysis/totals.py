"""Time by kernel, by operator, and by operator and shape."""

import re
from collections import defaultdict

import numpy as np
from msgspec.structs import replace

from steplab.trace.analysis.activity import Activity
from steplab.trace.analysis.costs import (
    OperatorWork,
    Outputs,
    convolution_outputs,
    cost_of,
    tensor_type,
)
from steplab.trace.analysis.spans import Floats, Ints, Mask, clipped, pick, sums
from steplab.trace.analysis.steps import StepSelection
from steplab.trace.analysis.work import KINDS, MEMORY
from steplab.trace.result import REST, DevicePeaks, KernelTime, OperatorTime

_KERNEL_ROWS = 200
_OPERATOR_ROWS = 300
_SHAPE_ROWS = 100
_SHAPES_COSTED = 3000
_CONVOLUTION_BACKWARD = "^aten::(cudnn_)?convolution_backward$"
_NO_TENSOR_CORES = "sgemm|scudnn|ffma|simt"


class TimeTables:
    """Builds the tables. Of work that crosses an edge of the selection, the part inside counts."""

    def __init__(self, activity: Activity, selection: StepSelection, peaks: DevicePeaks) -> None:
        self.trace, self.host, self.work = activity.trace, activity.host, activity.work
        self.peaks = peaks
        host, work = self.host, self.work
        starts, ends = clipped(work.start, work.end, selection.device)
        self.time = ends - starts
        self.present = (self.time > 0) | _begins_in(work.start, selection.device)
        self.wall = activity.wall_shares(selection.device)
        self.self_time = host.self_times(selection.host)
        self.own_time = self._by_owner(self.time)
        self.called = host.is_operator & (
            _begins_in(host.start, selection.host) | (self.own_time > 0)
        )

    def kernels(self) -> list[KernelTime]:
        if not self.host.has_gpu:
            return []
        work, count = self.work, len(self.trace.names)
        name = self.trace.name[work.row].astype(np.int64)
        calls, total, wall = (sums(name, v, count) for v in (self.present, self.time, self.wall))
        kind = np.zeros(count, np.int64)
        kind[name] = work.kind
        pairs, pair = np.unique(name * len(work.labels) + work.label, return_inverse=True)
        by_time = pairs[np.argsort(sums(pair, self.time, len(pairs)), kind="stable")].tolist()
        launcher = dict(divmod(key, len(work.labels)) for key in by_time)  # the last one stays
        rows = [
            KernelTime(
                name=self.trace.names[i],
                kind=KINDS[kind[i]],
                calls=int(calls[i]),
                total_us=float(total[i]) / 1000,
                wall_us=float(wall[i]) / 1000,
                operator=work.labels[launcher[i]],
            )
            for i in np.flatnonzero(calls).tolist()
        ]
        rows.sort(key=lambda row: (-row.total_us, row.name))
        if rest := rows[_KERNEL_ROWS:]:
            totals = _totals(rest, "calls", "total_us", "wall_us")
            rows[_KERNEL_ROWS:] = [replace(rest[0], name=REST, operator=REST, **totals)]
        return rows

    def operators(self) -> tuple[list[OperatorTime], list[OperatorTime]]:
        """By name, and by name and shape."""
        host, work, count = self.host, self.work, len(self.work.labels)
        ownerless = self.present & (work.owner < 0)
        calls = sums(host.name, self.called, count) + sums(work.label, ownerless, count)
        total, wall = sums(work.label, self.time, count), sums(work.label, self.wall, count)
        self_time = sums(host.name, self.self_time, count)
        shapes = self._shapes()
        parts = defaultdict(list)
        for shape in shapes:
            parts[shape.name].append(shape)
        rows = [
            _with_rates(
                _row(work.labels[i], calls[i], total[i], wall[i], self_time[i]),
                parts[work.labels[i]],
            )
            for i in np.flatnonzero(calls + self_time).tolist()
        ]
        rows.sort(key=lambda row: (-row.total_us, -row.host_us, row.name))
        if rest := rows[_OPERATOR_ROWS:]:
            totals = _totals(rest, "calls", "total_us", "wall_us", "host_us")
            rows[_OPERATOR_ROWS:] = [replace(_row(REST, 0, 0, 0, 0), **totals)]
        return rows, shapes[:_SHAPE_ROWS]

    def _shapes(self) -> list[OperatorTime]:
        host, trace, work = self.host, self.trace, self.work
        chosen = np.flatnonzero((self.own_time > 0) & (trace.inputs[host.row] >= 0))
        rows, sets, outputs = host.row[chosen], self._input_sets(chosen), self._outputs()
        keys = trace.name[rows].astype(np.int64) * len(trace.input_sets) + sets
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)

        def per_shape(values: Floats | Ints) -> list[float]:
            return [float(x) for x in sums(group, values[chosen], len(first))]

        calls = np.bincount(group)
        total, self_time = per_shape(self.own_time), per_shape(self.self_time)
        wall = per_shape(self._by_owner(self.wall))
        # A rate needs all of a call's work, also that of the operators which it calls.
        whole = self._by_owner(work.end - work.start)
        for level in reversed(host.levels):
            np.add.at(whole, host.parent[level], whole[level])
        spent = per_shape(whole)
        copying = per_shape(self._by_owner(self.time * (work.kind == MEMORY)))
        plain_kernel = host.test(_NO_TENSOR_CORES)[trace.name[work.row]]
        plain = per_shape(self._by_owner(self.time * plain_kernel))

        merged: dict[tuple[str, str, str | None], list[OperatorTime]] = defaultdict(list)
        for i in sorted(range(len(first)), key=lambda i: -total[i])[:_SHAPES_COSTED]:
            row = int(rows[first[i]])
            name, inputs = trace.name_of(row), trace.input_sets[sets[first[i]]]
            if not any(inputs.dims):
                continue
            cost = cost_of(name, inputs, outputs)
            if cost.flops is None and trace.flops[row] > 0:
                cost = OperatorWork(float(trace.flops[row]), cost.bytes)
            if host.lacks_kernels:  # the time is only that of the launch, so a rate would be wrong
                cost = OperatorWork()
            shapes, dtype = _shapes_text(inputs.dims), tensor_type(inputs)
            per_second = int(calls[i]) * 1e9 / spent[i]
            flops, moved = (x and x * per_second for x in cost)
            # A copy may cross PCIe, so the memory's peak bandwidth does not apply to it.
            bandwidth = None if copying[i] > total[i] / 2 else self.peaks.bytes_per_s
            merged[name, shapes, dtype].append(
                replace(
                    _row(name, calls[i], total[i], wall[i], self_time[i]),
                    shapes=shapes,
                    dtype=dtype,
                    flops_per_s=flops,
                    bytes_per_s=moved,
                    of_peak_flops=_ratio(flops, self._peak(dtype, plain[i] > total[i] / 2)),
                    of_peak_bytes=_ratio(moved, bandwidth),
                )
            )
        table = [_joined(parts) for parts in merged.values()]
        return sorted(table, key=lambda row: (-row.total_us, row.name, row.shapes))

    def _input_sets(self, chosen: Ints) -> Ints:
        """Each operator's recorded inputs. In old files a convolution's weight-gradient operator
        lacks the weight's shape, so it gets the inputs of the operator that calls it."""
        host = self.host
        sets, above = self.trace.inputs[host.row], host.parent[chosen]
        lacking = host.named("^aten::cudnn_convolution_backward_weight$")[chosen]
        lacking &= pick(host.named(_CONVOLUTION_BACKWARD) & (sets >= 0), above, False)
        return np.where(lacking, pick(sets, above), sets[chosen])

    def _outputs(self) -> Outputs:
        trace = self.trace
        rows = self.host.row[self.host.named(_CONVOLUTION_BACKWARD)]
        calls = set(zip(trace.name[rows].tolist(), trace.inputs[rows].tolist(), strict=True))
        return convolution_outputs(
            (trace.names[name], trace.input_sets[at]) for name, at in calls if at >= 0
        )

    def _peak(self, dtype: str | None, plain: bool) -> float | None:
        rates = self.peaks.flops_per_s
        if dtype == "float":
            return rates.get("fp32" if plain or "tf32" not in rates else "tf32")
        if dtype == "BFloat16" and "bf16" in rates:
            return rates["bf16"]
        return rates.get("half") if dtype in ("Half", "BFloat16") else None

    def _by_owner(self, values: Floats | Ints) -> Floats:
        return sums(self.work.owner + 1, values, len(self.host.row) + 1)[1:]


def _begins_in(starts: Ints, window: tuple[int, int]) -> Mask:
    return (window[0] <= starts) & (starts < window[1])


def _ratio(rate: float | None, peak: float | None) -> float | None:
    return rate / peak if rate and peak else None


def _shapes_text(dims: tuple[object, ...]) -> str:
    text = ", ".join(re.sub(r",?\)", "]", str(d)).replace("(", "[") for d in dims if d)
    return text if len(text) <= 200 else text[:199] + "…"


def _row(name: str, calls: float, total: float, wall: float, self_time: float) -> OperatorTime:
    return OperatorTime(
        name=name,
        calls=int(calls),
        total_us=float(total) / 1000,
        wall_us=float(wall) / 1000,
        host_us=float(self_time) / 1000,
    )


def _totals(rows: list[KernelTime] | list[OperatorTime], *fields: str) -> dict[str, float]:
    return {field: sum(getattr(row, field) for row in rows) for field in fields}


def _joined(parts: list[OperatorTime]) -> OperatorTime:
    """One row for calls that differ only in strides or scalars."""
    if len(parts) == 1:
        return parts[0]
    totals = _totals(parts, "calls", "total_us", "wall_us", "host_us")
    return _with_rates(replace(parts[0], **totals), parts)


def _with_rates(row: OperatorTime, parts: list[OperatorTime]) -> OperatorTime:
    """The parts' rates, weighted by time, where they are known for nearly all of the row's."""
    rates = {}
    for field in ("flops_per_s", "bytes_per_s", "of_peak_flops", "of_peak_bytes"):
        known = [(rate, part.total_us) for part in parts if (rate := getattr(part, field))]
        time = sum(weight for _, weight in known)
        enough = time > 0.9 * row.total_us
        rates[field] = sum(rate * weight for rate, weight in known) / time if enough else None
    return replace(row, **rates)
