import pytest
from support import SMOLLM, download


@pytest.fixture(scope="session")
def smollm():
    return download(SMOLLM)
