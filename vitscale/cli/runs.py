"""The `runs` command."""

import json
from typing import Annotated

from typer import Argument

from vitscale.cli.flags import JsonOption


def runs(
    folder: Annotated[
        str, Argument(metavar="[FOLDER]", help="Look for runs at any depth of this folder or URL.")
    ] = "runs",
    as_json: JsonOption = False,
) -> None:
    """List runs with their state, progress, best score and parent.

    A run is running, stopped, failed or finished. The time left is at the run's latest speed.

    \b
    Example:
      vitscale runs s3://lab/runs
    """
    from vitscale.cli.describe import runs_text
    from vitscale.runs.overview import standings
    from vitscale.storage.locations import Location

    found = standings(root := Location.of(folder))
    facts = [run._asdict() for run in found]
    print(json.dumps(facts, indent=1) if as_json else runs_text(root, found))
