"""Two network namespaces, joined by one link, as two hosts under torchrun."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from clusters import HELD, sh, statuses, workers_of
from waiting import wait_until, working_in

pytestmark = pytest.mark.cluster
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # set aside for examples, and reachable only in there


@pytest.fixture
def hosts(cli):
    names = [f"steplab-test-{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        sh("ip", "netns", "add", names[1])
        pair = ("wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        sh("ip", "-n", names[0], "link", "add", *pair)
        for name, address in zip(names, ADDRESSES, strict=True):
            sh("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            sh("ip", "-n", name, "link", "set", "wire", "up")
            sh("ip", "-n", name, "link", "set", "lo", "up")
        yield names
        wait_until(lambda: not working_in(cli.folder), 30)
    finally:
        for process in working_in(cli.folder):
            process.kill()
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def start(cli, hosts, *args):
    def on(node):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
        place = [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        command = ["ip", "netns", "exec", hosts[node], *torchrun, *place]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*command, *cli.command(*args)], cwd=cli.folder, text=True, **pipes)

    return on(0), on(1)


def test_a_check_joins_both_hosts_and_one_reports(cli, hosts):
    first, second = start(cli, hosts, "check", "@nets.py:mlp", "--dp", 2, "--json")
    (output, errors), (silence, _) = (each.communicate(timeout=300) for each in (first, second))
    assert (first.returncode, second.returncode, silence) == (0, 0, ""), output + errors
    (result,) = json.loads(output)["results"]
    assert (result["status"], result["setup"]["nodes"], len(result["ran_on"])) == ("ok", 2, 2)


def test_a_link_that_is_cut_in_mid_step_ends_the_case_before_its_deadline(cli, hosts):
    sweep = HELD.format(top="dp = 2\ntimeout = 90").replace("steps = 1", "steps = 2")
    first, second = start(cli, hosts, "bench", "--sweep", cli.write("s.toml", sweep), "--json")
    workers_of(cli, "held", 2)
    sh("ip", "-n", hosts[1], "link", "set", "wire", "down")
    (cli.folder / "go").touch()  # both ranks go on into an all-reduce that cannot end
    output, errors = first.communicate(timeout=200)
    print(errors)
    results = json.loads(output)["results"]
    assert statuses(results) == ["ok", "error", "error"]  # at the deadline it would be `timeout`
    assert "lost the link to machine 1" in results[1]["reason"] and results[1]["disrupted"]
    assert "lost the link" in second.communicate(timeout=200)[1]
    assert first.returncode and second.returncode
