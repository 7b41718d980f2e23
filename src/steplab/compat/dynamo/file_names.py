"""How PyTorch's dynamo harness names its files, and what their columns are called."""

import re
from typing import NamedTuple

UNKNOWN = "unknown"
"""Stored for a key that neither the file nor a flag gives. A default value would be a guess."""

SUITES = {"torchbench": "torchbench", "huggingface": "huggingface", "timm": "timm_models"}
MODES = {"train": "training", "infer": "inference"}
DTYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "tf32": "tf32",
    "amp-fp16": "amp_fp16",
    "amp-bf16": "amp_bf16",
}
"""These three map steplab's names to the harness's. Its plain `amp` depends on the device."""

TIMINGS = (
    *("speedup", "abs_latency", "compilation_latency", "compression_ratio"),
    *("eager_peak_mem", "dynamo_peak_mem"),
)
COUNTERS = ("unique_graphs", "graph_breaks")
RULE = "dynamo"
"""The `rule` of an imported check."""

_FULL_NAME = re.compile(
    r"(.+)_(torchbench|huggingface|timm_models|timm|other)_(.+)_(training|inference|unknown|"
    r"forward-backward)_([a-z]+)_(?:performance|accuracy)(?![a-z])"
)
_COMPILERS = ("inductor", "aot_eager", "cudagraphs", "eager")


class FileLabels(NamedTuple):
    """What all rows of one file share. Empty where it is not known."""

    compile: str = ""
    suite: str = ""
    precision: str = ""
    mode: str = ""
    device: str = ""

    def over(self, other: "FileLabels") -> "FileLabels":
        return FileLabels(*(own or its for own, its in zip(self, other, strict=True)))


def labels_of(stem: str) -> FileLabels:
    """Parses a file name in the harness's format. From any other name, it takes the known words."""
    if match := _FULL_NAME.match(stem):
        compiler, suite, dtype, mode, device = match.groups()
    else:
        compiler, suite, dtype, mode, device = (
            _word_in(stem.lower(), words)
            for words in (
                _COMPILERS,
                tuple(SUITES),
                (*DTYPES.values(), "amp"),
                tuple(MODES.values()),
                ("cuda", "cpu"),
            )
        )
    words = (
        compiler,
        _steplab_name(SUITES, suite),
        _steplab_name(DTYPES, dtype),
        _steplab_name(MODES, mode),
        device,
    )
    return FileLabels(*("" if word in (UNKNOWN, "other") else word for word in words))


def file_name(labels: FileLabels, kind: str) -> str:
    """`kind` is `performance` or `accuracy`."""
    compiler = re.sub(r"[^\w.-]+", "_", labels.compile).lstrip(".-")
    suite, mode = SUITES.get(labels.suite, "other"), MODES.get(labels.mode, labels.mode)
    device = re.sub("[^a-z]", "", labels.device.lower()) or UNKNOWN
    return f"{compiler}_{suite}_{dtype_of(labels)}_{mode}_{device}_{kind}.csv"


def dtype_of(labels: FileLabels) -> str:
    if labels.precision == precision_on("amp", labels.device):
        return "amp"
    return DTYPES.get(labels.precision, labels.precision)


def precision_on(precision: str, device: str) -> str:
    """The harness's `amp` is autocast's default for the device."""
    usual = {"cuda": "amp-fp16", "cpu": "amp-bf16"}
    return usual.get(device, precision) if precision == "amp" else precision


def _steplab_name(words: dict[str, str], theirs: str) -> str:
    return next((ours for ours, word in words.items() if word == theirs), theirs)


def _word_in(stem: str, words: tuple[str, ...]) -> str:
    return next((w for w in words if re.search(rf"(?<![a-z0-9]){w}(?![a-z0-9])", stem)), "")
