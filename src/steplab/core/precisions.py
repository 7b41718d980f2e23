"""The values of the `precision` key. The flag, Trainer, `check` and peak rates all read this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PrecisionTraits:
    rounding: float
    """The largest relative error of one rounding. `check` perturbs every weight by so much, and
    allows at least four times as much.

    One rounding to float8 errs by up to 2**-4, but only the operands of sums are rounded. A quarter
    of that already changes enough of those roundings to make two runs independent."""
    cast: str | None = None
    """The name of the torch dtype that the model and its inputs are cast to."""
    autocast: str | None = None
    """The name of the torch dtype that autocast computes in."""
    first_loss_scale: float | None = None
    """Set where gradients pass through fp16, and so need loss scaling."""
    mixed: str | None = None
    """The name of the torch dtype that the model computes in, from copies of its fp32 weights."""
    float8: str | None = None
    """torchao's recipe for the linear layers."""

    @property
    def computes_in(self) -> str:
        return self.autocast or self.cast or self.mixed or "float32"


PRECISIONS = {
    "fp32": PrecisionTraits(2.0**-24),
    "tf32": PrecisionTraits(2.0**-11),
    "amp-fp16": PrecisionTraits(2.0**-11, autocast="float16", first_loss_scale=2.0**16),
    "amp-bf16": PrecisionTraits(2.0**-8, autocast="bfloat16"),
    # GradScaler's initial scale, 2**16, overflows fp16, in which a pure fp16 backward pass starts.
    "fp16": PrecisionTraits(2.0**-11, cast="float16", first_loss_scale=2.0**15),
    "bf16": PrecisionTraits(2.0**-8, cast="bfloat16"),
    "mixed-bf16": PrecisionTraits(2.0**-8, mixed="bfloat16"),
    "fp8": PrecisionTraits(2.0**-6, mixed="bfloat16", float8="tensorwise"),
    "fp8-rowwise": PrecisionTraits(2.0**-6, mixed="bfloat16", float8="rowwise"),
}
