"""The example families from users' files, and a small load to serve them with."""

from tests.helpers.paths import FIXTURES, ROOT

EXAMPLES, OWN = ROOT / "workloads/families", FIXTURES / "own"
NEOX, MORE = EXAMPLES / "gpt_neox.py", ROOT / "tests/helpers/own_code/families.py"
FILES = {"gpt-neox": NEOX, "gpt-neox-serial": NEOX, "gemma2": EXAMPLES / "gemma2.py"}
FILES |= dict.fromkeys(("gpt2", "cohere", "olmo", "phi"), MORE)
LOAD = {"count": 3, "input_tokens": 9, "output_tokens": 3, "max_batch": 2, "chunk_tokens": 16}
