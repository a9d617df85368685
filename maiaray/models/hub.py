"""Models from the Hugging Face hub, kept in the cache that other tools share."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging
from huggingface_hub.utils.tqdm import tqdm

from maiaray.errors import HostError, InputError, MaiarayError
from maiaray.models.chat_template import SETTINGS_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE
from maiaray.models.config import ModelConfig
from maiaray.models.config_file import CONFIG_FILE, GENERATION_FILE, read_config
from maiaray.models.tokenizer import TOKENIZER_FILE
from maiaray.models.weight_files import INDEX_FILE, SINGLE_FILE, require_weights, weight_files
from maiaray.user_code import UserFile

_SMALL_FILES = [
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    TOKENIZER_FILE,
    SETTINGS_FILE,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
]


class UnknownModelError(InputError):
    """The hub has no model of that name, or hides it from this user."""


class _UnreachableError(InputError):
    """The hub gave no answer."""


def fetch_config(name: str, family: UserFile | None = None) -> ModelConfig:
    """Read a model's config.json, downloading nothing else."""
    with _hub_calls(name):
        path = _cached_file(name, CONFIG_FILE)
        if path is None:
            _list_files(name)
            path = huggingface_hub.hf_hub_download(name, CONFIG_FILE, tqdm_class=_HiddenBar)
    return read_config(Path(path), name, family)


def fetch_small_files(name: str) -> Path:
    """The cache's folder for a model, with its config and tokenizer."""
    with _hub_calls(name):
        if (config := _cached_file(name, CONFIG_FILE)) and _has_small_files(
            name, Path(config).parent
        ):
            return Path(config).parent
        _list_files(name)
        return _download_small_files(name)


def fetch_snapshot(
    name: str,
    *,
    progress: bool,
    before_download: Callable[[], object] = lambda: None,
    family: UserFile | None = None,
) -> Path:
    """The cache's folder for a model, with its config, tokenizer and safetensors weights."""
    with _hub_calls(name):
        cached = _cached_weights(name)
        if cached and _has_small_files(name, cached):
            return cached
    before_download()
    try:
        with _hub_calls(name):
            return _download(name, progress, family)
    except _UnreachableError:
        # Another tool may have cached weights without a tokenizer, and they run on token ids.
        if cached:
            return cached
        raise


def _cached_file(name: str, filename: str) -> str | None:
    path = huggingface_hub.try_to_load_from_cache(name, filename)
    return path if isinstance(path, str) else None


def _cached_weights(name: str) -> Path | None:
    config = _cached_file(name, CONFIG_FILE)
    if config is None:
        return None
    folder = Path(config).parent
    if not (folder / SINGLE_FILE).exists() and not (folder / INDEX_FILE).exists():
        return None
    return folder if all((folder / part).exists() for part in weight_files(folder)) else None


def _has_small_files(name: str, folder: Path) -> bool:
    # A snapshot download leaves the repository's listing in the cache, which tells a file that
    # was never fetched from one that does not exist. File-by-file downloads leave none.
    try:
        listed = {file.path for file in huggingface_hub.get_cached_repo_tree(name)}
    except errors.CachedRepoTreeNotFoundError:
        listed = {TOKENIZER_FILE, SETTINGS_FILE}
    return all((folder / file).exists() for file in _SMALL_FILES if file in listed)


def _list_files(name: str) -> list[str]:
    # Downloads retry for half a minute when there is no network; this call fails at once.
    info = huggingface_hub.model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = [file.rfilename for file in info.siblings or [] if "/" not in file.rfilename]
    if CONFIG_FILE not in files:
        raise InputError(
            f"{name} has no {CONFIG_FILE}. Use a release of the model in transformers' format."
        )
    return files


def _download_small_files(name: str) -> Path:
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=_SMALL_FILES, tqdm_class=_HiddenBar)
    )


def _download(name: str, progress: bool, family: UserFile | None) -> Path:
    require_weights(name, _list_files(name))
    folder = _download_small_files(name)
    # A model that cannot run is refused before its gigabytes are fetched.
    read_config(folder / CONFIG_FILE, name, family)
    # Going by the index skips second copies of the weights, such as consolidated.safetensors.
    for part in weight_files(folder) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]:
        if "/" in part or not part.endswith(".safetensors"):
            raise InputError(
                f"{name} keeps weights in {part}, but only top-level safetensors files are "
                f"fetched. Run `hf download {name}` first."
            )
        # The folder is named after its commit, so all parts come from the same one.
        huggingface_hub.hf_hub_download(
            name, part, revision=folder.name, tqdm_class=_ShownBar if progress else _HiddenBar
        )
    return folder


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


class _ShownBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"disable": False, "file": sys.stderr}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


@contextmanager
def _hub_calls(name: str) -> Iterator[None]:
    """Silence the library's notices, and turn its failures into messages."""
    level = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MaiarayError:
        raise
    # Besides its own errors, the library lets through those of its HTTP and Xet clients.
    except Exception as error:
        raise _explain(name, error) from error
    finally:
        logging.set_verbosity(level)


def _explain(name: str, error: BaseException) -> MaiarayError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UnknownModelError(
            f"Unknown model {name!r}: there is no such folder, and no such model on Hugging Face. "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = error.response.url.path.rpartition("/")[2]
        return InputError(f"{name} is incomplete: it has no {file}. Use another release of it.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return _UnreachableError(
            f"{name} is not fully cached, and HF_HUB_OFFLINE forbids downloading it. "
            "Unset that variable, or give a folder that holds the model."
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403):
            return InputError(
                f"{constants.ENDPOINT} refused access to {name} (HTTP {status}). "
                "Check the name, and that HF_TOKEN or `hf auth login` gives access to it."
            )
        reason = f"HTTP {status}"
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return HostError(
            f"Cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HUB_CACHE to a writable folder."
        )
    return _UnreachableError(
        f"{name} is not fully cached, and downloading it from {constants.ENDPOINT} failed "
        f"({reason}). Check the network and try again, or give a folder that holds the model."
    )
