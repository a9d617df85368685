"""The measurements of the real Maia 200, and how an emulated figure is judged against one."""

from collections.abc import Mapping
from dataclasses import dataclass

from maiaray.inputs.yaml_tree import parse_yaml
from maiaray.studies.measurements.residuals import Residual
from maiaray.systems.files import shipped_folder

SYSTEM = "maia200-paper"


@dataclass(frozen=True)
class Published:
    fields: Mapping[str, str]

    @property
    def value(self) -> float:
        return float(self.fields["measured"])

    def judge(self, emulated: float | None, remark: str = "") -> Residual:
        fields, relation = self.fields, self.fields.get("relation", "=")
        error = None if emulated is None else emulated / self.value - 1
        if error is not None and relation != "=":
            error = min(error, 0.0) if relation == ">=" else max(error, 0.0)
        tolerance = None
        if "factor" in fields:
            tolerance = 1 / float(fields["factor"]) - 1, float(fields["factor"]) - 1
        elif "tolerance" in fields:
            tolerance = -float(fields["tolerance"]), float(fields["tolerance"])
        fitted = f"{fields['fitted']} is fitted to it." if "fitted" in fields else ""
        return Residual(
            name=fields["name"],
            kind=fields["tag"],
            measured=self.value,
            emulated=emulated,
            unit=fields["unit"],
            error=error,
            fitted=bool(fitted),
            relation=relation,
            tolerance=tolerance,
            passed=tolerance and error is not None and tolerance[0] <= error <= tolerance[1],
            note=" ".join(filter(None, (fitted, fields.get("note"), remark))),
        )


def published_figures() -> dict[str, Published]:
    path = shipped_folder() / "measured" / "maia200.yaml"
    figures = parse_yaml(path.read_text("utf-8"), path.name, shipped=True).value
    assert isinstance(figures, dict)
    return {
        key: Published({name: str(field.value) for name, field in figure.value.items()})
        for key, figure in figures.items()
        if isinstance(figure.value, dict)
    }
