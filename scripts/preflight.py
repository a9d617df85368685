"""Names what this machine lacks, before anything is built.

It keeps to syntax that Python 2.7 accepts, so that an old Python gets a message too.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile

OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON_OF_RAY = (3, 14)
PLATFORMS = [("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")]
CHOOSE_PYTHON = "Name another with: make PYTHON=python3.12"


def platform_problem():
    system, machine = platform.system(), platform.machine()
    if (system, machine) not in PLATFORMS:
        found = "%s on %s" % ("macOS" if system == "Darwin" else system, machine)
    elif sys.maxsize < 2**32:
        found = "A 32-bit Python"
    elif system == "Linux" and "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
        found = "Linux with musl"
    else:
        return None
    return found + (
        " is not supported. maiaray runs where Ray has wheels:"
        " Linux with glibc on x86-64 or arm64, and macOS on arm64."
    )


def python_problem():
    if sys.version_info < OLDEST_PYTHON:
        needed = "%d.%d or later" % OLDEST_PYTHON
        found = platform.python_version()
        return "Python %s is too old: maiaray needs %s. %s" % (found, needed, CHOOSE_PYTHON)
    if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "Ray has wheels only for standard CPython, with the GIL. " + CHOOSE_PYTHON
    return None


def venv_problem():
    for module in ("venv", "ensurepip"):
        try:
            __import__(module)
        except ImportError:
            advice = "On Debian or Ubuntu: apt install python%d.%d-venv" % sys.version_info[:2]
            return "This Python has no %s module. %s" % (module, advice)
    return None


def headers_problem():
    folder = sysconfig.get_path("include")
    if os.path.exists(os.path.join(folder, "Python.h")):
        return None
    advice = "On Debian or Ubuntu: apt install python%d.%d-dev" % sys.version_info[:2]
    return "Python's C headers are missing: there is no Python.h in %s. %s" % (folder, advice)


def compiler_problem():
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    if platform.system() == "Darwin":
        advice = "Install one with: xcode-select --install"
    else:
        advice = "On Debian or Ubuntu: apt install build-essential"
    if shutil.which(compiler[0]) is None:
        return "The C compiler `%s` was not found; CC can name another. %s" % (compiler[0], advice)
    # Being there is not enough: macOS has a stand-in, and gcc installs without C's headers.
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "probe.c"), "w") as source:
            source.write("#include <stdlib.h>\nint main(void) { return EXIT_SUCCESS; }\n")
        compiler.extend([source.name, "-o", os.path.join(folder, "probe")])
        result = subprocess.run(compiler, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return None
    message = "The C compiler `%s` cannot build a program. %s\n%s"
    return (message % (compiler[0], advice, result.stderr)).strip()


def problems():
    # The later checks need a supported Python, and are beside the point without one.
    for checks in (
        (platform_problem, python_problem),
        (venv_problem, headers_problem, compiler_problem),
    ):
        found = [problem for problem in (check() for check in checks) if problem]
        if found:
            return found
    return []


def main():
    found = problems()
    for problem in found:
        sys.stderr.write(problem + "\n")
    # Only a note, because a later Ray will catch up.
    if not found and sys.version_info[:2] > NEWEST_PYTHON_OF_RAY:
        note = "Ray may have no wheels yet for a Python after %d.%d. " % NEWEST_PYTHON_OF_RAY
        sys.stderr.write(note + CHOOSE_PYTHON + "\n")
    return 2 if found else 0


if __name__ == "__main__":
    sys.exit(main())
