"""steplab's layouts against hand-written loops on torch's own parts, alternating step by step.

Run it with `torchrun --standalone --nproc-per-node 2 layouts.py [LAYOUT…]`. hsdp needs 4 ranks.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers
from common import HERE, show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import steplab
from steplab.core import stats

sys.path.append(str(HERE.parent / "tests/train/layouts"))
import sharding_measures as measures

RANKS, ROUNDS = int(os.environ["WORLD_SIZE"]), int(os.environ.get("ROUNDS", 30))
WIDTH = int(os.environ.get("WIDTH", 2048 if torch.cuda.is_available() else 256))
BATCH, ACCUM, LENGTH, WORDS = 2, 2, WIDTH // 2, WIDTH
MAX_RATIO, MAX_EXTRA_BYTES = 1.03, 0.1
LAYOUTS = {
    "ddp": {"dp": RANKS},
    "zero1": {"dp": RANKS, "shard": "zero1"},
    "zero2": {"dp": RANKS, "shard": "zero2"},
    "fsdp": {"dp": RANKS, "shard": "fsdp"},
    "hsdp": {"dp": RANKS, "shard": "hsdp", "shard_size": RANKS // 2},
    "tp": {"tp": RANKS, "sequence_parallel": False},
}
COLUMNS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
)
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def llama():
    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=6,
        num_attention_heads=8,
        vocab_size=WORDS,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def loss(model, ids):
    return model(ids, labels=ids).loss


def adamw(parameters):
    # The foreach kernels refuse the mixture of tensors and DTensors that the stock styles leave.
    return torch.optim.AdamW(parameters, lr=1e-4, foreach=False)


def stock_step(trainer, micro_batches):
    setup, device = trainer.setup, trainer.device
    torch.manual_seed(setup.seed)
    model = llama().to(device)
    if setup.tp > 1:
        mesh = init_device_mesh(device.type, (RANKS,))
        for layer in model.model.layers:
            plan = {name: ColwiseParallel() for name in COLUMNS}
            parallelize_module(layer, mesh, plan | {name: RowwiseParallel() for name in ROWS})
    else:
        layers = model.model.layers
        measures.fully_shard_by_hand(model, layers, setup.shard, device.type, setup.shard_size)
    return measures.loop_by_hand(model, adamw(model.parameters()), loss, micro_batches, setup.dp)


def timed(step, device) -> float:
    """The slowest rank's time."""
    dist.barrier()
    start = time.perf_counter()
    step().item()
    if device.type == "cuda":
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - start, device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def report(name: str, figure: str, met: bool) -> None:
    if dist.get_rank() == 0:
        show(name, figure, met)


def compare_steps(name: str, steps, device) -> None:
    times: list[list[float]] = [[], []]
    for number in range(ROUNDS + 2):
        for which in (0, 1) if number % 2 else (1, 0):
            times[which].append(timed(steps[which], device))
    times = [each[2:] for each in times]
    ratio = stats.ratio(*times)
    ours, theirs = (statistics.median(each) * 1e3 for each in times)
    figure = (
        f"{ratio.value:.3f}× ({ratio.low:.3f} to {ratio.high:.3f}); {ours:.0f} / {theirs:.0f} ms"
    )
    report(f"{name}, time, steplab / stock", figure, ratio.value <= MAX_RATIO)
    counts = [measures.collectives_of(step) for step in steps]
    totals = [sum(each.values()) for each in counts]
    figure = f"{totals[0]} / {totals[1]}; {counts[0]} / {counts[1]}"
    report(f"{name}, collectives a step, steplab / stock", figure, totals[0] <= totals[1])


def compare(name: str) -> None:
    workload = steplab.Workload(llama, lambda n: torch.randint(WORDS, (n, LENGTH)), loss, adamw)
    trainer = steplab.Trainer(workload, batch=BATCH, accum=ACCUM, threads=1, **LAYOUTS[name])
    micro_batches = [trainer.place(workload.batch(BATCH)) for _ in range(ACCUM)]

    def step():
        return trainer.step(micro_batches=micro_batches)

    step()
    held, expected = measures.held_bytes(trainer), measures.arithmetic(trainer)
    shares = [held[part] / expected[part] for part in held]
    figure = ", ".join(
        f"{part} {held[part] / 1e6:.1f} / {expected[part] / 1e6:.1f}" for part in held
    )
    met = all(abs(share - 1) <= MAX_EXTRA_BYTES for share in shares)
    report(f"{name}, MB on rank 0 / arithmetic", figure, met)
    if trainer.setup.shards_weights or trainer.setup.tp > 1:
        compare_steps(name, [step, stock_step(trainer, micro_batches)], trainer.device)


if __name__ == "__main__":
    for layout in sys.argv[1:] or [name for name in LAYOUTS if name != "hsdp" or RANKS >= 4]:
        compare(layout)
