#!/usr/bin/env bash
# Installs maiaray into a new environment and uses it from an empty folder, as a stranger would.
#
#   scripts/try_install.sh PYTHON WHEEL|SDIST|git+URL
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 PYTHON WHEEL|SDIST|git+URL" >&2; exit 2; }

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
unset PYTHONPATH
"$1" -m venv "$folder/environment"
"$folder/environment/bin/python" -m pip install --quiet --disable-pip-version-check "$2"
export PATH="$folder/environment/bin:$PATH"
mkdir "$folder/année 2"
cd "$folder/année 2"

maiaray generate HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 3 --tp 4 \
    --prompt "The planets of the solar system are Mercury, Venus," --out generation --json >text.json
maiaray run workloads/kernels/flash_attention.py --json >kernel.json
maiaray run workloads/models/cross_rack_kv_transfer.yaml >/dev/null
maiaray replay workloads/replays/training >/dev/null
maiaray validate --quick >/dev/null
maiaray report generation

python - <<'PYTHON'
import json
from pathlib import Path

import maiaray

package = Path(maiaray.__file__).parent
assert "environment" in package.parts and (package / "py.typed").exists(), package
generation = json.loads(Path("text.json").read_text())
assert (generation["text"], len(generation["actors"])) == (" Earth, Mars", 4), generation
assert json.loads(Path("kernel.json").read_text())["correct"]
assert "plotly" in Path("generation/report.html").read_text(encoding="utf-8")
PYTHON
echo "$2 works."
