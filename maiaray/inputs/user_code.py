"""Users' Python files: where they are, and how they travel."""

import ast
import builtins
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from maiaray.errors import InputError
from maiaray.inputs.text import read_text
from maiaray.inputs.user_errors import errors_explained

_EXAMPLE_FOLDERS = Path(__file__).parents[1:3]
"""Where workloads/ lies in a wheel, and in a checkout."""
_LIMIT_BYTES = 16 << 20
_MAIN = "_main_"


def find_shipped(name: str | os.PathLike[str]) -> Path:
    """The shipped workloads are found from any folder."""
    file = Path(name)
    shipped = [folder / file for folder in _EXAMPLE_FOLDERS if file.parts[:1] == ("workloads",)]
    own = file.expanduser()
    return next((each for each in (own, *shipped) if os.path.exists(each)), own)  # noqa: PTH110


def find_file(file: Path) -> Path:
    if not os.path.isfile(path := find_shipped(file)):  # noqa: PTH113
        raise InputError(f"There is no file {file}.")
    return path


def run_file(path: Path, name: str) -> dict[str, Any]:
    """What it defines. Unlike `runpy`, this reads it in any encoding that an editor saves."""
    module = ModuleType(name)
    module.__file__ = str(path)
    code = compile(read_text(path, _LIMIT_BYTES), str(path), "exec")
    # Dataclasses look their module up. Once it is gone again, classes are pickled whole.
    outer, sys.modules[name] = sys.modules.get(name), module
    try:
        exec(code, vars(module))
    finally:
        del sys.modules[name]
        if outer is not None:
            sys.modules[name] = outer
    return vars(module)


@dataclass(frozen=True)
class UserFile:
    """The text of a file, and of the neighbours that it imports.

    It runs from that text, so it runs alike on any machine and after any later edit. Its `repr`
    is a hash of the text, which files whatever is cached under the code that it came from.
    """

    path: str = field(repr=False)
    mark: str
    sources: Mapping[str, tuple[str, str]] = field(compare=False, repr=False)
    """By module: its file and its text."""

    @classmethod
    def read(cls, file: object, flag: str) -> "UserFile":
        if isinstance(file, UserFile):
            return file
        if not str(file).endswith(".py"):
            raise InputError(f"{flag} takes a Python file, whose name ends in .py; not {file!r}.")
        path = find_file(Path(str(file)))
        sources: dict[str, tuple[str, str]] = {}
        pending = {_MAIN: path}
        while pending:
            name, own = pending.popitem()
            sources[name] = str(own), read_text(own, _LIMIT_BYTES)
            with errors_explained(str(own), lambda _: False):
                imported = set(_imported(ast.parse(sources[name][1], own)))
            for top in imported - {"maiaray", *sys.stdlib_module_names}:
                pending |= {n: p for n, p in _neighbours(path.parent, top) if n not in sources}
        texts = sorted((name, text) for name, (_, text) in sources.items())
        return cls(str(path), hashlib.sha256(repr(texts).encode()).hexdigest(), sources)

    def __str__(self) -> str:
        return self.path

    def names(self) -> dict[str, Any]:
        """What it defines. A process runs it once."""
        package = "_users_" + hashlib.sha256(f"{self.path} {self.mark}".encode()).hexdigest()[:16]
        if package not in sys.modules:
            sys.meta_path.insert(0, _Importer(package, self.sources))
        with self.running():
            return vars(import_module(f"{package}.{_MAIN}"))

    def running(self) -> AbstractContextManager[None]:
        files = {file for file, _ in self.sources.values()}
        return errors_explained(self.path, files.__contains__)

    def line_of(self, function: object) -> str:
        code = getattr(function, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else f"{self.path}:1"


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _neighbours(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    """A module, or all of a package, with `__init__` as the last part of that one's name."""
    is_package = (folder / name / "__init__.py").is_file()
    for path in (folder / name).rglob("*.py") if is_package else [folder / f"{name}.py"]:
        if path.is_file():
            yield ".".join(path.relative_to(folder).with_suffix("").parts), path


class _Importer(MetaPathFinder, Loader):
    """Serves a file's modules as a package of their own, apart from other versions of them."""

    def __init__(self, package: str, sources: Mapping[str, tuple[str, str]]) -> None:
        self._package, self._sources = package, sources
        self._tops = {name.partition(".")[0] for name in sources}

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, name = fullname.partition(".")
        is_package = not name or any(each.startswith(f"{name}.") for each in self._sources)
        if package != self._package or not (is_package or name in self._sources):
            return None
        return ModuleSpec(fullname, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        if source := self._sources.get(f"{name}.__init__", self._sources.get(name)):
            own = vars(builtins) | {"__import__": self._import}
            vars(module).update(__file__=source[0], __builtins__=own)
            exec(compile(source[1], source[0], "exec"), vars(module))

    def _import(
        self, name: str, names: Any = None, _: Any = None, wanted: Any = (), level: int = 0
    ) -> ModuleType:
        if not level and name.partition(".")[0] in self._tops:
            names, level = {"__package__": self._package}, 1
        return builtins.__import__(name, names, None, wanted, level)
