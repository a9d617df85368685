"""Compiles each module that has a .pxd beside it, and ships the data folders in the package."""

import os
from pathlib import Path

from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext

DATA_FOLDERS = ("topology", "workloads")

SHARED = "maiaray._cython"
"""Cython's own helpers, which would otherwise be most of every module to compile."""

SANITIZER = ["-fsanitize=address,bounds", "-fno-sanitize-recover=all"]
"""For `make test-asan`. `bounds` checks the arrays within a struct, which `address` cannot."""

DIRECTIVES = {
    "language_level": 3,
    # Annotations are for mypy; C types come from the .pxd files alone.
    "annotation_typing": False,
    "infer_types": True,
    # A wrapped time or a stray index would give a wrong result silently.
    "boundscheck": True,
    "overflowcheck": True,
    "wraparound": False,
    "initializedcheck": False,
    "auto_pickle": False,
}


class CythonBuild(build_ext):
    """Translates to C only when compiling, so that metadata and source archives need no C."""

    def run(self) -> None:
        # pip compiles an editable install in a throwaway folder; the next build would start over.
        if self.inplace:
            self.build_lib = "build/inplace"
        super().run()

    def build_extensions(self) -> None:
        from Cython.Build import cythonize

        self.parallel = self.parallel or os.cpu_count() or 1
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            compiler_directives=DIRECTIVES,
            nthreads=self.parallel,
            force=self.force,
            shared_utility_qualified_name=SHARED,
        )
        sources = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]
        super().build_extensions()


def compiled_modules() -> list[Extension]:
    sources = (path.with_suffix(".py") for path in sorted(Path("maiaray").rglob("*.pxd")))
    modules = {
        ".".join(source.with_suffix("").parts): [source.as_posix()]
        for source in sources
        if source.exists()
    }
    return [Extension(name, own, **flags(own)) for name, own in {SHARED: [], **modules}.items()]


def flags(sources: list[str]) -> dict[str, list[str]]:
    if "MAIARAY_ASAN" in os.environ:
        compiling = ["-O0", "-g1", "-DMAIARAY_ASAN", *SANITIZER]
        return {"extra_compile_args": compiling, "extra_link_args": SANITIZER}
    return {"extra_compile_args": ["-O3" if sources else "-O1", "-g0"]}


def data_packages() -> list[str]:
    patterns = [pattern for folder in DATA_FOLDERS for pattern in (folder, f"{folder}.*")]
    return [f"maiaray.{name}" for name in find_namespace_packages(include=patterns)]


# Cython's worker processes import this file again on macOS.
if __name__ == "__main__":
    setup(
        packages=[*find_packages(include=["maiaray", "maiaray.*"]), *data_packages()],
        package_dir={"maiaray": "maiaray"} | {f"maiaray.{name}": name for name in DATA_FOLDERS},
        package_data={
            "": [
                "py.typed",
                "*.pxd",
                "*.pyi",
                "*.json",
                "*.md",
                "*.yaml",
                "*.css",
                "*.jinja",
                "*.js",
                "*.cm",
                "*.csv",
                "*.et",
            ]
        },
        ext_modules=compiled_modules(),
        cmdclass={"build_ext": CythonBuild},
    )
