"""Which files of a model's folder hold its weights."""

from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from maiaray.errors import InputError
from maiaray.inputs.json_fields import Fields, show

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[str]:
    """The single file, or else the files that the index names, whether or not they are there."""
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    require_weights(str(folder), names)
    return [SINGLE_FILE] if SINGLE_FILE in names else _indexed_files(folder / INDEX_FILE)


def require_weights(model: str, names: Collection[str]) -> None:
    """Refuse a model whose files, by their names, include no usable weights."""
    if SINGLE_FILE in names or INDEX_FILE in names:
        return
    by_suffix = {Path(name).suffix: name for name in sorted(names, reverse=True)}
    if name := by_suffix.get(".safetensors"):
        raise InputError(
            f"{model} has {name}, but neither {SINGLE_FILE} nor the {INDEX_FILE} that lists "
            "the parts of a split checkpoint. Use a complete copy in Hugging Face's layout."
        )
    for suffix in (".bin", ".pt", ".pth"):
        if name := by_suffix.get(suffix):
            raise InputError(
                f"{model} has its weights only as pickles ({name}), which can run code and are "
                "never loaded. Use a release in safetensors format, or convert this one."
            )
    raise InputError(
        f"{model} has no weights: there is no {SINGLE_FILE} or {INDEX_FILE}. "
        "Use a complete model in safetensors format, or `estimate`, which needs no weights."
    )


def _indexed_files(path: Path) -> list[str]:
    index = Fields.read(path)
    weight_map = index.section("weight_map")
    if not weight_map.values:
        raise index.invalid("weight_map", "an object that maps each tensor to its file")
    names = sorted({weight_map.text(tensor) for tensor in weight_map.values})
    for name in names:
        # Judged by spelling, since the hub's cache is made of links that do leave the folder.
        # Windows' rules cover both kinds of separator.
        spelt = PureWindowsPath(name)
        if spelt.anchor or ".." in spelt.parts or not name.isprintable():
            raise InputError(
                f"{path} names {show(name)}, which is not a file inside the model's folder. "
                "Move the file there and correct the index."
            )
    return names
