"""`python -m vitscale`, the form that torchrun, accelerate and SLURM jobs launch."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_PACKAGES = ("data_prep", "pretrain", "finetune", "launch")


def main() -> None:
    # Python looks in the working folder first, where users have a pretrain.py of their own.
    # Such a folder is searched last instead. Ranks and workers inherit this order.
    sys.path.sort(key=_hides_a_package)
    # Full garbage collections find nothing during the imports or at exit, and cost seconds there.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    from vitscale import cli

    cli.main()


def _hides_a_package(folder: str) -> bool:
    if Path(folder).resolve() == Path(__file__).parent.parent.resolve():
        return False
    found = (PathFinder.find_spec(name, [folder]) for name in _PACKAGES)
    return any(spec and spec.has_location for spec in found)


if __name__ == "__main__":
    main()
