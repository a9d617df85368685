"""What the commands that run a model share: its layout, its formats and its pages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypedDict

from maiaray.api.common.counts import require_count, require_number
from maiaray.errors import InputError
from maiaray.inputs.user_code import UserFile
from maiaray.kernels.vocabulary import Sampling
from maiaray.models.families.user import model_types
from maiaray.models.loading.source import load_config
from maiaray.models.parallel.layout import Layout, Pool, parse_pool
from maiaray.models.replacing.files import replacements_in
from maiaray.models.spec.generation_config import GenerationConfig
from maiaray.models.spec.model import ModelSpec
from maiaray.runner.deployment import Options
from maiaray.runner.job import Job
from maiaray.systems import Overrides, System, load_system

_MOST_PAGE_TOKENS, _MOST_MICRO_BATCHES, _MOST_PINNED = 1 << 12, 1 << 12, 0.9
_FABRIC = ("nic", "fabric", "tray", "rack", "pod", "switch")


File = str | os.PathLike[str]


class CodeOptions(TypedDict, total=False):
    """docs/guides/extending.md explains each."""

    family: File | None
    replacements: File | Sequence[File]
    checks: bool


class ModelOptions(CodeOptions, total=False):
    """docs/reference/models.md explains each."""

    tp: int
    pp: int
    ep: int
    replicas: int
    first_chip: int
    prefill: Pool | None
    decode: Pool | None
    micro_batches: int | None
    weights: str | None
    activations: str | None
    kv: str | None
    page_tokens: int
    pin: float
    generation_config: bool


@dataclass(frozen=True)
class Arrangement:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    replicas: int = 1
    first_chip: int = 0
    prefill: Pool | None = None
    decode: Pool | None = None
    micro_batches: int | None = None
    weights: str | None = None
    activations: str | None = None
    kv: str | None = None
    page_tokens: int = 16
    pin: float = 0
    generation_config: bool = True
    family: File | UserFile | None = None
    replacements: File | Sequence[File | UserFile] = ()
    checks: bool = True

    def __post_init__(self) -> None:
        """Users' files are read once, so that their text goes wherever this does."""
        vars(self).update(family=self.family_file, replacements=self._replacing_files)

    @property
    def family_file(self) -> UserFile | None:
        return None if self.family is None else UserFile.read(self.family, "--family")

    @property
    def _replacing_files(self) -> tuple[UserFile, ...]:
        given = self.replacements
        several = given if isinstance(given, list | tuple) else [given]
        return tuple(UserFile.read(each, "--replace") for each in several if each is not None)

    def config(self, model: File, draft: File | None = None) -> ModelSpec:
        """Raises InputError if a user's family is for neither model."""
        family = self.family_file
        config = load_config(model, family)
        if not self.generation_config:
            config = replace(config, generation=GenerationConfig())
        if family is None or config.family in (types := model_types(family)):
            return config
        if draft is None or load_config(draft, family).family not in types:
            raise InputError(
                f"{family} is for a `model_type` of {', '.join(types)}, but that of {model} is "
                f"{config.family}. Add it to MODEL_TYPES, or leave out --family."
            )
        return config

    def job(
        self,
        config: ModelSpec,
        system: str | os.PathLike[str] | System,
        overrides: Overrides,
        profile: str | None,
        sampling: Sampling = Sampling(),  # noqa: B008
    ) -> tuple[Job, System]:
        """The model on its chips, and the system whose fabric joins them."""
        fabric = load_system(system, overrides, profile)
        narrowing = config.narrowing.chosen(self.weights, self.activations, self.kv)
        pools = []
        for layout in self._layouts(config):
            own = fabric
            if layout.system is not None or layout.profile is not None:
                chip = load_system(layout.system or system, overrides, layout.profile or profile)
                own = _on_fabric(chip, fabric)
            pools.append((layout, own))
        micro, software = self.micro_batches, fabric.software
        if micro is None and software.kernel_launch_ps and all(each.pp == 1 for each, _ in pools):
            micro = 1  # Kernels that run one after another hide no messages.
        options = Options(
            narrowing,
            require_count("--page-tokens", self.page_tokens, 1, _MOST_PAGE_TOKENS),
            require_number("--pin", self.pin, 0, _MOST_PINNED),
            micro
            if micro is None
            else require_count("--micro-batches", micro, 1, _MOST_MICRO_BATCHES),
            sampling,
            replacements_in(self._replacing_files, bool(self.checks)),
        )
        return Job(config, fabric, pools, options), fabric

    def in_bf16(self) -> "Arrangement":
        pools = {
            name: vars(replace(parse_pool(f"--{name}", pool), weights=None, activations=None))
            for name, pool in (("prefill", self.prefill), ("decode", self.decode))
            if pool is not None
        }
        return replace(self, weights="bf16", activations="bf16", kv="bf16", **pools)  # type: ignore[arg-type]

    def settings(self, job: Job) -> dict[str, object]:
        """For the trace."""
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        given |= {
            "family": self.family and str(self.family),
            "replacements": list(map(str, self._replacing_files)),
        }
        for name, pool in (("prefill", job.prefill), ("decode", job.decode)):
            if given[name] is not None:
                own = {
                    "first_chip": job.chips[pool.plan.first_rank],
                    "profile": pool.system.profile,
                    **pool.plan.narrowing.names(),
                }
                given[name] = vars(pool.layout) | own | {"system": pool.system.name}
        return given | job.options.narrowing.names() | {"pin": job.options.pin}

    def _layouts(self, config: ModelSpec) -> list[Layout]:
        single = Layout(self.tp, self.pp, self.ep, self.replicas, self.first_chip)
        if self.prefill is None and self.decode is None:
            return [single.checked(config, "--{} {}")]
        if self.prefill is None or self.decode is None:
            raise InputError("Give both --prefill and --decode, such as tp=1 for a single chip.")
        if single != Layout(first_chip=0):
            raise InputError(
                "With --prefill and --decode, each has its own layout, as in --decode tp=4."
            )
        return [
            parse_pool(flag, pool).checked(config, f"{flag} {{}}={{}}")
            for flag, pool in (("--prefill", self.prefill), ("--decode", self.decode))
        ]


def _on_fabric(chip: System, fabric: System) -> System:
    """A launch starts all chips together, so its cost is the pod's too."""
    shared = (*(f"{section}." for section in _FABRIC), "control.launch")
    parameters = zip(chip.parameters, fabric.parameters, strict=True)
    return replace(
        chip,
        control=replace(chip.control, launch_ps=fabric.control.launch_ps),
        parameters=tuple(pod if own.key.startswith(shared) else own for own, pod in parameters),
        **{section: getattr(fabric, section) for section in _FABRIC},
    )
