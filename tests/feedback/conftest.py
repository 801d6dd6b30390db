import pytest
from tiny import chat

from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def give(workspace):
    def save(*texts, rejected=None, cut=False, **feedback):
        *messages, answer = chat(*texts)
        answer |= {"finish_reason": "length"} if cut else {}
        loser = rejected and {"role": "assistant", "content": rejected}
        return Entries(Workspace(workspace)).save(Entry("tiny", messages, None, answer, rejected=loser, **feedback))[0]

    return save
