"""The part of a job script that runs its tasks in a container, under pyxis or Apptainer."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launch.slurm.sbatch import ask_slurm, shell_array, shell_words
from vitscale.config.schema import Recipe
from vitscale.console import log
from vitscale.errors import UserError
from vitscale.runs.folder import RunFolder
from vitscale.storage.locations import Location

IMAGE_VITSCALE = ["python3", "-m", "vitscale"]  # Found on the image's PATH.


@dataclass(frozen=True)
class Container:
    """A container image, its runtime, and the paths that a job mounts in it."""

    image: str
    runtime: str
    mounts: Sequence[str]  # Each has the same path inside as outside.
    created: Sequence[str]  # Folders that the job makes on each node, so that they can be mounted.
    sources: Sequence[str]  # Mounted if they exist. A run that has begun has its own copies.

    @classmethod
    def of(
        cls,
        image: str | None,
        runtime: str | None,
        mounts: Sequence[str],
        recipe_name: str,
        recipes: Sequence[Recipe],
        output: str | None,
    ) -> Self | None:
        """The container for a job, or None with no image.

        It mounts what the recipes read and `output`, where they write.
        """
        if not image:
            if runtime or mounts:
                raise UserError("--container-runtime and --mount need --container IMAGE.")
            return None
        runtime = runtime or _runtime_for(image)
        read, written, sources = [".", *mounts], [output], []
        if Path(recipe_name).is_file():
            sources.append(str(Path(recipe_name).parent))
        for recipe in recipes:
            names = recipe.transfer.classes, recipe.objective.get("teacher_classes")
            read += [*recipe.datasets, *filter(None, names)]
            # A checkpoint's recipe is in its run's folder, which also outlasts it.
            for weights in filter(None, (*recipe.weights, recipe.fork)):
                sources.append(RunFolder.of_fork(Location.of(weights)).root.url)
            written += [recipe.data.cache_dir, _database_folder(recipe)]
        created = _local_paths(written)
        paths = _mount_points([*_local_paths(read), *created])
        others = [p for p in _mount_points([*paths, *_local_paths(sources)]) if p not in paths]
        return cls(_image_for(runtime, image), runtime, paths, created, others)

    def shell_lines(self) -> list[str]:
        """Lines that prepare the nodes, and set `container` to the words between srun and task."""
        image, mounts = shell_words([self.image, ",".join(f"{p}:{p}" for p in self.mounts)])
        lines = [
            "# The image has its own Python and compilers.",
            "unset PYTHONPATH PYTHONHOME VIRTUAL_ENV CC CXX CUDA_HOME",
            "export PYTHONNOUSERSITE=1",
            f"mounts={mounts}",
        ]
        if self.created:
            lines.append(f"srun mkdir -p {' '.join(shell_words(self.created))}")
        for path in shell_words(self.sources):
            lines.append(f"if [[ -e {path} ]]; then mounts+=,{path}:{path}; fi")
        if self.runtime != "pyxis":  # Apptainer shares /dev, and with it InfiniBand, by itself.
            words = [f"{self.runtime} exec --nv", '--bind "$mounts"', '--pwd "$PWD"', image]
            return [*lines, shell_array("container", words)]
        words = [
            f"--container-image={image}",
            '--container-mounts="$mounts"',
            '--container-workdir="$PWD"',
            "--container-mount-home",
        ]
        return [
            *lines,
            "if [[ -d /dev/infiniband ]]; then mounts+=,/dev/infiniband:/dev/infiniband; fi",
            "export NVIDIA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES:-all}",
            "export NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}",
            shell_array("container", words),
        ]


def _runtime_for(image: str) -> str:
    """The runtime that reads this kind of image, or for a registry's image the one that is here."""
    if image.lower().endswith((".sqsh", ".sqfs", ".squashfs")) or "#" in image:
        return "pyxis"
    apptainer = next(filter(shutil.which, ("apptainer", "singularity")), None)
    if _is_path(image) or re.match(r"(library|oras|shub)://", image):
        return apptainer or "apptainer"  # A --setup line may load it.
    if "--container-image" in ask_slurm("srun", "--help").stdout:
        return "pyxis"
    if not apptainer:
        log.warning(
            "Neither pyxis nor Apptainer was found here, so the job assumes pyxis. "
            "Choose with --container-runtime."
        )
    return apptainer or "pyxis"


def _image_for(runtime: str, image: str) -> str:
    """The image's name as that runtime spells it."""
    if _is_path(image):
        path = Location.of(image)
        if not path.exists():
            log.warning(
                "There is no image at %s here. The job fails unless the nodes have it.", path
            )
        return path.url
    if runtime == "pyxis":
        return image.removeprefix("docker://")
    log.warning("Each rank will fetch the image. `%s pull` makes one file for all.", runtime)
    return image if "://" in image else f"docker://{image}"


def _is_path(image: str) -> bool:
    suffixes = (".sif", ".simg", ".sqsh", ".sqfs", ".squashfs")
    named_so = image.startswith(("/", ".", "~")) or image.lower().endswith(suffixes)
    return "://" not in image and (named_so or Path(image).exists())


def _database_folder(recipe: Recipe) -> str | None:
    uri = recipe.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    if recipe.tracking.enabled and uri.startswith("sqlite:///"):
        return str(Path(uri.removeprefix("sqlite:///")).parent)
    return None


def _local_paths(places: Iterable[str | None]) -> list[str]:
    locations = [Location.of(place) for place in places if place]
    return sorted({location.url for location in locations if location.is_local})


def _mount_points(paths: Sequence[str]) -> list[str]:
    """The fewest mounts that show each path, and what it links to."""
    wanted = {Path(form(path)) for path in paths for form in (os.path.normpath, os.path.realpath)}
    outermost = sorted(str(path) for path in wanted if not wanted.intersection(path.parents))
    for path in outermost:
        if re.search(r"[,:\n]", path):
            raise UserError(
                f"A container cannot mount {path!r}, which has a comma, a colon or a line break. "
                "Add --mount with a folder above it."
            )
    return outermost
