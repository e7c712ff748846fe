"""A contact sheet: samples as the paper's training loader gives them, under their labels."""

import io

from PIL import Image, ImageDraw

from vitscale.config.data_settings import AugmentSettings
from vitscale.data.manifest import Dataset
from vitscale.data.order import SampleOrder
from vitscale.data.reader import SplitReader
from vitscale.data.transforms import TrainTransform

_COLUMNS, _ROWS, _SIDE, _CAPTION = 6, 4, 224, 22


def contact_sheet(dataset: Dataset, split: str) -> bytes:
    reader = SplitReader(dataset, split)
    count = min(len(reader), _COLUMNS * _ROWS)
    samples = reader.read(
        SampleOrder(len(reader), seed=0, block=1 + len(reader) // 10**6)(range(count))
    )
    transform = TrainTransform((_SIDE, _SIDE), AugmentSettings(), seed=0)
    sheet = Image.new(
        "RGB", (_COLUMNS * _SIDE, -(-count // _COLUMNS) * (_SIDE + _CAPTION)), "white"
    )
    for number, sample in enumerate(filter(None, samples)):
        tile = Image.new("RGB", (_SIDE, _CAPTION + _SIDE), "white")
        tile.paste(Image.fromarray(transform(sample.image, number)), (0, _CAPTION))
        caption = ", ".join(dataset.classes[label] for label in sample.labels)
        ImageDraw.Draw(tile).text((3, 4), caption[:60], "black", font_size=14)
        sheet.paste(tile, (number % _COLUMNS * _SIDE, number // _COLUMNS * (_SIDE + _CAPTION)))
    file = io.BytesIO()
    sheet.save(file, "JPEG", quality=85)
    return file.getvalue()
