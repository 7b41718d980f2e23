"""Checks correct setups over the whole zoo, none of which may be `wrong`. Takes about half an
hour."""

import statistics
import sys
from collections import Counter

from common import steplab

ZOO = "--suite torchbench,timm,huggingface bert_pretraining --size tiny"
FEW = "hf_Bert hf_GPT2 hf_T5 resnet18 mobilenet_v2 timm_vision_transformer --size tiny"
CHEAP_TO_COMPILE = "hf_Bert hf_GPT2 alexnet dcgan nvidia_deeprecommender --size tiny"
RUNS = {
    "aot_eager": f"{ZOO} --compile aot_eager",
    "dp": f"{ZOO} --dp 2",
    "accum": f"{ZOO} --accum 4",
    "inductor": f"{CHEAP_TO_COMPILE} --compile inductor",
    "amp-bf16": f"{FEW} --precision amp-bf16 --seed 0,1,2",
}

for name in sys.argv[1:] or RUNS:
    results = steplab("check", *RUNS[name].split())
    resolutions = [result["resolution"] for result in results if result["status"] == "ok"]
    print(name, dict(Counter(result["status"] for result in results)), flush=True)
    print(
        f"  resolution: median {statistics.median(resolutions):.1e}, worst {max(resolutions):.1e}"
    )
    for result in results:
        if result["status"] != "ok":
            print(f"  {result['workload']} seed {result['setup']['seed']}: {result['reason']}")
        for finding in result["findings"]:
            print(f"  {result['workload']}, {finding['kind']}: {finding['message']}")
