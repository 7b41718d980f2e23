"""How much slower `plan`'s first choice is than the fastest setup, as measured on this machine.

With --write it also updates docs/validation.md and its CSV file. It needs `steplab calibrate`, two
idle cores and about three minutes. Name workloads as arguments to run only some of the three.
"""

import itertools
import os
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from results import Output, table

import steplab
from steplab.bench.command import BENCH
from steplab.bench.timed_case import TimedCase
from steplab.core import stats
from steplab.core.case import Case
from steplab.core.controls import Controls
from steplab.core.errors import CaseFailed
from steplab.core.sharders import SHARDERS
from steplab.predict.plan.result import PlanResult
from steplab.predict.plan.tables import label
from steplab.run.command import TaskWorkers
from steplab.run.processes.launcher import Launcher
from steplab.zoo import catalogue

MODELS = {  # arguments, global batch, and the micro-batches: every divisor, but for DLRM
    "resnet18": ({"image_size": 96}, 8, None),
    "ElectraForCausalLM": ({"layers": 4, "seq_len": 64}, 4, None),
    "DLRM_DDP": ({"max_rows": 20_000}, 4096, [1024, 2048]),
}
SECONDS, FEWEST_ROUNDS = 10, 6


def candidates(name, ranking, total, batches):
    """The setups that the plan ranked, then the splits and sizes that its search skipped."""
    setups = {label(result): result.setup for result in ranking.results}
    sharded = catalogue.has_sharders(name)
    splits = [{"dp": 2, "sharder": each} for each in SHARDERS] if sharded else [{"dp": 2}]
    splits += [] if sharded else [{"dp": 2, "shard": "fsdp"}, {"pp": 2, "schedule": "1f1b"}]
    for keys, batch in itertools.product(splits, batches or range(1, total + 1)):
        if not total % (batch * keys.get("dp", 1)):
            setup = steplab.Setup.read(keys | {"global_batch": total})
            setup = setup.resolve(usual_batch=batch, device="cpu", cores=2)
            setups.setdefault(label(PlanResult(workload=name, setup=setup, status="ok")), setup)
    return setups


def alternate(name, arg, setups, launcher):
    """Each setup's step times. All stay in memory and alternate, one step each in a round."""
    workers = TaskWorkers(launcher, BENCH.job, Controls(warmup=2), {}, Path(os.devnull))
    launcher.warm([BENCH.job.partition(":")[0], "torch._dynamo", *catalogue.modules_for(name)])
    sides, failed = {}, {}
    with ExitStack() as stack:
        for title, setup in setups.items():
            print(f"starting {name}: {title}", file=sys.stderr)
            try:
                side = TimedCase(Case(workload=name, arg=arg, setup=setup), workers)
                stack.enter_context(side.running()).pause()
                sides[title] = side
            except CaseFailed as failure:
                failed[title] = f"{failure.status}: {failure.reason}"
        order, end = list(sides.values()), time.monotonic() + SECONDS
        while len(order[0].samples.steps) < FEWEST_ROUNDS or time.monotonic() < end:
            for side in order:
                side.sample(1)
                side.pause()
            order.reverse()
    return {title: side.samples.steps for title, side in sides.items()}, failed


def measure(name, launcher):
    """The row of the summary table for one workload, and a row for each of its setups."""
    arg, total, batches = MODELS[name]
    ranking = steplab.plan(
        name, arg=arg, devices=2, global_batch=total, batch=batches, device="cpu", store=None
    )
    predicted = {label(result): result for result in ranking.results}
    steps, failed = alternate(name, arg, candidates(name, ranking, total, batches), launcher)
    chosen = steps[label(ranking.best)]
    over = {title: stats.ratio(own, chosen) for title, own in steps.items()}
    order = sorted(over, key=lambda title: over[title].value)
    loss = stats.ratio(chosen, steps[order[0]])
    given = ", ".join(f"{key} {value}" for key, value in arg.items())
    interval = f" ({loss.low - 1:+.1%} to {loss.high - 1:+.1%})" if loss.value > 1 else ""
    slower = f"{loss.value - 1:.1%}{interval}".replace("-", "−")
    rows = []
    for title in order:
        found = predicted.get(title)
        ranked = [found.place, f"{found.step_ms:.1f}"] if found else ["", ""]
        times = [
            f"{statistics.median(steps[title]) * 1000:.1f}",
            f"{100 * over[title].value - 100:.1f}",
        ]
        rows.append([name, title, *ranked, *times, ""])
    rows += [[name, title, "", "", "", "", reason] for title, reason in failed.items()]
    return [f"`{name}` ({given})", total, len(order), len(chosen), slower], rows


def main():
    names = [word for word in sys.argv[1:] if word in MODELS] or MODELS
    with Launcher() as launcher:
        found = [measure(name, launcher) for name in names]
    output = Output("--write" in sys.argv)
    columns = "workload setup place predicted_ms measured_ms slower_than_first_percent failure"
    output.cases("plan", columns, [row for _, rows in found for row in rows])
    header = ["Workload", "Global batch", "Setups", "Rounds", "First choice is slower by"]
    output.summary("plan", table(header, [summary for summary, _ in found]))


if __name__ == "__main__":
    main()
