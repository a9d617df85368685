"""What the tests of a model's files share."""

import json

from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_json

TINY_MODELS = sorted(path.parent.name for path in FIXTURES.glob("*/facts.json"))
EMBEDDING = "model.embed_tokens.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 180000\n"
ABSENT = object()


def edit_json(path, **changes):
    values = read_json(path) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}))
    return path
