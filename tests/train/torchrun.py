"""Launches a script on real ranks, each of which leaves a JSON file named by its number."""

import json
import subprocess
import sys


def run_on_ranks(script, ranks, folder):
    """The exit status, standard error, and the files of the ranks that wrote one."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, script, str(folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            _, errors = process.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            errors = "the ranks hung: one that fails a scenario leaves the others waiting"
        finally:
            process.terminate()  # which, unlike a kill, torchrun passes on to its ranks
    files = sorted(folder.glob("[0-9]"))
    return process.returncode, errors, [json.loads(file.read_text()) for file in files]
