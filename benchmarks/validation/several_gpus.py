"""Scores predictions against public timings of steps on several GPUs.

With --write it also updates docs/validation.md, its CSV files and the error range.
"""

import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))

import several_steps as steps
from results import Output, mean, percent, signed, table

_VTRAIN = "hidden layers dp pp micro_batch global_batch"
_TIMES = "measured_ms predicted_ms error_percent"


def errors(rows):
    return [row.error for row in rows]


def with_times(rows):
    return [[*r.label, f"{r.measured:.0f}", f"{r.predicted:.0f}", percent(r.error)] for r in rows]


def vtrain_bias(rows):
    groups = defaultdict(list)
    for row in rows:
        hidden, _, _, pp, batch, _ = row.label
        groups[hidden, batch, pp].append(row.error)
    cells = []
    for hidden, batch in sorted({key[:2] for key in groups}):
        found = (groups.get((hidden, batch, pp), []) for pp in (1, 2, 4))
        biases = [f"{signed(sum(own) / len(own))} ({len(own)})" if own else "" for own in found]
        cells.append([hidden, batch, *biases])
    return table(["Hidden size", "Micro-batch", "pp 1", "pp 2", "pp 4"], cells)


def main(output):
    neusight, bert = list(steps.neusight()), list(steps.bert_scaling())
    node = list(steps.vtrain("single_node.csv", "a100-sxm-40"))
    nodes = list(steps.vtrain("multi_node.csv", "a100-sxm-80"))
    basis = "{} Megatron steps on 2 to 256 GPUs"
    output.error_range("several", errors(neusight + node + nodes), basis)
    output.cases("neusight_four_gpus", f"gpu split global_batch {_TIMES}", with_times(neusight))
    output.cases("vtrain_several_nodes", f"{_VTRAIN} {_TIMES}", with_times(nodes))
    rows = [[*row.label, percent(row.error)] for row in sorted(node)]
    output.cases("vtrain_one_node", f"{_VTRAIN} error_percent", rows)
    rows = [[*row.label, f"{row.measured:.2f}", percent(row.error)] for row in bert]
    header = "table precision seq_len batch from_gpus to_gpus measured_ratio error_percent"
    output.cases("bert_scaling", header, rows)

    sets = {
        "NeuSight, 4 GPUs": neusight,
        "vTrain, one node": node,
        "vTrain, 8 to 32 nodes": nodes,
        "NVIDIA's BERT, ratios of throughput": bert,
    }
    cells = [
        [name, len(rows), mean(errors(rows)), signed(max(errors(rows), key=abs))]
        for name, rows in sets.items()
    ]
    linear = mean([row.label[5] / row.label[4] / row.measured - 1 for row in bert])
    cells.append(["The same ratios, if perfect scaling is assumed", len(bert), linear, ""])
    output.summary("several GPUs", table(["Steps", "Cases", "Mean error", "Worst"], cells))
    output.summary("vtrain", vtrain_bias(node))


if __name__ == "__main__":
    main(Output("--write" in sys.argv))
