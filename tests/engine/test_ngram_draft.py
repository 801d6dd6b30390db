"""A tuned model's n-grams, and a grammar's forced tokens, save steps and change no answer."""

import json
import shutil

import pytest
from tiny import random_tokens

import tutelage
from tutelage.batch import Example
from tutelage.engine.grammar import OutputSpec
from tutelage.engine.ngram_draft import MIN_ROWS, NgramDraft
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import UserError

HEADER = [1, 2]
REPLIES = "We open at nine, and close at five on every weekday.", "We open parcels only with their owner beside us."


def example(seed, answer):
    prompt = random_tokens(6, seed) + HEADER
    return Example(prompt + answer, list(range(len(prompt), len(prompt) + len(answer))))


def continued(draft, tokens):
    tokens, start = list(tokens), len(tokens)
    while len(tokens) < start + 50 and (guess := draft.after(tokens)):
        tokens.append(guess[0])
    return tokens[start:]


def test_a_longer_context_tells_apart_replies_that_share_some_words():
    shared = [1050, 1051, 1052]
    replies = [1010, *shared, 1011, 1012], [1020, *shared, 1021, 1022]
    draft = NgramDraft.fit([example(seed, replies[seed % 3 > 0]) for seed in range(30)])
    assert draft.after([999, *HEADER]) == (1020, pytest.approx(2 / 3, abs=0.02))
    for reply in replies:
        assert continued(draft, [*HEADER, reply[0]]) == reply[1:]


def test_text_that_few_rows_share_is_not_kept_however_often_they_repeat_it():
    secret = list(range(1000, 1010))
    rows = [example(seed, secret * 6) for seed in range(MIN_ROWS - 1)]
    assert not NgramDraft.fit(rows * 9).ngrams
    assert NgramDraft.fit([*rows, example(99, secret)]).ngrams


@pytest.fixture(scope="module")
def desk(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    turns = [(f"{('hours', 'parcels')[row % 2]} {row}", REPLIES[row % 2]) for row in range(16)]
    (data := folder / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": q, "completion": a}) for q, a in turns))
    settings = {"full": True, "lr": 0.01, "steps": 40, "replay": 0, "recombine": 0, "eval_rows": 0}
    return tutelage.sft(data, model=tiny("llama"), out=folder / "model", **settings).out


def test_a_tuned_model_and_its_quantized_copy_recite_in_fewer_steps(desk, tmp_path):
    answer = tutelage.load(desk, quant="int8", speculation="off").chat("hours 2")
    assert answer in REPLIES
    tutelage.quantize(desk, quant="int8", out=tmp_path / "small")
    for folder in desk, tmp_path / "small":
        llm = tutelage.load(folder, quant="int8")
        assert llm.chat("hours 2") == answer
        assert llm.engine.accepted_tokens > 0.6 * len(llm.encoder.tokenizer.ids(answer))


@pytest.mark.parametrize("entry", ["1 99999999 0.5", "1 -1 0.5", "1 2", 7])
def test_ngrams_that_the_model_cannot_have_are_refused(desk, tmp_path, entry):
    (shutil.copytree(desk, tmp_path / "copy") / "draft_ngrams.json").write_text(
        json.dumps({"format_version": 1, "ngrams": [entry]})
    )
    with pytest.raises(UserError, match=r"draft_ngrams\.json is damaged"):
        tutelage.load(tmp_path / "copy")


def test_tokens_that_a_grammar_forces_take_no_steps_of_their_own(tiny):
    answers = []
    for speculation in "off", "on":
        llm, spec = tutelage.load(tiny("llama"), quant="int8", speculation=speculation), OutputSpec(choices=REPLIES)
        sampler = Sampler(SamplingParams(seed=0), constraint=llm.grammars.compile(spec))
        answers += llm.answers([reply := llm.reply([], [5, 6, 7], sampler, spec=spec)])
    assert answers[0] == answers[1] in REPLIES
    assert llm.engine.accepted_tokens > 0.6 * reply.tokens
