"""Applies CUDA's autocast rules on a machine without a GPU.

Without a GPU, `torch.autocast("cuda")` turns itself off. So the CPU's autocast is turned on, and
its kernels are replaced with ones that follow CUDA's rules. Models that pause autocast, and
checkpoints that restore it, then work unchanged.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steplab.predict.recording import torch_private
from steplab.predict.recording.trees import leaves, mapped
from steplab.train.patching import patched
from steplab.train.torch_private import in_backward

LOWER = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention _cudnn_rnn"""
FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa"""
FLOAT32_RESULT = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList"""
WIDEST = """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add"""


class Autocast:
    def __init__(self) -> None:
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}

    def clear_cache(self) -> None:
        """Drops the copies of weights, as leaving an autocast region does."""
        self._weights.clear()

    def kernels(self) -> dict[str, Callable[..., Any]]:
        of_cpu, of_cuda = map(torch_private.autocast_operators, ("cpu", "cuda"))
        untouched = dict.fromkeys(of_cpu, torch.library.fallthrough_kernel)
        rules: dict[str, Callable[..., Any]] = dict.fromkeys(LOWER.split(), self._lower)
        rules |= dict.fromkeys(FLOAT32.split(), _float32)
        rules |= dict.fromkeys(FLOAT32_RESULT.split(), _float32_result)
        rules |= dict.fromkeys(WIDEST.split(), _widest)
        rules["binary_cross_entropy"] = _refused
        # Releases of torch differ in a few: 2.11 leaves rms_norm alone.
        return untouched | {name: partial(_run, name, rules[name]) for name in of_cuda & set(rules)}

    def _lower(self, operator: Any, args: Any, kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("cpu")
        return mapped(partial(self._cached, dtype), (args, kwargs))

    def _cached(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not weight or in_backward() or not torch.is_autocast_cache_enabled():
            return _cast(dtype, tensor)
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = tensor, tensor.to(dtype)
        return self._weights[id(tensor)][1]


def redirect_cuda_autocast() -> AbstractContextManager[Any]:
    """Makes `torch.autocast("cuda", ...)` in a model's code switch the CPU's autocast instead."""
    begin = torch.autocast.__init__

    def on_cpu(region: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            inside = torch.is_autocast_enabled("cpu")
            dtype = dtype or torch.get_autocast_dtype("cpu" if inside else "cuda")
        begin(region, "cpu" if device_type == "cuda" else device_type, dtype, *args, **kwargs)

    return patched(torch.autocast, "__init__", on_cpu)


def _run(name: str, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    operator = torch_private.operator_named(f"aten.{name}")
    with torch_private.without_autocast(), torch_private.without_function_modes():
        args, kwargs = rule(operator, args, kwargs)
        return operator(*args, **kwargs)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if _is_eligible(tensor) else tensor


def _float32(operator: Any, args: Any, kwargs: Any) -> Any:
    return mapped(partial(_cast, torch.float32), (args, kwargs))


def _float32_result(operator: Any, args: Any, kwargs: Any) -> Any:
    named = torch_private.by_name(operator, args, kwargs)
    if named["dtype"] is not None or not _is_eligible(args[0]):
        return args, kwargs
    return args[: list(named).index("dtype")], kwargs | {"dtype": torch.float32}


def _widest(operator: Any, args: Any, kwargs: Any) -> Any:
    wide = any(tensor.dtype == torch.float32 for tensor in leaves(args))
    return _float32(operator, args, kwargs) if wide else (args, kwargs)


def _refused(operator: Any, args: Any, kwargs: Any) -> Any:
    raise RuntimeError("CUDA's autocast refuses binary_cross_entropy; use the form with logits")
