"""`predict --out`: the first rank lists the images, all label parts, and the first joins them."""

import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from vitscale.console import counted, log, progress
from vitscale.console.redaction import redact
from vitscale.data.files import ImageFile
from vitscale.distributed.group import Group
from vitscale.distributed.world import World
from vitscale.evaluation.embed import weights_digest
from vitscale.evaluation.parts import PartWriter
from vitscale.evaluation.predict.inputs import Inputs, is_dataset, is_folder
from vitscale.evaluation.predict.output import Output, Record
from vitscale.evaluation.predict.parts import Part, PartStore
from vitscale.evaluation.predict.predictor import Predictor
from vitscale.evaluation.predict.tables import Columns
from vitscale.evaluation.reuse import digest
from vitscale.storage.locations import Location


def distinct(names: Sequence[str]) -> list[str]:
    """The inputs, without any that is named twice or that a search of another would find."""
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
    """Labels the images that have no stored result, and writes the table. Collective."""
    settings = group.on_leader(lambda: _settings(predictor, inputs))
    writer, record, parts = group.on_leader(lambda: _planned(inputs, output, settings, overwrite))
    if group.on_leader(lambda: output.is_current(record, parts)):
        log.info("The images have not changed since the last time. --overwrite labels them anew.")
    else:
        total, left = sum(part.size for part in parts), sum(part.left for part in parts)
        resumed = f", of which an earlier attempt did {total - left:,}" if left < total else ""
        log.info("Labelling %s%s.", counted(total, "image"), resumed)
        missing = [part for part in parts if part.left]
        writer.complete(missing, partial(_labelled, predictor, inputs, output.parts), group)
        classes = predictor.info.classes
        columns = Columns(
            classes, min(predictor.top, len(classes)), predictor.threshold is not None
        )
        group.on_leader(writer.check)
        group.on_leader(lambda: output.check(settings, overwrite))  # Hours may have passed.
        record = group.on_leader(lambda: output.publish(record.settings, parts, columns, writer))
    group.on_leader(lambda: _tidy(output.parts, parts if record.unreadable else [], writer))
    return record


def _settings(predictor: Predictor, inputs: Inputs) -> dict[str, Any]:
    """All that decides the table but the images themselves, as it reads back from JSON."""
    info = predictor.info.model_dump(mode="json")
    return {
        "weights": weights_digest(predictor.model),
        "inputs": digest([redact(name).rstrip("/") for name in inputs.names]),
        "classes": digest(info["classes"]),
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
) -> tuple[PartWriter, Record, list[Part]]:
    record, entries, parts = output.check(settings, overwrite), inputs.entries(), list[Part]()
    first = next(entries)  # Inputs with no images are refused before anything is written.
    writer = PartWriter.taking_over(output.table, output.work)
    record.write(output.work)
    with progress("Listing the images", None) as advance:
        listed = itertools.chain([first], entries)
        for part in output.parts.planned(listed, digest(record.settings), writer):
            parts.append(part)
            advance(part.size)
    return writer, record, parts


def _labelled(
    predictor: Predictor, inputs: Inputs, store: PartStore, parts: Sequence[Part]
) -> Generator[tuple[Location, bytes], None, None]:
    """Each part's file, with new predictions for the images that have none to reuse."""

    def left_of(part: Part) -> Iterator[ImageFile]:
        kept = store.reusable(part, entries := store.entries(part))
        return (inputs.image(entry) for row, entry in enumerate(entries) if row not in kept)

    ranks = World.from_environment().size
    title = "images" if ranks == 1 else f"images on the first of {ranks} ranks"
    with (
        closing(predictor.predictions(map(left_of, parts))) as predictions,
        progress(title, sum(part.left for part in parts)) as advance,
    ):
        for part in parts:
            found = store.reusable(part, store.entries(part))
            for row in range(part.size):
                if row not in found:
                    found[row] = next(predictions)
                    advance(1)
            yield store.labels(part), json.dumps([found[row] for row in sorted(found)]).encode()


def _tidy(store: PartStore, kept: Sequence[Part], writer: PartWriter) -> None:
    """Deletes the parts that are not `kept`, and releases the lock.

    While some files are unreadable the parts stay, so that a rerun tries only those files.
    """
    writer.check()
    if kept:
        store.keep_only(kept)
    else:
        store.folder.remove()
    writer.release()
