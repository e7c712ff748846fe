#!/usr/bin/env bash
# Pretrains a ViT. With no arguments: L/16 on the ImageNet-21k shards at $VITSCALE_DATA.
#
#   deepspeed [launcher options] launch/pretrain.sh [RECIPE] [key=value ...]
#   bash launch/pretrain.sh [RECIPE] [key=value ...]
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

main(["pretrain", *sys.argv[1:]])
