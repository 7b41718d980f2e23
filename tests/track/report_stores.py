"""Small stores for the report's tests, written as an importer writes them."""

import random
from datetime import UTC, datetime, timedelta

from steplab.check.result import CheckResult
from steplab.core.environment import Environment, Git, Hardware
from steplab.core.setup import Setup
from steplab.store.store import Store
from steplab.trace.profile.result import ProfileResult
from steplab.trace.result import TraceDigest
from steplab.track.nightly.result import NightlyResult

HOSTILE = "@team #12 a|b `x` </script><!--<img src=x onerror=alert(1)> $\\frac{ [l](u) 模型"
FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC)
NIGHTS, SLOWED_FROM, DOWN = 40, 34, (10, 11, 12)


def environment(day=0, cpu="Test CPU", gpus=()):
    return Environment(
        host="test",
        platform="Linux",
        hardware=Hardware(cpu=cpu, cores=4, cpus=4, memory_mb=16_000, gpus=list(gpus)),
        versions={"torch": "2.1" if day < SLOWED_FROM else "2.2"},
        flags={},
        git=Git(commit=f"{day:08x}" * 5, dirty=False),
    )


def setup(**keys):
    return Setup(**{"device": "cpu", "batch": 8, "accum": 1, "threads": 1} | keys)


def add(folder, command, results, day=0, night=None, **machine):
    with Store(folder / "steplab-results", create=True) as store:
        started = FIRST_DAY + timedelta(days=day)
        place = environment(day, **machine)
        return store.add_run(results, place, started, command=command, night=night)


def profile(workload, operators_us, **keys):
    digest = TraceDigest(
        step_us=sum(operators_us.values()),
        steps=3,
        cpu_only=True,
        idle_us={},
        operators_us=operators_us,
        kernels_us={},
        phases_us={},
    )
    return ProfileResult(workload=workload, setup=setup(**keys), status="ok", digest=digest)


def passing(workload, step_ms, eager_ms):
    case = {"workload": workload, "setup": setup(compile="inductor"), "status": "ok"}
    half = eager_ms / 4
    return NightlyResult(
        **case,
        suite="timm",
        checked=True,
        step_ms=step_ms,
        speedup=eager_ms / step_ms,
        peak_memory_mb=500,
        check=CheckResult(**case, resolution=5e-5),
        profile=profile(workload, {"aten::mm": 1000 * half, "aten::gelu": 1000 * (step_ms - half)}),
    )


def failing(workload, reason):
    case = {"workload": workload, "setup": setup(compile="inductor")}
    return NightlyResult(**case, suite="timm", status="error", reason=reason, detail=reason)


def write_nights(folder):
    """`slowed` loses 20%, `patchy` misses nights, and HOSTILE fails on the last."""
    rng = random.Random(1)
    for day in (day for day in range(NIGHTS) if day not in DOWN):
        noise = [rng.gauss(1, 0.003) for _ in range(3)]
        results = [
            passing("slowed", (120 if day >= SLOWED_FROM else 100) * noise[0], 200),
            passing("steady", 0.9 * noise[1], 1.8),
            failing(HOSTILE, f"{HOSTILE}\n\n# @all")
            if day == NIGHTS - 1
            else passing(HOSTILE, 9, 18),
        ]
        results += [passing("patchy", 12_000 * noise[2], 24_000)] * (day not in (20, 21, 23))
        add(folder, "nightly", results, day)
