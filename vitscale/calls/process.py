"""Runs a command in a process of its own, for a script or a notebook.

The caller then keeps its signal handlers and GPU memory, needs no `if __name__ == "__main__"`,
and outlives a rank that crashes.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence

from vitscale.distributed.signals import end_with_parent
from vitscale.errors import Stopped, UnhealthyRunError, UserError, VitscaleError

_ERRORS = {error.exit_code: error for error in (UserError, UnhealthyRunError, Stopped)}
_KEPT_LINES = 60


def run_command(arguments: Sequence[str], quiet: bool = False) -> str:
    """Run a vitscale command, and return its standard output.

    Its log goes to `sys.stderr`, or if `quiet` only its warnings. An interrupt asks it to save and
    stop, and is raised once it has. A second does not wait.
    """
    last_lines: deque[str] = deque(maxlen=_KEPT_LINES)

    def relay() -> None:
        for line in process.stderr or ():
            last_lines.append(line)
            if not quiet or "Warning: " in line:
                print(line, end="", file=sys.stderr, flush=True)
        process.wait()

    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "vitscale", *arguments],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # So that Ctrl-C reaches it once, through this process.
            preexec_fn=end_with_parent,
        ) as process,
    ):
        try:
            relay()
        except BaseException:
            try:
                process.terminate()
                relay()
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            raise
        if process.returncode:
            raise _error(process.returncode, "".join(last_lines).strip())
        output.seek(0)
        return output.read()


def _error(code: int, log: str) -> VitscaleError:
    if code == Stopped.exit_code:
        return Stopped(log.rpartition("\n")[2])
    *before, message = re.split(r"^Error(?: on rank \d+)?: ", log, flags=re.MULTILINE)
    if before:
        return _ERRORS.get(code, VitscaleError)(message)
    return VitscaleError(f"The command ended with exit status {code}. Its last lines:\n{log}")
