"""What every command's result can do."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class JsonResult:
    def to_json(self) -> dict[str, Any]:
        """The fields, less any arrays, as plain data."""
        hidden = {each.name: None for each in fields(self) if not each.metadata.get("json", True)}
        plain = asdict(replace(self, **hidden))
        return {name: value for name, value in plain.items() if name not in hidden}
