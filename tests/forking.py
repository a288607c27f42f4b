"""Runs the command on several ranks. They are forked from one process that has done the imports, to save time."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class Launcher:
    def __init__(self):
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, __file__], env=os.environ | variables, **pipes)

    def __call__(self, count, *arguments, victim=None):
        """Each rank's exit status and output. The `victim` is killed as it starts on its second block."""
        print(json.dumps([count, list(map(str, arguments)), victim]), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


def be_a_rank(rank, count, port, arguments, log, is_victim):
    from hf_quant_ext.calibration.solve.blocks import BlockSolver
    from hf_quant_ext.cli import main

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    solve, blocks = BlockSolver.solve, []

    def counted(*given):
        blocks.append(None)
        print("solving a block", flush=True)
        if is_victim and len(blocks) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return solve(*given)

    BlockSolver.solve, sys.argv, status = counted, ["hf-quant-ext", *arguments], 99
    signal.alarm(120)  # a rank that hangs fails its test
    try:
        main()
    except SystemExit as end:
        status = end.code or 0
    finally:
        sys.stdout.flush()
        os._exit(status)


def launch(count, arguments, victim, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    logs, children = [Path(folder, f"{time.time_ns()}-{rank}") for rank in range(count)], []
    for rank, log in enumerate(logs):
        if (child := os.fork()) == 0:
            be_a_rank(rank, count, port, arguments, log, rank == victim)
        children.append(child)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    return statuses, [log.read_text() for log in logs]


if __name__ == "__main__":
    from transformers import LlamaForCausalLM, Qwen2MoeForCausalLM  # noqa: F401

    import hf_quant_ext.cli.quantize  # noqa: F401

    with tempfile.TemporaryDirectory() as logs:
        for line in sys.stdin:
            print(json.dumps(launch(*json.loads(line), logs)), flush=True)
