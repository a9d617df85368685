from collections.abc import Callable

import ml_dtypes
import numpy as np
import pytest

from maiaray.kernels.workspace import Workspace
from maiaray.lang import Kernel
from tests.helpers.awkward_chips import CHIPS, system_of


@pytest.fixture(params=CHIPS)
def space(request: pytest.FixtureRequest) -> Workspace:
    return Workspace(Kernel(system_of(request.param)))


@pytest.fixture
def normal() -> Callable[..., np.ndarray]:
    """Draws values that BF16 holds exactly."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.normal(size=shape).astype(ml_dtypes.bfloat16).astype(np.float64)
