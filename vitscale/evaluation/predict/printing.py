"""`predict` without --out: each result is printed as it comes."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from vitscale.console import counted
from vitscale.errors import UserError, escaped
from vitscale.evaluation.predict.inputs import Inputs
from vitscale.evaluation.predict.predictor import Predictor

Result = dict[str, Any]


def results(predictor: Predictor, inputs: Inputs) -> Iterator[Result]:
    return map(predictor.as_json, predictor.predictions([map(inputs.image, inputs.entries())]))


def print_results(found: Iterator[Result], as_json: bool) -> None:
    """Prints each result, and raises a UserError at the end if some files could not be read."""
    errors, before = [], "["
    for result in found:
        if "error" in result:
            errors.append(escaped(f"  {result['image']}: {result['error']}"))
        if as_json:
            print(before, textwrap.indent(json.dumps(result, indent=1), " "), sep="\n", end="")
            before = ","
        elif "error" not in result:
            guesses = [f"{p['label']} {p['probability']:.1%}" for p in result["predictions"]]
            further = result.get("labels", [])[len(guesses) :]
            also = f"; also {', '.join(further)}" if further else ""
            print(escaped(f"{result['image']}: {', '.join(guesses)}{also}"))
    if as_json:
        print("\n]")
    if errors:
        raise UserError("\n".join([f"{counted(len(errors), 'file')} could not be read:", *errors]))
