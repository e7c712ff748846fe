"""--exclude: finds copies of a test set's images, even resized or recompressed.

An image's signature is the low frequencies of its grey thumbnail, each scaled up by its
frequency. Unscaled, the broadest gradients would dominate, and all skies would match.
"""

import hashlib
from collections.abc import Sequence

import cv2
import numpy as np

from data_prep.images import decode_fully
from data_prep.scaling import stated_scaling
from data_prep.shard_job import ShardJob, content_key, read_json, write_json
from data_prep.sources.items import items
from data_prep.sources.source import Source
from vitscale.console import counted, log
from vitscale.data.images import BadImageError
from vitscale.errors import UserError

_SIDE, _BAND = 32, 12
_WEIGHTS = np.hypot(*np.mgrid[:_BAND, :_BAND]).astype(np.float32)
MIN_SIMILARITY = 0.95
_MAX_COLOUR_SHIFT = 8  # Of 255, in the mean of any channel.
_FLAT = 200  # Below this norm a signature would be compression noise.


def signature(pixels: np.ndarray) -> np.ndarray:
    """The mean colour, then a unit vector (or zeros for a flat image)."""
    thumbnail = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    pattern = (
        cv2.dct(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY))[:_BAND, :_BAND] * _WEIGHTS
    ).ravel()
    norm = np.linalg.norm(pattern)
    return np.concatenate([thumbnail.mean((0, 1)), pattern / norm if norm > _FLAT else 0 * pattern])


def prepare_exclusions(job: ShardJob) -> str | None:
    """Store the signatures of every --exclude source, and return their key."""
    if not job.exclude:
        return None
    names: list[str] = []
    digests, signatures, scaling = [], [], stated_scaling(job)
    for where in job.exclude:
        source, before = Source(where), len(names)
        for piece, copy in source.pieces(skip=job.root):
            for name, _, data, _ in items(source, piece, copy):
                try:
                    if isinstance(data, bytes):
                        signatures.append(signature(decode_fully(data, 2 * _SIDE, scaling).pixels))
                        names.append(f"{source.given.name}/{name}")
                        digests.append(hashlib.sha256(data).hexdigest())
                except BadImageError:
                    continue
        if len(names) == before:
            raise UserError(f"--exclude {source.given} holds no readable image.")
        log.info(
            "Excluding copies of %s in %s", counted(len(names) - before, "image"), source.given
        )
    key = content_key([names, digests, scaling])
    (job.work / f"{key}.signatures").write(np.stack(signatures).astype("<f4").tobytes())
    write_json(job.work / f"{key}.names", [names, digests])
    return key


class Exclusions:
    def __init__(self, job: ShardJob, key: str) -> None:
        self._names, digests = read_json(job.work / f"{key}.names")
        self._by_digest = dict(zip(digests, self._names, strict=True))
        stored = np.frombuffer((job.work / f"{key}.signatures").read(), "<f4")
        self._colours, self._patterns = np.split(stored.reshape(len(self._names), -1), [3], axis=1)

    def exact(self, data: bytes) -> str | None:
        return self._by_digest.get(hashlib.sha256(data).hexdigest())

    def matches(self, signatures: Sequence[np.ndarray]) -> list[str | None]:
        """For each signature, the name of the excluded image that it is a copy of, if any."""
        found: list[str | None] = []
        for start in range(0, len(signatures), 128):
            colours, patterns = np.split(np.stack(signatures[start : start + 128]), [3], axis=1)
            for colour, similarity in zip(colours, patterns @ self._patterns.T, strict=True):
                near = np.flatnonzero(similarity >= MIN_SIMILARITY)
                near = near[np.abs(self._colours[near] - colour).max(1) <= _MAX_COLOUR_SHIFT]
                found.append(self._names[near[similarity[near].argmax()]] if len(near) else None)
        return found
