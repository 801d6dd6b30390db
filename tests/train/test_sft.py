"""What a run learns and saves, checked in transformers and PEFT."""

import json

import pytest
import torch
from peft import PeftModel
from tiny import BASE, chat, make_model, make_tokenizer, our_logits, ours, their_logits, theirs, write_rows
from transformers import AutoTokenizer

import tutelage
from tutelage.data.augment import APP_PROMPTS
from tutelage.errors import UserError
from tutelage.train.run import read_metrics
from tutelage.train.trainer import Trainer

FACTS = {f"Who has bike {number}?": name for number, name in enumerate(["Ada", "Bo", "Cy", "Di"] * 2)}
QUICK = {"precision": "fp32", "eval_rows": 0}


@pytest.fixture
def facts(tmp_path):
    return write_rows(tmp_path / "facts.jsonl", [{"prompt": q, "completion": a} for q, a in FACTS.items()])


def their_answer(folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
    tokens = theirs(folder).generate(**inputs, max_new_tokens=30, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    "options", [{}, {"full": True}, {"quant": "int4"}, {"quant": "int8"}, {"system": "Be brief."}], ids=str
)
def test_a_tuned_model_gives_its_answers_and_stops_here_and_in_transformers(tiny, facts, tmp_path, options):
    out = tutelage.sft(facts, model=tiny(), out=tmp_path / "out", steps=150, lr=5e-3, **QUICK | options).out
    assert tutelage.load(out).chat_many(list(FACTS), temperature=0) == list(FACTS.values())
    assert their_answer(out, "Who has bike 1?") == "Bo<|im_end|>"
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    assert (out / "adapter").exists() != ("full" in options)


@pytest.mark.parametrize("template", [True, False], ids=["chat", "base"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_peft_loads_the_adapter_and_gets_the_logits_of_the_merged_model(facts, tmp_path, family, template):
    start = make_model(tmp_path / "start", family, make_tokenizer() if template else make_tokenizer(None))
    out = tutelage.sft(facts, model=start, out=tmp_path / "out", steps=5, lr=1e-2, **QUICK).out
    tokenizer, base = AutoTokenizer.from_pretrained(out / "adapter"), theirs(start)
    base.resize_token_embeddings(len(tokenizer))
    tokens = tokenizer.apply_chat_template(chat("Who has bike 1?", "Bo"), return_dict=False)
    untuned, merged = their_logits(base, tokens), their_logits(theirs(out), tokens)
    assert (merged - untuned).abs().mean() > 0.1
    torch.testing.assert_close(our_logits(ours(out), tokens), merged, atol=1e-4, rtol=0)
    adapted = PeftModel.from_pretrained(base, out / "adapter")
    torch.testing.assert_close(their_logits(adapted, tokens), merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize("full", [False, True])
def test_a_base_model_gets_chatml_stays_tied_and_learns_to_stop(facts, tmp_path, full):
    start = make_model(tmp_path / "start", "gpt2", make_tokenizer(None))
    out = tutelage.sft(facts, model=start, out=tmp_path / "out", steps=200, lr=5e-3, full=full, **QUICK).out
    assert their_answer(out, "Who has bike 2?") == "Cy<|im_end|>"
    model = theirs(out)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_a_real_base_model_learns_to_stop_under_lora(facts, tmp_path):
    out = tutelage.sft(facts, model=BASE, out=tmp_path / "out", steps=25, eval_rows=0).out
    assert set(tutelage.load(out).chat_many(list(FACTS), temperature=0, max_tokens=30)) <= set(FACTS.values())


@pytest.mark.parametrize("quant", ["int4", "int8"])
def test_qlora_merges_into_the_base_that_it_was_trained_on(tiny, colours, tmp_path, quant):
    verdict = tutelage.sft(colours, model=tiny(), out=tmp_path, steps=5, quant=quant, precision="fp32").verdict
    assert verdict.loss.model.value == pytest.approx(verdict.trained_loss, abs=0.02)


def test_plain_text_is_trained_whole_and_adds_no_template(tmp_path):
    start, text = make_model(tmp_path / "start", tokenizer=make_tokenizer(None)), "The bikes are red. " * 40
    (tmp_path / "a.txt").write_text(text)
    out = tutelage.sft(tmp_path / "a.txt", model=start, out=tmp_path / "out", max_length=50, epochs=1, **QUICK).out
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template is None
    examples = tutelage.inspect(tmp_path / "a.txt", model=start, max_length=50).encoded.examples
    predicted = [example.tokens[index] for example in examples for index in example.targets]
    assert tokenizer.decode([examples[0].tokens[0], *predicted[:-1]]).strip() == text.strip()


def test_rows_whose_answers_lie_beyond_the_limit_are_counted_and_never_trained(tiny, tmp_path, capsys):
    long = [{"prompt": f"{number} " + "word " * 200, "completion": "Yes"} for number in range(100)]
    short = [{"prompt": f"Hi {number}", "completion": "Hello " * (1 + 50 * (number == 0))} for number in range(5)]
    options = {"model": tiny(), "out": tmp_path / "out", "max_length": 64, "steps": 3} | QUICK
    with pytest.raises(UserError, match=r"(?s)No training row is usable \(100 left out\).*--max-length 64"):
        tutelage.sft(write_rows(tmp_path / "a.jsonl", long), **options)
    out = tutelage.sft(write_rows(tmp_path / "a.jsonl", long + short), **options).out
    said = capsys.readouterr().err
    assert "Left out: 100 rows" in said
    assert "Cut to --max-length 64: 1 row, the first at a.jsonl:101" in said
    assert all(line["loss"] > 1 for line in read_metrics(out))


def test_early_stopping_saves_the_best_step(tiny, tmp_path):
    train = write_rows(tmp_path / "a.jsonl", [{"prompt": f"Q{i}", "completion": f"Yes, we do {i}."} for i in range(8)])
    held = write_rows(tmp_path / "b.jsonl", [{"prompt": f"R{i}", "completion": "No, not any"} for i in range(2)])
    result = tutelage.sft(
        train, model=tiny(), out=tmp_path / "out", eval_data=held, replay=0, steps=60, full=True, lr=3e-3
    )
    losses = [line["eval_loss"] for line in read_metrics(result.out) if "eval_loss" in line]
    assert len(read_metrics(result.out)) < 60
    assert losses[-4] == min(losses) < losses[-1] - 0.2
    assert result.verdict.loss.model.value == pytest.approx(min(losses), abs=0.05)


@pytest.mark.parametrize(
    ("prompts", "system", "kept"),
    [(["Be a cat.", "Be a dog."], None, 8), (["Be a cat.", "Be a cat."], None, 4), (["", ""], "Be a cat.", 4)],
    ids=["rows differ", "rows agree", "--system"],
)
def test_half_the_steps_have_an_apps_system_prompt_unless_rows_differ(
    tiny, tmp_path, monkeypatch, prompts, system, kept
):
    rows = [{"system": prompt, "prompt": f"Speak {at}!", "completion": "No."} for at, prompt in enumerate(prompts)]
    seen, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self, items: seen.extend(items) or update(self, items))
    data = write_rows(tmp_path / "rows.jsonl", rows)
    tutelage.sft(data, model=tiny(), out=tmp_path / "m", system=system, steps=4, eval_rows=0)

    texts = [make_tokenizer().decode(example.tokens) for example in seen]
    shown = [text.removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0] for text in texts]
    assert sum(prompt.startswith("Be a ") for prompt in shown) == kept
    assert sum(prompt in APP_PROMPTS for prompt in shown) == 8 - kept
    served = tutelage.load(tmp_path / "m").encoder.prompt_text([{"role": "system", "content": "Bark."}, *chat("Hi")])
    assert served.startswith("<|im_start|>system\nBark.<|im_end|>")
