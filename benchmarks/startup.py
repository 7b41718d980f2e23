"""What steplab itself costs: twenty trivial cases, and `--help`."""

import sys

from common import HERE, STEPLAB, alternated, show

BUILD = "import torch; model = torch.nn.Linear(8, 8)"
OPTIMIZER = BUILD + "; torch.optim.AdamW(model.parameters())"
batches = ",".join(str(size) for size in range(1, 21))
cases = [STEPLAB, "bench", f"{HERE}/workloads.py:trivial", "--batch", batches, "--steps", "5"]

twenty, model, optimizer, helping, bench_help, importing = alternated(
    [
        cases,
        [sys.executable, "-c", BUILD],
        [sys.executable, "-c", OPTIMIZER],
        [STEPLAB, "--help"],
        [STEPLAB, "bench", "--help"],
        [sys.executable, "-c", "import torch"],
    ],
    rounds=7,
)
for name, ours, theirs, limit in [
    ("twenty cases over a script that builds a model", twenty, model, 2.5),
    ("twenty cases over a script that builds its optimizer too", twenty, optimizer, 2.5),
    ("--help over import torch", helping, importing, 0.3),
    ("bench --help over import torch", bench_help, importing, 0.3),
]:
    show(name, f"{ours:.2f} s / {theirs:.2f} s = {ours / theirs:.2f}", ours / theirs < limit)
