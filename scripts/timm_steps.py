"""timm's training steps on an RTX 3090: AMP in fp16, NCHW, SGD. Run it to record them."""

import math
import random
import re
import sys
from collections import Counter
from functools import cache
from typing import NamedTuple

from gpu_timings import DATA, read_csv
from recorded import CACHE, recorded

from steplab.predict.operators import Operator
from steplab.predict.recorded_step import Recording

KEYS = {"precision": "amp-fp16", "optimizer": "sgd"}
# The first pattern that matches decides. Families are broad, so that a model is never predicted
# from a fit to a nearly identical one.
_FAMILIES = {
    "mixer": "mixer|mlp",
    "swin": "swin|nest",
    "mobilevit": "mobilevit",
    "crossvit": "crossvit|tnt|convit|visformer",
    "vit": "vit|deit|beit",
    "convnext": "convnext",
    "poolformer": "poolformer",
    "sequencer": "sequencer",
    "efficientnet": "efficientnet|mnasnet|hardcorenas|fbnet|rexnet",
    "inception": "inception",
    "botnet": "botnet|halonet|lambda",
    "regnet": "gernet|regnet|darknet|vovnet",
    "resnext": "resnext|senet154|res2ne",
    "resnet": "resnet",
}
_FASTEST = 250
_SLOW_PER_FAMILY = 3


class Step(NamedTuple):
    model: str
    family: str
    batch: int
    image_size: int
    seconds: float
    parameters: float

    def recording(self) -> Recording:
        arg = {"image_size": self.image_size}
        name = self.model.removesuffix("_sam")  # other weights, under a tag that timm has dropped
        return recorded(f"timm:{name}", batch=self.batch, arg=arg, **KEYS)

    def operators(self) -> list[tuple[Operator, int]]:
        recording = self.recording()
        counts = Counter(call.operator for call in recording.step())
        return [(recording.operators[index], count) for index, count in counts.items()]


def table() -> list[Step]:
    return [
        Step(
            row["model"],
            next(name for name, pattern in _FAMILIES.items() if re.search(pattern, row["model"])),
            int(row["train_batch_size"]),
            int(row["train_img_size"]),
            float(row["train_step_time"]) / 1e3,
            float(row["param_count"]) * 1e6,
        )
        for row in read_csv(DATA / "timm" / "rtx3090_amp_nchw.csv")
    ]


def sample() -> list[Step]:
    """The table starts with the fastest models, which are all used. The slow ones take minutes to
    record, so a seeded sample of each family is used."""
    steps = table()
    slow = random.Random(0).sample(steps[_FASTEST:], len(steps) - _FASTEST)
    few = ([step for step in slow if step.family == name][:_SLOW_PER_FAMILY] for name in _FAMILIES)
    return steps[:_FASTEST] + [step for family in few for step in family]


@cache
def timm_steps() -> list[Step]:
    """Those whose model today's timm still builds as it did then."""
    return [step for step in sample() if not problem(step)]


def problem(step: Step) -> str:
    """Why the step cannot be used; empty if it can."""
    saved = CACHE / f"{step.model}.verdict"
    if not saved.exists():
        found = _problem(step)
        print(f"{step.model}: {found or 'recorded'}", file=sys.stderr, flush=True)
        CACHE.mkdir(exist_ok=True)
        saved.write_text(found)
    return saved.read_text()


def _problem(step: Step) -> str:
    import timm

    # The table is from torch 1.12, which had no fused attention.
    timm.layers.set_fused_attn(False)
    if not timm.is_model(step.model):
        return "timm no longer has it"
    try:
        parameters = sum(math.prod(each.shape) for each in step.recording().parameters)
    except Exception as error:
        return f"it cannot be recorded: {type(error).__name__}"
    if abs(parameters / step.parameters - 1) > 0.02:
        return f"it now has {parameters / 1e6:.2f} million parameters"
    return ""


if __name__ == "__main__":
    print(f"{len(timm_steps())} steps in {CACHE}")
