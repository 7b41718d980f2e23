import subprocess
import sys
import threading

import pytest

import steplab

SCRIPT = """
import torch, steplab

print("the script ran")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.layer(x)

workload = steplab.Workload(Net, lambda n: torch.randn(n, 4), lambda m, x: m(x).square().mean())
one, two = steplab.bench(workload, dp=[1, 2], steps=2, oversubscribe=True, store=None)
assert isinstance(two, steplab.BenchResult), two
print(one.status, two.status, two.setup.dp, two.parameters)
"""


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "the script ran\nok ok 2 5\n", done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_bad_input_raises():
    with pytest.raises(steplab.InputError, match="did you mean 'batch'"):
        steplab.bench("resnet18", bacth=2)
    lock = threading.Lock()
    with pytest.raises(steplab.InputError, match="cannot be sent to a worker"):
        steplab.bench(steplab.Workload(lambda: lock, lambda n: n, lambda model, batch: 0))
