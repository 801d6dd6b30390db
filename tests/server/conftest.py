import time
from contextlib import ExitStack

import pytest
from serving import running

from tutelage.engine.sampling import Sampler


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with running(
        tiny(max_position_embeddings=1024), workspace=tmp_path_factory.mktemp("server") / "workspace"
    ) as server:
        yield server


@pytest.fixture
def serve(tiny, tmp_path):
    """Starts a server of a test's own."""
    with ExitStack() as stack:
        usual = {"workspace": tmp_path / "workspace"}
        yield lambda model=None, **given: stack.enter_context(
            running(tiny() if model is None else model, **usual | given)
        )


@pytest.fixture
def ask(server):
    def create(content="Hi", **fields):
        usual = {"model": "gpt-4", "messages": [{"role": "user", "content": content}], "seed": 1, "max_tokens": 20}
        return server.client.chat.completions.create(**usual | fields)

    return create


@pytest.fixture
def script(server, monkeypatch):
    """Makes the model want to write these texts, one for each answer in turn, and stop. A grammar may still refuse."""

    def arrange(*texts, tokenizer=None, pause=0):
        tokenizer = tokenizer or server.llm.encoder.tokenizer
        end, turns = tokenizer.settings["eos_token"], iter(texts * 1000)
        spellings = [tokenizer.bytes_of(token) for token in range(tokenizer.size)]

        class Scripted(Sampler):
            left = None

            def __call__(self, logits):
                time.sleep(pause)
                self.left = self.left or (next(turns) + end).encode()
                token = super().__call__(logits + [100 * len(raw) * self.left.startswith(raw) for raw in spellings])
                self.left = self.left.removeprefix(spellings[token])
                return token

        for module in "turns", "completions":
            monkeypatch.setattr(f"tutelage.server.{module}.Sampler", Scripted)

    return arrange
