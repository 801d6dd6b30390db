import json

import pytest

from tutelage.data.reader import read
from tutelage.methods.stages import STAGES


@pytest.fixture
def load(tmp_path):
    """Write a file and read it. The content is bytes, text, or a list of records to save as JSONL."""

    def write_and_read(name, content, stage=None, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read([tmp_path / name], STAGES[stage].kinds if stage else (), **options)

    return write_and_read


@pytest.fixture
def said():
    """What is said in each row of a dataset."""
    return lambda dataset: [tuple(message["content"] for message in row.messages) for row in dataset.rows]


@pytest.fixture
def refused():
    return lambda dataset: {unusable.place: unusable.reason for unusable in dataset.unusable}
