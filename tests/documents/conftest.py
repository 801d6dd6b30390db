import pytest
from document_files import HANDBOOK, teacher


@pytest.fixture
def handbook(tmp_path):
    (path := tmp_path / "handbook.md").write_text(HANDBOOK, "utf-8")
    return path


@pytest.fixture
def remote():
    with teacher() as remote:
        yield remote
