"""Real ranks that start at once: forks of one process that has imported torch and DeepSpeed."""

import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import wait
from pathlib import Path

from vitscale.distributed.signals import end_with_parent

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "deepspeed", "torch._inductor.compile_fx"])
CHECKOUT = Path(__file__).parents[2]


def fork_ranks(count, module, arguments, port, log):
    """Runs `python -m module` as each rank. If one fails, so does the test."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    group |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    log.write_text("")
    ranks = []
    try:
        for number in range(count):
            place = dict.fromkeys(["RANK", "LOCAL_RANK"], str(number))
            given = (module, arguments, os.environ | group | place, log)
            ranks.append(FORKS.Process(target=_be_rank, args=given))
            ranks[-1].start()
        running = {rank.sentinel: rank for rank in ranks}
        while running:
            ended = wait(running, 900)
            assert ended, "timed out"
            rank = running.pop(ended[0])
            rank.join()
            assert rank.exitcode == 0, log.read_text()[-6000:]
    finally:
        for rank in ranks:
            rank.kill()
    return log.read_text()


def _be_rank(module, arguments, environment, log):
    end_with_parent()
    os.chdir(CHECKOUT)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")
