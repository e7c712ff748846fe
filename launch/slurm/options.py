"""Which sbatch option wins, among a script's own, SBATCH_* variables and what the user typed."""

import os
import re
from collections.abc import Iterable, Mapping

from vitscale.errors import UserError

MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
# The options of a group say the same thing in different ways.
_GROUPS = (MEMORY, GPUS, ("cpus-per-task", "cpus-per-gpu"), ("requeue", "no-requeue"))
_IRREGULAR_VARIABLES = {
    "array": "SBATCH_ARRAY_INX",
    "mem": "SBATCH_MEM_PER_NODE",
    "time": "SBATCH_TIMELIMIT",
}
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def variable_for(option: str) -> str:
    return _IRREGULAR_VARIABLES.get(option, f"SBATCH_{option.upper().replace('-', '_')}")


def from_variables(options: Iterable[str]) -> dict[str, object]:
    """The values that the environment sets for any of the options."""
    values = {option: os.environ.get(variable_for(option)) for option in options}
    return {option: value for option, value in values.items() if value}


def merged(*layers: Mapping[str, object]) -> dict[str, object]:
    """Merge layers of options.

    An option replaces the same one, and the rest of its group, in the layers before it.
    """
    options: dict[str, object] = {}
    for layer in layers:
        replaced = {other for option in layer for other in _group_of(option)} - set(layer)
        options = {key: value for key, value in options.items() if key not in replaced}
        options.update(layer)
    if len(memory := [f"--{key}" for key in MEMORY if options.get(key) is not None]) > 1:
        raise UserError(f"SLURM takes only one of {' and '.join(memory)}. Keep one.")
    return options


def environment_for(script: str) -> dict[str, str]:
    """The environment in which sbatch obeys the script, since SBATCH_* beats #SBATCH.

    When submitting from inside a job, it also lacks that job's variables. The new job's srun
    would take them for requests, such as a second kind of memory limit.
    """
    stated = re.findall(r"^#SBATCH --([a-z-]+)", script, re.MULTILINE)
    unwanted = {variable_for(other) for option in stated for other in _group_of(option)}
    if "SLURM_JOB_ID" in os.environ:
        unwanted |= {name for name in os.environ if name.startswith("SLURM_")}
        unwanted -= set(_CONNECTION_VARIABLES)
    return {name: value for name, value in os.environ.items() if name not in unwanted}


def parse_option(text: str) -> tuple[str, object]:
    """The name and value of an option given to --sbatch.

    True stands for an option with no value, and None for an empty one, which removes it.
    """
    match = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:[= ]\s*(.*))?", text.strip(), re.DOTALL)
    if not match:
        raise UserError(
            f"--sbatch takes one long option, such as --sbatch=--qos=high, not {text!r}."
        )
    return match[1], True if match[2] is None else match[2] or None


def _group_of(option: str) -> tuple[str, ...]:
    return next((group for group in _GROUPS if option in group), (option,))
