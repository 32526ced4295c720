"""`--tx ssh=HOST`, with three network namespaces that each have a real sshd."""

import os
import signal
import subprocess
import sys

import pytest

from support import hosts, ssh_hosts
from support.processes import heed_ctrl_c, wait_for

pytestmark = [
    pytest.mark.program("sshd", install="apt-get install openssh-server"),
    pytest.mark.program("ip", install="apt-get install iproute2"),
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces"),
]
SUITE = """
    import time
    from pathlib import Path
    @pytest.mark.parametrize("n", range(9))
    def test_chat(llmperf, n):
        if str(n) in os.environ["HANGS_IN"]:
            Path("hanging").touch()
            time.sleep(600)
        llmperf.measure(stream)
"""


@pytest.fixture
def farm(project, tmp_path):
    hosts.use(project)
    project.write(SUITE)
    with ssh_hosts.started(tmp_path / "ssh") as farm:
        yield farm


@pytest.fixture
def start(project, farm):
    """Starts a controller, in a process group of its own as in a terminal."""
    controllers = []

    def start(*flags, hangs_in):
        shared = {name: os.environ[name] for name in ("PYTHONPATH", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")}
        txs = [farm.tx(name, hosts.copy(project, name), HANGS_IN=hangs_in, **shared) for name in farm.names]
        command, variables = [sys.executable, "-m", "pytest", *flags, *txs], os.environ | {"PATH": farm.path}
        controllers.append(
            subprocess.Popen(
                command,
                env=variables,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
                preexec_fn=heed_ctrl_c,
            )
        )
        return controllers[-1]

    yield start
    for controller in controllers:
        with controller:
            controller.kill()


def test_a_host_that_is_killed_costs_only_its_running_test(project, farm, start):
    controller = start("--llmperf-update", "--llmperf-processes=2", hangs_in="4")
    wait_for((hosts.folder(project, "b") / "hanging").exists, within_s=300)

    farm.kill("b")

    output = controller.communicate(timeout=300)[0]
    assert controller.returncode == pytest.ExitCode.TESTS_FAILED
    assert "1 failed, 8 passed" in output
    assert "FAILED test_app.py::test_chat[4] - The connection to b was lost while this test ran there." in output
    project.update("--llmperf-baselines=alone", "-k", "not 4", HANGS_IN="").assert_outcomes(passed=8)
    # A login on a host has other variables than this process.
    on_hosts, alone = (hosts.recorded(project.path / name, variables=False) for name in ("baselines", "alone"))
    assert on_hosts == alone


def test_ctrl_c_leaves_only_sshd_on_every_host(project, farm, start):
    controller = start("--llmperf", hangs_in="036")
    wait_for(lambda: all((hosts.folder(project, name) / "hanging").exists() for name in farm.names), within_s=300)

    os.killpg(controller.pid, signal.SIGINT)

    assert controller.wait(120) == pytest.ExitCode.INTERRUPTED
    assert "failed" not in controller.stdout.read()
    wait_for(lambda: [len(farm.processes(name)) for name in ("client", *farm.names)] == [0, 1, 1, 1])
