"""Works around the few bugs in transformers that would stop `check` from checking a model.

Each model type that needs it has a module here, imported only for that type. Parameters and their
names never change.
"""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_MODEL_TYPES = ("big_bird", "reformer", "xglm", "xlnet")


def apply(model: nn.Module, model_type: str) -> None:
    """Changes the model in place."""
    if model_type in _MODEL_TYPES:
        importlib.import_module(f"{__name__}.{model_type}").repair(model)
    for module in model.modules():
        if hasattr(module, "is_concatenated"):  # transformers sets this on every block of experts.
            usual = getattr(module.config, "_experts_implementation", None)
            if usual in ("auto", "grouped_mm"):
                module.register_forward_pre_hook(partial(_choose_experts, usual))


def _choose_experts(usual: str, experts: Any, _inputs: tuple[Tensor, ...]) -> None:
    """The grouped matrix product has no fp64 kernel, so there the experts run one by one."""
    wanted = "eager" if next(experts.parameters()).dtype == torch.float64 else usual
    if experts.config._experts_implementation != wanted:
        experts.config._experts_implementation = wanted
