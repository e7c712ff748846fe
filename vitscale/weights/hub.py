"""Downloads a model from the Hugging Face Hub: its settings first, and only then its weights."""

from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from vitscale.console.redaction import redact
from vitscale.errors import UserError, VitscaleError
from vitscale.storage.locations import Location, StorageError
from vitscale.weights.families.reading import Settings
from vitscale.weights.files import read_settings

_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "model.fp16.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def from_hub(name: str, check: Callable[[Location], object] | None = None) -> Location:
    """The folder of owner/name or owner/name@revision in Hugging Face's cache.

    `check` is given that folder before it holds the weights, and may raise.
    """
    repository = _Repository(name)
    repository.fetch("config.json")
    if check and repository.folder:
        check(repository.folder)
    if "architecture" not in repository.settings("config.json"):  # timm's has the preprocessing.
        has_processor = repository.fetch("preprocessor_config.json")
        if not (has_processor and _is_offline()):  # Others' downloads often leave this one out.
            repository.fetch("processor_config.json")
    found = next(filter(repository.fetch, _WEIGHTS), None)
    if not (found and repository.folder):
        raise repository.refusal(
            "found neither a model.safetensors nor a pytorch_model.bin. Check the name's spelling, "
            "and for a private model your token in HF_TOKEN. If its weights have another name, "
            "download them and give that file:\n"
            f"  hf download {repository.id} --local-dir {repository.id.rpartition('/')[2]}"
        )
    if found.endswith(".json"):
        for shard in sorted(set(repository.settings(found).get("weight_map", {}).values())):
            if not repository.fetch(shard):
                raise repository.refusal(f"it has no {shard}.")
    return repository.folder


class _Repository:
    """A model's repository on the Hub.

    Files are asked for by name, as transformers does, since a mirror may not list them.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.id, _, self._revision = name.partition("@")
        self.folder: Location | None = None

    def fetch(self, file: str) -> bool:
        """Downloads a file, and returns whether it exists.

        Only the Hub's "not found", fresh or cached, denies that.
        """
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        try:
            path = Path(hf_hub_download(self.id, file, revision=self._revision or None))
        except Exception as error:  # Its errors come from several libraries.
            if failure := self._failure(file, error):
                raise failure from None
            return False
        if self.folder is None:  # It is named after the commit, which the other files must share.
            self.folder, self._revision = Location.of(path.parent), path.parent.name
        return True

    def settings(self, file: str) -> Settings:
        return read_settings(self.folder / file) if self.folder else {}

    def refusal(self, cause: str) -> UserError:
        return UserError(f"Cannot get {self._name} from the Hugging Face Hub: {cause}")

    def _failure(self, file: str, error: BaseException) -> VitscaleError | None:
        """What to report, or None if the error means that the repository has no such file."""
        from huggingface_hub import _CACHED_NO_EXIST, errors, try_to_load_from_cache

        if isinstance(error, errors.HFValidationError):
            return self.refusal("a model's name looks like hf://owner/name. Check its spelling.")
        if isinstance(error, errors.RevisionNotFoundError):
            return self.refusal(f"it has no revision {self._revision}. Check its spelling.")
        if (
            try_to_load_from_cache(self.id, file, revision=self._revision or None)
            is _CACHED_NO_EXIST
        ):
            return None
        if isinstance(error, errors.LocalEntryNotFoundError):  # Its cause is the Hub's answer.
            error = error.__cause__ or error
        status = getattr(getattr(error, "response", None), "status_code", None)
        is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if is_denied or isinstance(error, errors.RepositoryNotFoundError):
            return self.refusal(
                f"it is gated, private or does not exist (HTTP {status}). Check the name's "
                f"spelling. If that is right, ask for access at https://huggingface.co/{self.id}, "
                "and give your token with `hf auth login` or in HF_TOKEN."
            )
        if status == HTTPStatus.NOT_FOUND:
            return None
        if _is_offline():
            return self.refusal(
                f"HF_HUB_OFFLINE is set, and the cache does not know its {file}. Run this where "
                f"the Hub can be reached:\n  HF_HUB_OFFLINE=0 vitscale info hf://{self._name}"
            )
        cause = redact(str(error).strip().partition("\n")[0])
        return StorageError(
            f"Cannot get {file} of {self._name} from the Hugging Face Hub. Try again later: {cause}"
        )


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE
