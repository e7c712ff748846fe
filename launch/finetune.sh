#!/usr/bin/env bash
# Fine-tunes stored weights. The default recipe is ImageNet at 384 px.
#
#   deepspeed [launcher options] launch/finetune.sh [RECIPE] init=WEIGHTS [key=value ...]
#   bash launch/finetune.sh [RECIPE] init=WEIGHTS [key=value ...]
#
# The deepspeed launcher runs its script with Python, so this file is both shell and Python:
# to Python, the shell part is a string.
""":"
venv=$(dirname "$0")/../.venv/bin/python
if [ -z "${VIRTUAL_ENV:-}" ] && [ -x "$venv" ]; then exec "$venv" "$0" "$@"; fi
exec python3 "$0" "$@"
":"""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from vitscale.cli import main

main(["finetune", *sys.argv[1:]])
