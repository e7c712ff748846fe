"""Downloads a model from the Hugging Face Hub: its settings first, and only then its weights."""

from collections.abc import Callable
from pathlib import Path

from vitscale.errors import UserError
from vitscale.storage.locations import Location
from vitscale.weights.files import read_settings

_SETTINGS = ("config.json", "preprocessor_config.json", "processor_config.json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model.fp16.safetensors")


def from_hub(name: str, check: Callable[[Location], object] | None = None) -> Location:
    """The folder of owner/name or owner/name@revision in Hugging Face's cache.

    `check` is given that folder before it holds the weights, and may raise.
    """
    repository = _Repository(name)
    for file in _SETTINGS:
        repository.fetch(file)
    if check and repository.folder:
        check(repository.folder)
    found = next(filter(repository.fetch, _WEIGHTS), None)
    if not (found and repository.folder):
        raise repository.error(
            repository.unreachable
            or "it has no model.safetensors. Pickled weights can run code and are never loaded: "
            "download the model, and give its folder to be told how to convert it."
        )
    if found.endswith(".json"):
        shards = set(read_settings(repository.folder / found).get("weight_map", {}).values())
        if missing := [shard for shard in sorted(shards) if not repository.fetch(shard)]:
            raise repository.error(repository.unreachable or f"it has no {missing[0]}")
    return repository.folder


class _Repository:
    """Files are asked for by name, as transformers does, since a mirror may not list them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._id, _, self._revision = name.partition("@")
        self.folder: Location | None = None
        self.unreachable = ""  # Why a file could not be asked for.

    def fetch(self, file: str) -> bool:
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        try:
            path = Path(hf_hub_download(self._id, file, revision=self._revision or None))
        except errors.LocalEntryNotFoundError as error:  # Offline, where it may as well not exist.
            self.unreachable = str(error).partition("\n")[0]
            return False
        except errors.EntryNotFoundError:
            return False
        except Exception as error:  # Its errors come from several libraries.
            raise self.error(str(error).partition("\n")[0]) from None
        if self.folder is None:  # It is named after the commit, which the other files must share.
            self.folder, self._revision = Location.of(path.parent), path.parent.name
        return True

    def error(self, cause: str) -> UserError:
        return UserError(f"Cannot get {self._name} from the Hugging Face hub: {cause}")
