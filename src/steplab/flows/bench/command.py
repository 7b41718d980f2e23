"""What `bench` does to one task."""

from steplab.flows.bench.alternation import alternate
from steplab.flows.bench.sampling import sample_alone
from steplab.flows.bench.side import Side
from steplab.flows.bench.summary import summarise
from steplab.flows.command import Command, Workers
from steplab.flows.tasks import Task
from steplab.spec.results import BenchResult


def measure(task: Task, workers: Workers) -> BenchResult:
    side = Side(task.case, workers)
    if task.baseline is None:
        sample_alone(side)
        return summarise(side, task.environment)
    return compare(task, side, Side(task.baseline, workers, is_baseline=True))


def compare(task: Task, side: Side, other: Side) -> BenchResult:
    pairs = alternate(side, other)
    result = summarise(side, task.environment, pairs.speedup())
    result.baseline = summarise(other, task.environment, pairs.speedup())
    result.baseline.speedup = result.baseline.speedup_ci = None
    result.alternation, result.median_speedup = pairs.alternation, pairs.median_speedup
    if pairs.alternation == "blocks":
        result.notes.append("both sides did not fit in memory, so they alternated in blocks")
    if len(pairs.sittings) == 1:
        result.notes.append(
            "each side was started only once, and the interval leaves out the per cent or two by "
            "which processes differ"
        )
    if task.case.setup.global_batch != other.case.setup.global_batch:
        result.notes.append(
            "the baseline's step has another number of samples, and the speed-up is per step: "
            "compare samples/s too, or fix --global-batch"
        )
    result.notes += [
        f"the baseline: {note}" for note in result.baseline.notes if note not in result.notes
    ]
    return result


BENCH = Command("bench", "steplab.jobs.bench:Bench", measure, needs_own_cores=True)
