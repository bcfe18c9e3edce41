"""A Slurm cluster of one node, on this machine's loopback and with a key of its own."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

DAEMONS = "munged", "slurmctld", "slurmd"
needs_slurm = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0 or not all(map(shutil.which, DAEMONS)),
    reason="starting Slurm needs its daemons, and root",
)
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=65536
PartitionName=requeued Nodes=ALL Default=YES PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cancelled Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _end_steps(root):
    """Those of this cluster's jobs, which would otherwise wait for its daemons for ever."""
    for link in psutil.net_connections("unix"):
        if link.pid and link.laddr.startswith(f"{root}/spool/"):
            with suppress(psutil.NoSuchProcess):
                step = psutil.Process(link.pid)
                for process in (*step.children(recursive=True), step):
                    process.kill()


@contextmanager
def slurm(root):
    host, ports = socket.gethostname().partition(".")[0], [_free_port(), _free_port()]
    (root / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, root=root))
    (root / "key").write_bytes(os.urandom(64))
    (root / "key").chmod(0o600)
    (root / "state").mkdir()
    munge = [f"--{name}-file={root / name}" for name in ("key", "pid", "seed")]
    with ExitStack() as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(root / "slurm.conf"))
        log = running.enter_context((root / "log").open("w"))

        running.callback(_end_steps, root)

        def start(*command):
            daemon = running.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            running.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *munge)
        until((root / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: "idle" in output("sinfo"), 60)
        yield
