"""Prints the section of docs/validation.md on steps over several GPUs.

With --write it puts it there, and its error range into src/steplab/sim/hardware/data/errors.json.
"""

import sys
from collections import defaultdict

import single_gpu  # first: it makes the modules in scripts/ importable

# isort: split
import several_steps as steps
from single_gpu import mean, signed, table


def misses(rows):
    return [row.error for row in rows]


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row.label)].append(row)
    return groups


def listed(header, rows):
    cells = [
        [*row.label, f"{row.measured:,.0f}", f"{row.predicted:,.0f}", signed(row.error)]
        for row in rows
    ]
    return table([*header, "Measured ms", "Predicted ms", "Error"], cells)


def vtrain_summary(rows):
    groups = grouped(rows, lambda label: (label[0], label[4], label[3]))
    cells = []
    for hidden, batch in sorted({key[:2] for key in groups}):
        found = (misses(groups.get((hidden, batch, pp), [])) for pp in (1, 2, 4))
        biases = [f"{signed(sum(own) / len(own))} ({len(own)})" if own else "" for own in found]
        cells.append([hidden, batch, *biases])
    return table(["Hidden size", "Micro-batch", "pp 1", "pp 2", "pp 4"], cells)


def vtrain_list(rows):
    groups = grouped(sorted(rows), lambda label: (label[0], label[4], label[2], label[3]))
    cells = [
        [*key, ", ".join(f"{r.label[1]}/{r.label[5]} {signed(r.error)}" for r in groups[key])]
        for key in sorted(groups)
    ]
    return table(["Hidden", "Micro-batch", "dp", "pp", "Layers/global batch, error"], cells)


def bert_list(rows):
    cells = [
        [*key, "; ".join(f"{r.label[5]}: {r.measured:.2f}, {signed(r.error)}" for r in own)]
        for key, own in grouped(rows, lambda label: label[:5]).items()
    ]
    header = [
        "Table",
        "Precision",
        "Tokens",
        "Batch",
        "From GPUs",
        "To GPUs: measured ratio, error",
    ]
    return table(header, cells)


def section():
    neusight, bert = list(steps.neusight()), list(steps.bert_scaling())
    node = list(steps.vtrain("single_node.csv", "a100-sxm-40"))
    nodes = list(steps.vtrain("multi_node.csv", "a100-sxm-80"))
    basis = "{} Megatron steps on 2 to 256 GPUs"
    single_gpu.keep_range("several", misses(neusight + node + nodes), basis)
    sets = {
        "NeuSight's `dp4` and `pp4_1`": neusight,
        "vTrain, one node": node,
        "vTrain, 8 to 32 nodes": nodes,
        "NVIDIA's BERT, ratios of throughput": bert,
    }
    summary = [
        [name, len(rows), f"**{mean(misses(rows))}**", signed(max(misses(rows), key=abs))]
        for name, rows in sets.items()
    ]
    linear = mean([row.label[5] / row.label[4] / row.measured - 1 for row in bert])
    return f"""## Steps on several GPUs

From `python benchmarks/validation/several_gpus.py --write`. No coefficient is fitted to these
rows, though vTrain's were in view while the host's part in recomputation was modelled. The target
is a mean error of at most 15%.

{table(["Data", "Cases", "Mean error", "Worst"], summary)}

These runs used Megatron-LM or NVIDIA's own code, not steplab's Trainer. All but BERT's fine-tuning
are predicted with `--allreduce single`, so the overlap of DDP's buckets is hardly tested. No public
step tests FSDP, an all-to-all, or a schedule other than 1F1B.

**NeuSight** ran GPT-2-large in fp32 without an optimizer. `pp4_1` is four equal stages and one
micro-batch.

{listed(["GPU", "Split", "Global batch"], neusight)}

**vTrain** ran GPTs in fp16 with recomputation and 1F1B, predicted here for
`benchmarks/validation/megatron_gpt.py` with equal stages and the shared host overheads. The data
do not name the A100's size; 40 GB is assumed on one node and 80 GB on many, with the 800 Gb/s a
node that vTrain's simulator assumes. Each cell is the mean signed error, and the number of rows:

{vtrain_summary(node)}

Two biases show. Where the device sets the pace, the prediction is too slow, probably as Megatron
fuses more, and passes over its gradients less often than the Trainer. Where the host does, as with
the smallest micro-batches, it is too fast: Megatron runs more Python than the stand-in, on an
unknown host. A pipeline adds to that, since the simulated host works ahead while its stage waits.

{listed(["Hidden", "Layers", "dp", "pp", "Micro-batch", "Global batch"], nodes)}

<details><summary>Every row on one node</summary>

{vtrain_list(node)}

</details>

**NVIDIA's BERT-large** is tuned far beyond eager PyTorch, so only ratios are scored: a run's
throughput over that of its series on the fewest GPUs. They are predicted for `bert_pretraining`
with fused AdamW in place of fused LAMB. This is a weak test: assuming perfect scaling is off by
{linear}.

<details><summary>Every ratio</summary>

{bert_list(bert)}

</details>"""


if __name__ == "__main__":
    single_gpu.publish("several_gpus.py", section(), "--write" in sys.argv)
