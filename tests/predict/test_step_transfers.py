"""The simulated ranks send what real ones do."""

import json
import subprocess
import sys

import pytest
from step_toys import Hardware

from steplab.core.setup import Setup
from steplab.predict.step import simulate_step, simulator
from steplab.predict.step.timeline import StartTransfer


class SizeEncodingHardware(Hardware):
    """A transfer's time encodes its size and its kind, so the test can read both back."""

    KINDS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")

    def collective(self, kind, size, ranks, nodes=1):
        return round(size) * len(self.KINDS) + self.KINDS.index(kind)


@pytest.mark.slow
def test_every_large_collective_in_its_order(monkeypatch):
    import real_transfers as real

    from steplab.predict.recording import record

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, real.__file__], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    recording, programs, run = record(real.WORKLOAD, "cpu", batch=4), [], simulator.run_programs
    monkeypatch.setattr(
        simulator, "run_programs", lambda p, rules: programs.extend(p) or run(p, rules)
    )
    for keys, sent in zip(real.SETUPS, json.loads(done.stdout), strict=True):
        simulate_step(recording, Setup(dp=2, **keys), SizeEncodingHardware("cpu"))
        starts = (
            divmod(each.seconds, 4) for each in programs[-1] if isinstance(each, StartTransfer)
        )
        simulated = [
            [SizeEncodingHardware.KINDS[kind], size] for size, kind in starts if size > real.LARGE
        ]
        assert simulated == sent, (keys, simulated, sent)
