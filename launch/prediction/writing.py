"""`predict --out`: the first rank lists the images, all label parts, and the first joins them."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from launch.prediction.inputs import Inputs, is_dataset, is_folder
from launch.prediction.output import Output, Record
from launch.prediction.parts import Part
from launch.prediction.tables import Columns
from vitscale.console import counted, log, progress
from vitscale.console.redaction import redact
from vitscale.distributed.devices import release_freed_memory
from vitscale.distributed.group import Group
from vitscale.evaluation.features import weights_digest
from vitscale.evaluation.prediction import Predictor
from vitscale.storage.locations import Location


def distinct(names: Sequence[str]) -> list[str]:
    """Without an input that is named twice, or that a search of another would find."""
    places: dict[Location, str] = {}
    for name in names:
        places.setdefault(Location.of(name).resolved(), name)

    def is_inside_another(place: Location) -> bool:
        folder = place
        while not (folder.name.startswith(".") or folder.parent == folder):
            if (folder := folder.parent) in places:
                return not is_dataset(folder) and not (is_folder(place) and is_dataset(place))
        return False

    return [name for place, name in places.items() if not is_inside_another(place)]


def write_predictions(
    predictor: Predictor, inputs: Inputs, output: Output, overwrite: bool, group: Group
) -> Record:
    """Collective."""
    settings = group.lead(lambda: _settings(predictor, inputs))
    record, parts = group.lead(lambda: _planned(inputs, output, settings, overwrite))
    if group.lead(lambda: output.is_current(record, parts)):
        log.info("The images have not changed since the last time. --overwrite labels them anew.")
    else:
        group.each(lambda: _label(predictor, inputs, output, parts, group))
        classes = predictor.info.classes
        columns = Columns(
            classes, min(predictor.top, len(classes)), predictor.threshold is not None
        )
        group.lead(lambda: output.claim(settings, overwrite))  # Hours may have passed.
        record = group.lead(lambda: output.publish(settings, parts, columns))
    group.lead(output.parts.folder.remove)
    return record


def _settings(predictor: Predictor, inputs: Inputs) -> dict[str, Any]:
    """All that decides the table but the images themselves, as it reads back from JSON."""
    info = predictor.info.model_dump(mode="json")
    return {
        "weights": weights_digest(predictor.model),
        "inputs": _digest([redact(name).rstrip("/") for name in inputs.names]),
        "classes": _digest(info["classes"]),
        "architecture": info["architecture"],
        "preprocessing": info["preprocessing"],
        "activation": info["loss"],
        "split": inputs.split,
        "top": predictor.top,
        "threshold": predictor.threshold,
        "precision": predictor.precision,
    }


def _planned(
    inputs: Inputs, output: Output, settings: dict[str, Any], overwrite: bool
) -> tuple[Record, list[Part]]:
    record, parts = output.claim(settings, overwrite), list[Part]()
    with progress("Listing the images", None) as advance:
        for part in output.parts.planned(inputs.entries(), _digest(settings)):
            if not parts:
                record.write(output.work)
            parts.append(part)
            advance(part.size)
    return record, parts


def _label(
    predictor: Predictor, inputs: Inputs, output: Output, parts: list[Part], group: Group
) -> None:
    world, missing = group.world, [part for part in parts if not part.is_done]
    total, left = (sum(part.size for part in each) for each in (parts, missing))
    resumed = f", of which an earlier attempt did {total - left:,}" * (left < total)
    log.info("Labelling %s%s.", counted(total, "image"), resumed)
    # Consecutive parts, so that a rank goes through as few compressed archives as it can.
    first, last = (math.ceil(len(missing) * (world.rank + n) / world.size) for n in (0, 1))
    mine = missing[first:last]
    groups = (map(inputs.image, output.parts.entries(part)) for part in mine)
    title = "images" if world.size == 1 else f"images on the first of {world.size} ranks"
    with (
        closing(predictor.predictions(groups)) as predictions,
        progress(title, sum(part.size for part in mine)) as advance,
    ):
        for part in mine:
            found = []
            for each in itertools.islice(predictions, part.size):
                found.append(each)
                advance(1)
            output.parts.save(part, found)
            release_freed_memory()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
