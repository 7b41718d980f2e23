"""The keys of torchbench.yaml, huggingface.yaml and timm_models.yaml, old and new."""

from steplab.core import values

_COMMON = "skip.all skip.device.cpu skip.device.cuda skip.device.xpu skip.device.cpu_aarch64"
_OWN = {
    "torchbench": """
        batch_size.training batch_size.inference dont_change_batch_size
        tolerance.higher tolerance.even_higher tolerance.higher_fp16 tolerance.higher_bf16
        tolerance.higher_bf16_xpu tolerance.freezing.higher_fp16 tolerance.freezing.even_higher
        tolerance.cosine tolerance.use_iou_for_bool_masks tolerance.iou_thresholds
        tolerance.accuracy_check_runs require_larger_multiplier_for_smaller_tensor
        slow very_slow detectron2_models trt_not_yet_working non_deterministic disable_cudagraph
        dtype.force_amp_for_fp16_bf16_models dtype.force_fp16_for_bf16_models
        dtype.amp_dtype_bfloat16 canary_models only_training
        skip.test.training skip.control_flow skip.export_not_supported skip.multiprocess
        skip.freezing.cpu skip.freezing.cuda
        accuracy.skip.large_models accuracy.skip.eager_not_deterministic accuracy.max_batch_size
    """,
    "huggingface": """
        batch_size.divisors only_inference only_fp32 skip.control_flow accuracy.skip.large_models
        tolerance.higher_training tolerance.higher_max_autotune_training
        tolerance.higher_inference tolerance.higher_inference_cpu tolerance.cosine
    """,
    "timm": """
        batch_size.divisors batch_size.ci_accuracy dtype.force_amp_for_fp16_bf16_models
        require_larger_multiplier_for_smaller_tensor accuracy.skip.eager_not_deterministic
        scaled_compute_loss emulate_precision_casts
        tolerance.higher_training tolerance.higher_amp tolerance.higher_fp16_xpu
        tolerance.even_higher tolerance.even_higher_max_autotune tolerance.highest_training
        tolerance.freezing tolerance.cosine
    """,
}

KEYS_OF = {kind: frozenset(f"{_COMMON} {own}".split()) for kind, own in _OWN.items()}
"""For each suite, the keys of its file."""
KEYS = frozenset().union(*KEYS_OF.values())
SECTIONS = frozenset(key.rsplit(".", cut)[0] for key in KEYS for cut in (1, 2) if "." in key)

NUMBERS: dict[str, values.Reader] = {
    "batch_size.training": values.whole(1),
    "batch_size.inference": values.whole(1),
    "batch_size.divisors": values.whole(1),
    "batch_size.ci_accuracy": values.whole(1),
    "accuracy.max_batch_size": values.whole(1),
    "tolerance.accuracy_check_runs": values.whole(1),
    "tolerance.iou_thresholds": values.positive,
}
"""The keys that give a number for each model. The others hold a list of models."""

_NO_EFFECT = {
    "used only through YAML aliases": ("very_slow", "detectron2_models"),
    "unused by PyTorch too": ("trt_not_yet_working",),
    "steplab has no XPU support": (
        "skip.device.xpu",
        "tolerance.higher_bf16_xpu",
        "tolerance.higher_fp16_xpu",
    ),
    "steplab does not run AOTInductor": ("skip.control_flow", "skip.export_not_supported"),
    "steplab's suites are fixed": ("canary_models",),
    "each workload defines its own loss": ("scaled_compute_loss",),
}
_PYTORCH_RULE_ONLY = (
    "require_larger_multiplier_for_smaller_tensor",
    "non_deterministic",
    "only_training",
    "only_inference",
)


def why_no_effect(
    key: str, kinds: tuple[str, ...], *, checking: bool, pytorch_rule: bool
) -> str | None:
    """Why the key has no effect in this run, or None. `pytorch_rule` is `check --rule pytorch`."""
    if key == "tolerance.cosine" and "torchbench" not in kinds:
        return "unused by PyTorch too"
    for why, keys in _NO_EFFECT.items():
        if key in keys:
            return why
    if not pytorch_rule and (key.startswith("tolerance.") or key in _PYTORCH_RULE_ONLY):
        return "for check --rule pytorch"
    if not checking and (key.startswith("accuracy.") or key == "batch_size.ci_accuracy"):
        return "for check"
    return None
