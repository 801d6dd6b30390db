import os
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import GPT2, INSTRUCT, random_tokens, their_logits, theirs, until

import tutelage
from tutelage.backends.cpu import arena
from tutelage.backends.cpu.arena import CHUNK, allocate, reserve

QUESTIONS = ["Hi", "Where is my bike?", "猫"]


def test_one_many_streamed_and_threaded_answers_agree(tiny):
    llm, settings = tutelage.load(tiny()), {"seed": 3, "max_tokens": 30}
    answers = [llm.chat(question, **settings) for question in QUESTIONS]
    assert len(set(answers)) == 3
    assert llm.chat_many(QUESTIONS, **settings) == answers
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda q: "".join(llm.stream(q, **settings)), QUESTIONS)) == answers


def test_a_stream_that_is_dropped_frees_its_slot(tiny):
    llm = tutelage.load(tiny())
    stream = llm.stream("Hi", seed=0)
    next(stream)
    assert llm.engine.busy
    del stream
    assert not llm.engine.busy


def test_a_real_model_answers_and_stops_when_quantized():
    answer = tutelage.load(INSTRUCT, quant="int8").chat("What is the capital of France?", temperature=0, max_tokens=300)
    assert "Paris" in answer
    assert answer.endswith(".")


def test_a_base_model_does_not_write_the_users_turn():
    answer = tutelage.load(GPT2).chat("Hello", temperature=0, max_tokens=60)
    assert answer.strip()
    assert "User:" not in answer


def test_the_kernels_leave_torchs_threads_as_the_user_set_them(tiny):
    script = f"import torch, tutelage; tutelage.load({str(tiny())!r}).chat('Hi', max_tokens=1)"
    script += "; print(torch.get_num_threads())"
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"}).strip()
        == b"1"
    )


def test_the_weights_memory_goes_with_the_model():
    with reserve(2 * CHUNK):
        first, second = (allocate((CHUNK - 1,), torch.int8).fill_(value) for value in (1, 2))
        chunk = weakref.ref(arena._arena.chunk)
    assert second.data_ptr() == first.data_ptr() + CHUNK and first.eq(1).all() and second.eq(2).all()
    later = allocate((8,), torch.int8)
    del first, second
    until(lambda: chunk() is None)
    assert not later.any()


@pytest.mark.parametrize("family", ["gpt2", "deepseek", "qwen3.5"])
def test_the_exact_model_is_served_exactly(tiny, family):
    tokens = random_tokens(20)
    logits = [torch.tensor(row) for row in tutelage.load(tiny(family), quant="none").engine.logits(tokens)]
    torch.testing.assert_close(torch.stack(logits), their_logits(theirs(tiny(family)), tokens), atol=1e-4, rtol=0)


def test_another_thread_sees_the_finish_and_the_last_piece_together(tiny):
    model, seen, readers = tutelage.load(tiny(), quant="none"), [], []
    reply = model._reply_to("Hi", max_tokens=1)

    def look():
        readers.append(threading.Thread(target=lambda: seen.append((reply.finish, len(reply.pieces)))))
        readers[-1].start()
        readers[-1].join(0.05)

    class Watched(deque):
        def append(self, piece):
            look()
            super().append(piece)
            look()

    reply.pieces = Watched()
    model.start(reply)
    model.step()
    for reader in readers:
        reader.join()
    assert len(seen) == 2 and all(bool(finish) == bool(pieces) for finish, pieces in seen)
