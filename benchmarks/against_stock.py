"""steplab's pipeline against torch's own with an equal-layer split, alternating in two ranks.

Run it with `torchrun --standalone --nproc-per-node 2 against_stock.py [MODEL…]`.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from common import show
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import steplab
from steplab.core import stats

BATCH, ACCUM, ROUNDS = 2, 8, 10
WIDTH, LENGTH = 256, 128


def blocks(count: int) -> list[nn.Module]:
    layer = {"dim_feedforward": 4 * WIDTH, "batch_first": True, "dropout": 0.0}
    return [nn.TransformerEncoderLayer(WIDTH, 4, **layer) for _ in range(count)]


def language_model(depth: int, words: int):
    def layers() -> list[nn.Module]:
        first, *middle, last = blocks(depth)
        head = nn.Sequential(last, nn.Linear(WIDTH, words), nn.Flatten(0, 1))
        return [nn.Sequential(nn.Embedding(words, WIDTH), first), *middle, head]

    def batch(n: int):
        return torch.randint(words, (n, LENGTH)), torch.randint(words, (n, LENGTH))

    return layers, batch


def vgg():
    def layers() -> list[nn.Module]:
        """One for each weighted layer, with what follows it."""
        features = torchvision.models.vgg11().features
        head = [nn.Flatten(), nn.Linear(2048, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
        found: list[nn.Sequential] = []
        for module in [*features, *head, nn.Linear(1024, 1000)]:
            if isinstance(module, nn.Conv2d | nn.Linear):
                found.append(nn.Sequential())
            found[-1].append(module)
        return list(found)

    return layers, lambda n: (torch.randn(n, 3, 64, 64), torch.randint(1000, (n,)))


MODELS = {
    "uniform": (language_model(8, 128), 0.97),
    "vocabulary": (language_model(8, 16_000), 1.2),
    "vgg": (vgg(), 1.2),
}


def loss_of(output, labels):
    return F.cross_entropy(output, labels.flatten())


def stock_step(layers, batch):
    parts, rank = layers(), dist.get_rank()
    half = len(parts) // 2
    own = nn.Sequential(*(parts[half:] if rank else parts[:half]))
    optimizer = torch.optim.AdamW(own.parameters())
    schedule = Schedule1F1B(PipelineStage(own, rank, 2, torch.device("cpu")), ACCUM, loss_of)

    def step() -> None:
        optimizer.zero_grad()
        if rank:
            schedule.step(target=batch[1], return_outputs=False)
        else:
            schedule.step(batch[0])
        optimizer.step()

    return step


def timed(step) -> tuple[float, float]:
    """The step's time, and the time that the busier rank computed."""
    dist.barrier()
    wall, busy = time.perf_counter(), time.thread_time()
    step()
    both = torch.tensor([time.perf_counter() - wall, time.thread_time() - busy])
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return both.tolist()


def compare(name: str) -> None:
    (layers, make_batch), target = MODELS[name]
    workload = steplab.Workload(
        model=lambda: nn.Sequential(*layers()),
        batch=make_batch,
        loss=lambda model, batch: loss_of(model(batch[0]), batch[1]),
    )
    trainer = steplab.Trainer(workload, batch=BATCH, accum=ACCUM, pp=2, threads=1)
    batch = make_batch(BATCH * ACCUM)
    steps = [stock_step(layers, batch), lambda: trainer.step(batch)]
    times: list[list[tuple[float, float]]] = [[], []]
    for number in range(ROUNDS + 2):
        for which in (0, 1) if number % 2 else (1, 0):
            times[which].append(timed(steps[which]))
    if dist.get_rank():
        return
    walls, busy = ([[pair[i] for pair in each[2:]] for each in times] for i in (0, 1))
    ratio = stats.ratio(*walls)
    theirs, ours, their_stage, our_stage = (statistics.median(t) * 1e3 for t in (*walls, *busy))
    figure = (
        f"{ratio.value:.2f}× ({ratio.low:.2f} to {ratio.high:.2f}); step {theirs:.0f} / {ours:.0f} "
        f"ms; slowest stage {their_stage:.0f} / {our_stage:.0f} ms; {trainer.plan.schedule}, "
        f"cuts {trainer.plan.cuts}, simulated {trainer.plan.step_ms:.0f} ms"
    )
    show(f"{name}, stock / steplab", figure, ratio.value >= target)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model in sys.argv[1:] or MODELS:
        compare(model)
