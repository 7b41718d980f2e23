"""`torchbench:NAME`: a model of the user's own TorchBench checkout.

As in PyTorch's benchmark scripts, the network and its inputs are those of `get_module()`. The
model's own `train()` is not used, since it cannot be split into micro-batches or over ranks.
"""

from functools import partial
from typing import Annotated

from steplab.core import values
from steplab.core.setup import Setup
from steplab.core.workload import Workload
from steplab.zoo.arguments import Flag
from steplab.zoo.torchbench.builder import BenchmarkBuilder
from steplab.zoo.torchbench.inputs import ExampleInputs
from steplab.zoo.torchbench.outputs import LOSSES, loss_of

_NOTE = "the step is that of the network from get_module(), not the model's own train() or eval()"


def named(
    name: str,
    setup: Setup,
    *,
    loss: Annotated[str, values.choice(*LOSSES)] = "squared",
    pretrained: Flag = False,
) -> Workload:
    """TorchBench's constructors take the mode, the device and the batch, so this needs `setup`."""
    builder = BenchmarkBuilder(name, setup, pretrained)
    several = max(setup.accum or 1, setup.dp, setup.pp) > 1 or bool(setup.global_batch)
    return Workload(
        model=builder.model,
        batch=ExampleInputs(builder, must_differ=several).batch,
        loss=partial(loss_of, kind=loss, trains=setup.mode != "infer"),
        optimizers=builder.optimizer,
        default_batch=builder.default_batch,
        fixed_batch=builder.fixed_batch,
        notes=(_NOTE,),
    )
