"""Real models at full size. The checkpoint is downloaded."""

from common import steplab

GPT = "hf:distilbert/distilgpt2 --batch 2 --arg pretrained=true"
for flags in [
    "resnet50 --batch 8",
    "hf_Bert --batch 1",
    GPT,
    f"{GPT} --arg lora=8",
    "bert_pretraining --batch 4",
]:
    (r,) = steplab("bench", *flags.split())
    if r["status"] != "ok":
        print(f"{flags}: {r['status']}: {r['reason']}", flush=True)
        continue
    low, high = r["step_ci_ms"]
    print(
        f"{flags}: {r['step_ms']:.0f} ms ({low:.0f} to {high:.0f}), "
        f"{r['flops_per_s'] / 1e9:.0f} GFLOP/s, {r['peak_memory_mb']:.0f} MB",
        flush=True,
    )
