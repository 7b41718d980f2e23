from functools import partial

import pytest
from against_plain_loop import assert_equals_plain_loop
from layout_models import MODELS, workload


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "keys", [{"dp": 2}, {"dp": 2, "shard": "fsdp"}, {"dp": 2, "pp": 2}], ids=str
)
def test_three_steps_equal_a_plain_loop(model, keys):
    assert_equals_plain_loop(partial(workload, model), **keys)
