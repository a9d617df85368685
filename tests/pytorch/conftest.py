import pytest
import torch

from maiaray.torch.rules.table import USERS


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    yield
    USERS.clear()
