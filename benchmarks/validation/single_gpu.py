"""Prints the sections of docs/validation.md on one GPU's steps, on kernels and on collectives.

With --write it puts them there, and the error ranges into src/steplab/sim/hardware/data/errors.json.
"""

# ruff: noqa: E402
import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts"))

import fit_hardware as fit
import msgspec
import neusight_steps as neusight
import numpy as np
import timm_steps as timm
from fit_links import typical_links, usable_collectives
from gpu_timings import AICONFIGURATOR, DATA, kernel_timings, read_csv
from recorded import recorded

from steplab.core.setup import Setup
from steplab.predict.collectives import fastest, sent_share
from steplab.predict.kernels import HardwareCosts, errors, fitting
from steplab.predict.step import simulate_step
from steplab.sim.hardware.datasheet import datasheets
from steplab.sim.hardware.files import from_datasheet, load_profile
from steplab.sim.hardware.profile import ErrorRange, TypicalGpu

PAGE = ROOT / "docs" / "validation.md"
RANGES: dict[str, ErrorRange] = {}


def step_ms(recording, costs, **keys):
    setup = Setup.read(keys | {"batch": recording.batch})
    setup = setup.resolve(usual_batch=recording.batch, device="cuda", cores=1)
    return simulate_step(recording, setup, costs).step_ms


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def signed(error):
    return f"{error:+.0%}".replace("-", "−") if abs(error) >= 0.005 else "0%"


def mean(misses):
    return f"{np.mean(np.abs(misses)):.1%}"


def keep_range(kind, misses, basis):
    """From the 5th to the 95th percentile of measured over predicted, rounded outwards."""
    ratios = 1 / (1 + np.array(misses))
    low, high = (
        np.quantile(ratios, 0.05, method="lower"),
        np.quantile(ratios, 0.95, method="higher"),
    )
    low, high = min(np.floor(low * 100) / 100, 1), max(np.ceil(high * 100) / 100, 1)
    RANGES[kind] = ErrorRange(float(low), float(high), len(misses), basis.format(len(misses)))


def without_chip(name, sheet):
    """Nothing that was timed on any board of this chip enters."""
    left_out = (*fit.relatives(name), *("l40s",) * (name == "l4"))
    return HardwareCosts(from_datasheet(name, sheet), fit.typical_of_kernels(left_out))


def neusight_section():
    groups = defaultdict(list)
    for row in neusight.rows():
        name, sheet = neusight.hardware(row)
        keys = {"mode": neusight.MODES[row["mode"]]}
        measured, recording = float(row["measured_ms"]), neusight.recording(row)
        alone = step_ms(recording, without_chip(name, sheet), **keys)
        timed = name in datasheets() and load_profile(name).parts
        fitted = step_ms(recording, HardwareCosts(load_profile(name)), **keys) if timed else None
        group = ("AMD" if "AMD" in row["gpu"] else "NVIDIA", row["mode"])
        times = (fitted, alone, float(row["neusight_ms"]))
        groups[group].append((name, row, measured, fitted, [t and t / measured - 1 for t in times]))

    main = groups["NVIDIA", "train"]
    fitted, alone, theirs = zip(*(misses for *_, misses in main), strict=True)
    keep_range("fp32", fitted, "{} fp32 transformer steps on 4 GPUs")
    unseen = [each[-1][1] for (_, mode), rows in groups.items() if mode == "train" for each in rows]
    keep_range("datasheet", unseen, "{} fp32 steps on GPUs known by their datasheets alone")
    rows = [
        [name, row["model"], row["batch"], f"{ms:.0f}", f"{ours:.0f}", *map(signed, misses)]
        for name, row, ms, ours, misses in main
    ]
    rows.append(["**mean**", "", "", "", "", f"**{mean(fitted)}**", mean(alone), mean(theirs)])
    header = ["GPU", "Model", "Batch", "Measured ms", "Predicted ms", "Error"]
    return f"""## Training steps on one GPU, in fp32

NeuSight timed the forward and backward passes of BERT-large (512 tokens) and GPT-2-large (1,024),
with eager attention. The profiles are fitted on kernel timings only, and no step of these models
sets a coefficient. "Datasheet" leaves out every timing from that GPU's chip, on whatever board.
The target is a mean error of at most 7%.

{table([*header, "Datasheet", "NeuSight's own"], rows)}

A row is `steplab predict hf:CONFIG --hardware GPU --batch N --mode forward-backward --arg
attention=eager --arg seq_len=N`, with `--arg task=masked-lm` for BERT. The measured steps differ
a little from that: they leave out the loss's forward pass, add to gradients that exist already,
ran an older transformers, and freed the allocator's cache first. Small batches are predicted too
fast on the larger GPUs, which those fixed costs may explain.

The figure is not blind. Two rules were added after studying the misses of these steps, whose mean
is 9.8% without them. Neither takes its size from them: the shared host overheads are scaled to
NeuSight's launch times without a profiler, and a card that its power limit throttles (T4, L4) runs
products faster between other kernels than back to back.

{_other_rows(groups)}"""


def _other_rows(groups):
    rows = []
    for (maker, mode), cases in groups.items():
        by_gpu = defaultdict(list)
        for name, _, _, _, misses in cases:
            by_gpu[name].append(misses)
        for name, misses in by_gpu.items() if (maker, mode) != ("NVIDIA", "train") else ():
            cells = (
                " ".join(map(signed, column)) if column[0] is not None else ""
                for column in zip(*misses, strict=True)
            )
            rows.append([name, {"inf": "inference", "train": "training"}[mode], *cells])
    fitted = [each[-1][0] for each in groups["NVIDIA", "inf"] if each[-1][0] is not None]
    amd = [each[-1][1] for each in groups["AMD", "train"]]
    return f"""NeuSight's other single-GPU rows are further checks. Inference on fitted GPUs
is off by {mean(fitted)} on average, and training on AMD's, from the datasheet, by {mean(amd)}.
Each cell has BERT's batches, then GPT-2's, from small to large.

{table(["GPU", "Step", "Error", "Datasheet", "NeuSight's own"], rows)}"""


def timm_section():
    steps, typical = timm.timm_steps(), fit.typical_of_kernels()
    sheet = datasheets()["rtx3090"]
    unfitted, misses, before = HardwareCosts(from_datasheet("rtx3090", sheet), typical), {}, []
    for family in sorted({step.family for step in steps}):
        others = [step for step in steps if step.family != family]
        device = fit.fit_steps(typical, others)
        costs = HardwareCosts(
            fit.rtx3090_profile(device, len(others)), fit.with_steps(typical, device)
        )
        for step in (step for step in steps if step.family == family):
            recording, ms = step.recording(), step.seconds * 1e3
            misses[step] = step_ms(recording, costs, **timm.KEYS) / ms - 1
            before.append(step_ms(recording, unfitted, **timm.KEYS) / ms - 1)
    keep_range("amp", list(misses.values()), "{} vision steps under AMP on an RTX 3090")
    families = defaultdict(dict)
    for step, miss in misses.items():
        families[step.family][step.model] = miss
    rows = []
    for name, own in families.items():
        least, median, most = map(signed, np.quantile(values := list(own.values()), [0, 0.5, 1]))
        rows.append([name, len(own), mean(values), median, f"{least} to {most}"])
    every = "\n".join(
        f"- **{name}:** " + ", ".join(f"{model} {signed(own[model])}" for model in sorted(own))
        for name, own in families.items()
    )
    unusable = [step for step in timm.sample() if timm.problem(step)]
    left = ", ".join(f"{step.model} ({timm.problem(step)})" for step in unusable) or "none"
    by_family = np.mean([np.mean(np.abs(list(own.values()))) for own in families.values()])
    return f"""## Vision steps on an RTX 3090, under AMP

timm's table has whole steps in fp16 with SGD and NCHW images. Each family is predicted by a profile
fitted on all the other families. The mean error over {len(steps)} models is \
**{mean(list(misses.values()))}**, and {by_family:.1%} with
equal weight for each family; the target is at most 20%. From the datasheet, with no timm step in
any fit, it is {mean(before)}. The table is from torch 1.12, so the models are recorded with timm's
fused attention off (`TIMM_FUSED_ATTN=0`). Of its 390 rows, the 250 fastest are taken, and of the
rest a seeded three from each family.

{table(["Family left out", "Models", "Mean error", "Median", "Range"], rows)}

<details><summary>Every model</summary>

{every}

Rows that cannot be used: {left}.

</details>"""


def sanity_section():
    rows = []
    resnets = [
        ("a100-sxm-80", "resnet50_1*", "tf32", 256, "Throughput - TF32"),
        ("a100-sxm-80", "resnet50_1*", "amp-fp16", 256, "Throughput - mixed precision"),
        ("v100-sxm", "resnet50_2*", "fp32", 112, "Throughput - FP32"),
        ("v100-sxm", "resnet50_2*", "amp-fp16", 256, "Throughput - mixed precision"),
    ]
    for gpu, file, precision, batch, column in resnets:
        stated = float(read_csv(next((DATA / "nvidia").glob(file)))[0][column].split()[0])
        rates = []
        for channels_last in (False, True):
            keys = {"precision": precision, "optimizer": "sgd", "channels_last": channels_last}
            recording = recorded("timm:resnet50", batch=batch, **keys)
            rates.append(1e3 * batch / step_ms(recording, HardwareCosts(load_profile(gpu)), **keys))
        rows.append([gpu, precision, batch, f"{stated:.0f}", *(f"{rate:.0f}" for rate in rates)])
    header = ["GPU", "Precision", "Batch", "NVIDIA's images/s", "Predicted, NCHW", "Channels last"]
    return f"""## Checks without a matching measurement

NVIDIA's ResNet-50 table gives neither batch nor layout, and its code is tuned. It is in no fit.

{table(header, rows)}

No step above is of a decoder in bf16, or uses fused attention. As a rule of thumb, eager training
of a 7B Llama reaches 50 to 60% of an A100's peak and 35 to 50% of an H100's, with communication.
For 8 of its layers on one GPU, with 8 × 2,048 tokens and fused AdamW, the prediction is at the top
of that, or a little over:

{_decoder()}"""


def _decoder():
    gpus, rows = ("a100-sxm-80", "h100-sxm", "h200", "b200", "l40s"), []
    for precision in ("bf16", "amp-bf16"):
        keys = {"precision": precision, "optimizer": "adamw-fused"}
        recording = recorded("simple_gpt", batch=8, arg={"seq_len": 2048, "layers": 8}, **keys)
        rows.append([precision])
        for gpu in gpus:
            seconds = step_ms(recording, HardwareCosts(load_profile(gpu)), **keys) / 1e3
            rows[-1].append(
                f"{recording.model_flops / seconds / datasheets()[gpu].flops('half'):.0%}"
            )
    return table(["Share of the peak", *gpus], rows)


def kernel_section():
    cells = defaultdict(dict)
    for (gpu, part), (_, unseen) in sorted(kernel_timings().items()):
        found, launches = fit.measured(gpu)
        values = {(part, name): value for part in found for name, value in found[part].items()}
        device = fitting.changed(HardwareCosts(fit.bare(gpu), TypicalGpu()).device, values)
        timings = fitting.Timings([([row.kernel], row.seconds) for row in unseen])
        predicted = timings.predict(device)
        predicted += [launches.get(row.operator, 0) for row in unseen]
        cells[gpu][part] = mean(predicted / timings.seconds - 1)
    rows = [[gpu, *(own.get(part, "") for part in fit.FREE)] for gpu, own in cells.items()]
    header = [
        "GPU",
        "Element-wise, norm, softmax",
        "fp32 products",
        "bf16 products",
        "Convolutions",
    ]
    return f"""## Single kernels

The mean error on sampled rows that the fit did not see. A step sums many kernels, so much of this
cancels. The convolutions are all fp32, 3×3 and forward.

{table(header, rows)}"""


def collective_section():
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    rows, every, alone = [], [], []
    for gpu in AICONFIGURATOR:
        timings = usable_collectives(gpu)
        misses = {key: _held_out(*key, sorted(timed)) for key, timed in timings.items()}
        every += [miss for own in misses.values() for miss in own]
        counts = sorted({ranks for _, ranks in timings})
        rows.append([gpu, *(" / ".join(mean(misses[k, n]) for n in counts) for k in kinds)])
        if datasheets()[gpu].link_gbps:
            links = typical_links(fit.relatives(gpu))
            costs = HardwareCosts(fit.bare(gpu), TypicalGpu(links=links))
            for (kind, ranks), timed in timings.items():
                alone += [costs.collective(kind, size, ranks) / took - 1 for size, took in timed]
    return f"""## Collectives within a node

aiconfigurator timed NCCL at 21 sizes, from 512 B to 512 MiB. Every other size is predicted from the
rest, in turn. The mean error over {len(every):,} timings is **{mean(every)}**; the target is
at most 10%. From the datasheet's NVLink rate, with that chip left out, it is {mean(alone)}. Cells
are for 2 / 4 / 8 ranks. Eight L40S are left out of the profile and of this table: that server moved
about 1 GB/s.
No timing of a collective between nodes, of a broadcast or of a send was available.

{table(["GPU", *kinds], rows)}"""


def _held_out(kind, ranks, timed):
    misses = []
    for half in (0, 1):
        lines = fitting.fit_collective(kind, ranks, timed[half::2])
        share = sent_share(kind, ranks)
        misses += [fastest(lines, size * share) / took - 1 for size, took in timed[1 - half :: 2]]
    return misses


def publish(script, text, write):
    """Prints a script's section. With `write` it goes into the page, and its ranges are shipped."""
    print(text)
    if write:
        start, end = f"<!-- {script} -->", f"<!-- end of {script} -->"
        page = PAGE.read_text("utf-8")
        page = re.sub(f"{start}.*{end}", lambda _: f"{start}\n{text}\n{end}", page, flags=re.S)
        PAGE.write_text(page, "utf-8")
        ranges = msgspec.json.decode(errors.FILE.read_bytes()) | RANGES
        encoded = msgspec.json.encode(ranges, order="deterministic")
        errors.FILE.write_bytes(msgspec.json.format(encoded, indent=1) + b"\n")


def main():
    sections = (neusight_section, timm_section, sanity_section, kernel_section, collective_section)
    text = "\n\n".join(section() for section in sections)
    publish("single_gpu.py", text, "--write" in sys.argv)


if __name__ == "__main__":
    main()
