"""PyTorch is optional. tests/pytorch has what needs it."""

import subprocess
import sys

SCRIPT = """
import sys
sys.modules["torch"] = None  # As if it were not installed.
import maiaray, maiaray.cli.main
for name in maiaray.__all__:
    getattr(maiaray, name)
print("all else works")
maiaray.torch.compile
"""


def test_only_maiaray_torch_needs_it_and_says_how_to_get_it():
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert ended.stdout == "all else works\n"
    assert ended.stderr.endswith("pip install '.[torch]'\n")
