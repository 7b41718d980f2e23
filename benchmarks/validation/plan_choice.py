"""How near `plan`'s first choice is to the best of all candidates, as measured on this machine.

Prints its section of docs/validation.md, and puts it there with --write. It needs `steplab
calibrate`, two quiet cores and about three minutes. Workloads as arguments choose among the three.
"""

import itertools
import os
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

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

PAGE = Path(__file__).resolve().parents[2] / "docs" / "validation.md"
START, END = "<!-- plan_choice.py -->", "<!-- end of plan_choice.py -->"
MODELS = {  # arguments, global batch, and the micro-batches: every divisor, but for DLRM
    "resnet18": ({"image_size": 96}, 8, None),
    "ElectraForCausalLM": ({"layers": 4, "seq_len": 64}, 4, None),
    "DLRM_DDP": ({"max_rows": 20_000}, 4096, [1024, 2048]),
}
SECONDS, FEWEST_ROUNDS = 10, 6
HEAD = """## The plan's first choice

`python benchmarks/validation/plan_choice.py --write` plans for two cores, then measures what was
ranked and every split and micro-batch that the search passed over. All candidates of a model take
turns step by step, and the last column is the typical ratio within a round. DLRM is held to
micro-batches of 1,024 and 2,048. The aim is a first choice within 5% of the best.
"""


def candidates(name, ranking, total, batches):
    """All that the plan ranked, then the splits and sizes that its search passed over."""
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
    """Each one's steps. All stay in memory and take turns, forwards and then backwards."""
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


def section(name, launcher):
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
    yield (
        f"**{name}** ({given}; global batch {total}; {len(chosen)} rounds): the first choice takes "
        f"{loss.value - 1:.1%} longer than the best measured"
        + (
            f" ({loss.low - 1:+.1%} to {loss.high - 1:+.1%})."
            if loss.value > 1
            else ": it is the best."
        )
    )
    yield "\n| Candidate | Place | Predicted ms | Measured ms | Over the first choice |"
    yield "|---|--:|--:|--:|--:|"
    for title in order:
        found = predicted.get(title)
        ranked = f"{found.place} | {found.step_ms:.1f}" if found else "passed over | "
        measured = statistics.median(steps[title]) * 1000
        yield f"| {title} | {ranked} | {measured:.1f} | {over[title].value - 1:+.1%} |"
    yield from (f"| {title} | | | {reason} | |" for title, reason in failed.items())
    yield ""


def main():
    lines = [HEAD]
    print(HEAD, flush=True)
    with Launcher() as launcher:
        for name in [word for word in sys.argv[1:] if word in MODELS] or MODELS:
            lines += (own := list(section(name, launcher)))
            print(*own, sep="\n", flush=True)
    text = "\n".join(lines)
    if "--write" in sys.argv:
        before, _, rest = PAGE.read_text("utf-8").partition(START)
        PAGE.write_text(f"{before}{START}\n{text}{END}{rest.partition(END)[2]}", "utf-8")


if __name__ == "__main__":
    main()
