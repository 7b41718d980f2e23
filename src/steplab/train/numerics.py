"""What `precision` and `attention_kernel` change while the model's passes run."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from steplab.core.errors import Unsupported
from steplab.core.precisions import PRECISIONS
from steplab.train import float8
from steplab.train.attention_kernel import AttentionKernel, without_fused_layers
from steplab.train.float8_layers import choose_float8_layers
from steplab.train.mixed_layers import MixedLayers
from steplab.train.parallel.layout import LayoutInputs
from steplab.train.weight_casts import ADVICE, WeightCasts

_MIXED_DTYPES = re.compile(
    r"^(?=.*bfloat16)(?=.*\bfloat(32|tensor)?\b)(?=.*(expected|same|match)).*"
    r"|.*(mixed dtype|not implemented for 'bfloat16'|unsupported (scalartype|dtype) bfloat16).*",
    re.IGNORECASE | re.MULTILINE,
)
_FREEZES_CAST = "you can only change requires_grad flags of leaf variables"


class Numerics:
    """It is built from the unsplit model, and changes that model only inside its contexts."""

    def __init__(self, inputs: LayoutInputs) -> None:
        self._setup, self._notes = inputs.setup, inputs.report.notes
        self._rank_tensors, self._dtype = inputs.rank_tensors, inputs.precision.param_dtype
        model, device = inputs.rank_tensors.model, inputs.precision.device
        compiles = self._setup.compile != "none"
        self._kernel = AttentionKernel(self._setup.attention_kernel, device, compiles)
        self._first_step = True
        self._casts: WeightCasts | None = None
        self._recipe: str | None = None
        in_float8: list[str] = []
        if recipe := PRECISIONS[self._setup.precision].float8:
            layers, emulated = choose_float8_layers(model), float8.is_emulated(device)
            self._recipe, in_float8 = float8.load_recipe(recipe, emulated), layers.names
            self._notes.append(layers.summary())
            if emulated:
                self._notes.append(
                    "float8 is emulated, since it needs a GPU of compute capability 8.9 or more: "
                    "the rounding is float8's, but the timings say nothing about its speed"
                )
        self._layers: MixedLayers | None = None
        if self._dtype:
            self._layers = MixedLayers(model, self._dtype, in_float8, self._recipe)

    def cast_weights(self, cast_by_fsdp: Collection[Tensor], cuda_graphs: bool) -> None:
        """Call it once the model is split, before the first step."""
        if self._dtype and self._layers:
            tensors = self._rank_tensors
            self._layers.find_layers()
            self._casts = WeightCasts(
                tensors.model, self._dtype, cast_by_fsdp, tensors.holds, cuda_graphs
            )

    @contextmanager
    def planning(self) -> Iterator[None]:
        """The context for a pipeline's trial passes, which make their own copies of the weights."""
        with ExitStack() as stack:
            stack.enter_context(self._kernel.selected(watch=self._first_step))
            if self._layers:
                stack.enter_context(self._refusing_mixed_dtypes())
                stack.enter_context(self._layers.applied())
            if self._recipe:
                stack.enter_context(without_fused_layers())
            yield

    @contextmanager
    def passes(self) -> Iterator[None]:
        """The context for all forward and backward passes of a step."""
        with ExitStack() as stack:
            stack.enter_context(self.planning())
            if self._casts:
                stack.enter_context(self._casts.applied())
            yield
        kernel = self._setup.attention_kernel
        if self._first_step and kernel != "auto" and not self._kernel.called:
            self._notes.append(
                f"attention_kernel {kernel} has no effect, since the model's first step did not "
                "call scaled_dot_product_attention"
            )
        self._first_step = False

    @contextmanager
    def _refusing_mixed_dtypes(self) -> Iterator[None]:
        precision = self._setup.precision
        try:
            yield
        except (RuntimeError, TypeError) as error:
            if _FREEZES_CAST in str(error):
                raise Unsupported(
                    f"the step freezes a weight, but under {precision} it has only a bf16 copy; "
                    f"{ADVICE}"
                ) from error
            if not (found := _MIXED_DTYPES.search(str(error))):
                raise
            raise Unsupported(
                f"under {precision} the weights and inputs are in bf16 and the buffers in fp32, "
                f'and an operator refuses that ("{found[0].strip()[-200:]}"); cast its operands '
                "to one dtype in the model, or try precision amp-bf16"
            ) from error
