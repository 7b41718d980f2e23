"""Low-rank adapters, through peft."""

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steplab.core.errors import Unsupported


def add_lora(model: PreTrainedModel, rank: int, train_head: bool) -> nn.Module:
    """Freezes the model and adds adapters in place, so that it keeps its class."""
    import peft  # It takes seconds to import.

    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets = _targets(model, usual.get(model.config.model_type, ()))
    if not targets:
        raise Unsupported(f"{type(model).__name__} has no layer that LoRA can adapt")
    body = {id(parameter) for parameter in model.base_model.parameters()}
    head = [parameter for parameter in model.parameters() if id(parameter) not in body]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    peft.inject_adapter_in_model(config, model)
    if train_head:
        for parameter in head:
            parameter.requires_grad_()
    return model.train()


def _targets(model: PreTrainedModel, usual: list[str]) -> dict[str, nn.Module]:
    """peft's usual layers for the model type; else every linear layer; else every convolution."""
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    layers = {name: layer for name, layer in model.named_modules() if layer in body}
    if "mamba" in model.config.model_type:  # Its fused kernel would bypass the adapter.
        layers = {name: layer for name, layer in layers.items() if not name.endswith("out_proj")}
    linear = {
        name: layer
        for name, layer in layers.items()
        # MultiheadAttention uses the weight of its output layer directly, bypassing an adapter.
        if isinstance(layer, nn.Linear | Conv1D)
        and not isinstance(layer, NonDynamicallyQuantizableLinear)
    }
    return (
        {name: layer for name, layer in linear.items() if name.rpartition(".")[2] in usual}
        or linear
        or {
            n: layer
            for n, layer in layers.items()
            if type(layer) is nn.Conv2d and layer.groups == 1
        }
    )
