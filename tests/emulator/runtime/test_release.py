"""The cost cache is keyed by a hash of the source, which must cover all that a cost depends on."""

import grimp

from maiaray.emulator.runtime import release
from tests.helpers.paths import ROOT


def test_all_that_costs_import_is_hashed():
    graph = grimp.build_graph("maiaray", cache_dir=None)
    costs = "maiaray.serving.costs"
    used, unseen = set(), graph.find_descendants(costs)
    while unseen:
        used |= unseen
        imported = {each for own in unseen for each in graph.find_modules_directly_imported_by(own)}
        # An import of structs looks like one of the root package, which imports everything lazily.
        unseen = imported - used - {"maiaray"}
    assert "maiaray.emulator.chip.costs" in used
    files = [f"{each.removeprefix('maiaray.').replace('.', '/')}.py" for each in used]
    assert [each for each in files if not release.affects_costs(each)] == []


def test_declarations_of_compiled_code_are_hashed():
    """Some hold arithmetic, such as the booking of a resource."""
    package = ROOT / "maiaray"
    declarations = {each.relative_to(package).as_posix() for each in package.rglob("*.pxd")}
    assert declarations
    assert declarations <= set(release._sources())
