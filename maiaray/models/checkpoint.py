"""A safetensors checkpoint: checked from its headers, then read one shard at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from maiaray.errors import InputError
from maiaray.models.config import EMBEDDING, OUTPUT_HEAD, ModelConfig
from maiaray.models.jsonfile import LFS_ADVICE, LFS_POINTER
from maiaray.models.weight_files import weight_files

_FLOAT_TYPES = ("BF16", "F16", "F32")
_ALL = slice(None)


class Checkpoint:
    """The weights of one model. It pickles as paths, and each process maps a file only once."""

    def __init__(self, locations: Mapping[str, tuple[Path, str]]) -> None:
        """Take each tensor's file and its name there. `open` finds and checks them."""
        self._locations = locations
        self._mapped: dict[Path, Any] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._locations,)

    @classmethod
    def open(cls, folder: Path, config: ModelConfig) -> Self:
        """Check that every tensor of `config` is in `folder`, without reading any values."""
        # A worker may run in another directory.
        folder = folder.absolute()
        files = {folder / name: _map_file(folder / name) for name in weight_files(folder)}
        stored: dict[str, tuple[Path, str]] = {}
        for path, file in files.items():
            for name in file.offset_keys():
                if name in stored:
                    raise InputError(
                        f"Both {stored[name][0]} and {path.name} hold {name}, so they are not "
                        "parts of one checkpoint. Download the model again."
                    )
                stored[name] = (path, name)
        if config.tied_embeddings and OUTPUT_HEAD in stored:
            # Exporters keep either name of a tied pair.
            stored.setdefault(EMBEDDING, stored[OUTPUT_HEAD])

        shapes = config.tensor_shapes()
        if missing := [name for name in shapes if name not in stored]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"The checkpoint in {folder} lacks the tensor {missing[0]}{others}. "
                "Check that config.json and the weights belong to the same model."
            )
        locations = {name: stored[name] for name in shapes}
        for name, (path, stored_name) in locations.items():
            _check_tensor(files[path].get_slice(stored_name), shapes[name], f"{path}: {name}")
        locations.setdefault(OUTPUT_HEAD, locations[EMBEDDING])
        return cls(locations)

    def read(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> NDArray[Any]:
        """A BF16 copy of `tensor[rows, columns]`, or of `tensor[rows]` for a vector.

        With tied embeddings, `lm_head.weight` reads the embedding.
        """
        path, stored_name = self._locations[name]
        if path not in self._mapped:
            self._mapped[path] = _map_file(path)
        tensor = self._mapped[path].get_slice(stored_name)
        shape = tensor.get_shape()
        if len(shape) == 1 and columns != _ALL:
            raise ValueError(f"{name} is a vector and has no columns")

        # safetensors rejects bounds at or past the end, which an uneven split produces.
        spans = [range(size)[part] for size, part in zip(shape, (rows, columns), strict=False)]
        if not all(spans):
            return np.empty([len(span) for span in spans], dtype=ml_dtypes.bfloat16)
        shard = tensor[tuple(slice(span.start, span.stop, span.step) for span in spans)]
        return np.asarray(shard, dtype=ml_dtypes.bfloat16)


def _map_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing from the checkpoint. Download the model again.")
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise InputError(f"{path} {LFS_ADVICE}")
        return safe_open(path, framework="numpy")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        # In the hub's cache, deleting only the link would bring the same bytes back.
        target = path.resolve() if path.is_symlink() else "it"
        raise InputError(
            f"{path} is truncated or damaged ({error}). Delete {target} and download it again."
        ) from error


def _check_tensor(tensor: Any, shape: tuple[int, ...], label: str) -> None:
    if tensor.get_dtype() not in _FLOAT_TYPES:
        raise InputError(
            f"{label} is stored as {tensor.get_dtype()}, which is not supported. "
            f"Use a release in one of: {', '.join(_FLOAT_TYPES)}."
        )
    if tuple(tensor.get_shape()) != shape:
        raise InputError(
            f"{label} has the shape {tensor.get_shape()}, but the config needs {list(shape)}. "
            "Check that config.json and the weights belong to the same model."
        )
