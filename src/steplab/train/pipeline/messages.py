"""What a stage sends of each tensor that crosses a cut."""

from collections.abc import Sequence

from torch import Tensor

from steplab.train.pipeline.graph import Value


class StageMessages:
    """Sends whole tensors. A layout that splits activations overrides this."""

    def shape(self, value: Value) -> Sequence[int]:
        """The shape of what `to_send` returns."""
        return value.layout.shape

    def to_send(self, value: Value, tensor: Tensor) -> Tensor:
        return tensor

    def received(self, value: Value, tensor: Tensor) -> Tensor:
        """The inverse of `to_send`."""
        return tensor

    def from_batch(self, value: Value, tensor: Tensor) -> Tensor:
        """A tensor of the batch, as the stage's nodes take it."""
        return tensor
