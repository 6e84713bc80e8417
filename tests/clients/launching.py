"""Starts an unmodified client through `allfold run`, and makes sure that allfold did the work."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *place]


def run_on_allfold(allfold, commands, ranks, variables=()):
    """Runs the commands side by side. Together they must start every rank."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": f"{folder}/%p.log",
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        }
        environment = os.environ | settings | dict(variables)
        children = [
            subprocess.Popen([allfold, "run", "--", *command], env=environment) for command in commands
        ]
        assert [child.wait() for child in children] == [0] * len(children), "a process failed"
        log = "".join(path.read_text() for path in Path(folder).glob("*.log"))
        for rank in range(ranks):
            assert f"allfold INFO rank {rank} of {ranks}" in log, f"rank {rank} did not use allfold: {log}"
