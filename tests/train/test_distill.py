import json
import os
import signal
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from serving import running
from tiny import VOCABULARY, make_model, make_tokenizer, ours, theirs, write_rows

import tutelage
from tutelage.engine.clients import LocalClient
from tutelage.models.linear import LMHead
from tutelage.models.transformer import Transformer
from tutelage.train.divergence import Divergence

QUICK = {"steps": 40, "lr": 5e-3, "precision": "fp32", "eval_rows": 30}


@pytest.fixture(scope="module")
def teacher(tiny, colours, tmp_path_factory):
    """It knows its colours, and its head has rows of padding that the student's lacks."""
    start = tiny("qwen2", vocab_size=VOCABULARY + 45)
    return str(
        tutelage.sft(colours, model=start, out=tmp_path_factory.mktemp("teacher"), full=True, lr=3e-3, steps=80).out
    )


@pytest.fixture(scope="module")
def prompts(colours, tmp_path_factory):
    rows = [{"prompt": json.loads(line)["prompt"]} for line in colours.read_text().splitlines()]
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.mark.parametrize(("reverse", "hard"), [(False, 0.0), (False, 0.3), (True, 0.0)])
@pytest.mark.parametrize("cap", [None, 4.0])
def test_the_loss_and_its_gradients_are_those_of_torchs_own_functions(reverse, hard, monkeypatch, cap):
    monkeypatch.setattr("tutelage.train.logprobs.CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    hidden, head = torch.randn(150, 8, requires_grad=True), torch.randn(320, 8, requires_grad=True)
    taught, their_head, targets = torch.randn(150, 12), torch.randn(300, 12), torch.randint(300, (150,))
    logits, theirs = (cap * (x / cap).tanh() if cap else x for x in (hidden @ head[:300].T, taught @ their_head.T))
    student, teacher = (logits / 2).log_softmax(1), (theirs / 2).log_softmax(1)
    kl = F.kl_div(*((teacher, student) if reverse else (student, teacher)), log_target=True, reduction="sum")
    expected = (1 - hard) * 4 * kl + hard * F.cross_entropy(logits, targets, reduction="sum")
    found = Divergence(LMHead(their_head, cap), 2.0, hard, reverse)(hidden, LMHead(head, cap), taught, targets)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * loss, [hidden, head]) for loss in (found, expected)), atol=1e-3, rtol=1e-4
    )


def test_a_student_may_lack_the_teachers_last_row():
    hidden, head = torch.randn(5, 8), torch.randn(301, 8)
    assert Divergence(LMHead(head, None))(hidden, LMHead(head[:300], None), hidden, torch.arange(5)).abs() < 1e-5


def test_a_student_ends_closer_to_its_teacher_than_by_the_rows_alone(tiny, colours, tmp_path):
    teacher, settings = str(tiny("qwen3")), QUICK | {"model": tiny()}
    distilled = tutelage.distill(colours, teacher=teacher, out=tmp_path / "distilled", hard_weight=0, **settings)
    tuned = tutelage.sft(colours, out=tmp_path / "tuned", **settings)
    for other in tuned.out, tiny():
        assert tutelage.evaluate(distilled.out, colours, against=str(other), teacher=teacher).teacher.change.high < 0
    assert tutelage.evaluate(teacher, colours, teacher=teacher).teacher.model.value == pytest.approx(0, abs=1e-6)


def test_the_teacher_reads_each_row_once_however_many_epochs_and_stops(
    tiny, teacher, colours, tmp_path, monkeypatch, during_step
):
    forward, read = Transformer.forward, []
    monkeypatch.setattr(
        Transformer,
        "forward",
        lambda model, *given: read.append(model.config.vocab_size > VOCABULARY) or forward(model, *given),
    )
    settings = {"teacher": teacher, "model": tiny(), "epochs": 3, "eval_rows": 0}
    tutelage.distill(colours, out=tmp_path / "whole", **settings)
    assert read == sorted(read, reverse=True) and set(read) == {True, False}
    during_step(5, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        tutelage.distill(colours, out=tmp_path / "broken", **settings)
    read.clear()
    tutelage.distill(colours, out=tmp_path / "broken", resume=True, **settings)
    assert set(read) == {False}
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


@pytest.mark.parametrize("on_policy", [False, True])
def test_bare_prompts_are_enough(tiny, teacher, prompts, tmp_path, on_policy):
    verdict = tutelage.distill(
        prompts, teacher=teacher, model=tiny(), out=tmp_path, on_policy=on_policy, max_tokens=6, **QUICK
    ).verdict
    assert verdict.teacher.change.high < 0
    assert {sample.expected for sample in verdict.samples} <= {"red", "green", "blue", "black"}


def test_another_tokenizer_is_refused_unless_the_teacher_writes(teacher, colours, tmp_path):
    student = make_model(
        tmp_path / "student", tokenizer=make_tokenizer(markers=("<|pad|>", "<|im_start|>", "<|im_end|>"))
    )
    settings = QUICK | {"teacher": teacher, "model": student, "out": tmp_path / "out"}
    with pytest.raises(tutelage.UserError, match="--teacher-writes"):
        tutelage.distill(colours, **settings)
    verdict = tutelage.distill(colours, teacher_writes=True, **settings).verdict
    assert (verdict.outcome, verdict.teacher) == ("better", None)


def test_an_endpoint_teaches_and_its_key_is_not_written_down(tiny, teacher, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-secret")
    with running(teacher, api_key="the-secret", workspace=tmp_path / "workspace") as server:
        settings = QUICK | {"teacher": f"{server.url}/v1", "model": tiny(), "out": tmp_path / "out"}
        with pytest.raises(tutelage.UserError, match="TUTELAGE_ENDPOINT_KEY"):
            tutelage.distill(prompts, **settings)
        with pytest.raises(tutelage.UserError, match="address alone"):
            tutelage.distill(
                prompts, **settings | {"teacher": f"{server.url}/v1?key=the-secret", "out": tmp_path / "no"}
            )
        assert not (tmp_path / "no").exists()
        monkeypatch.setenv("TUTELAGE_ENDPOINT_KEY", "the-secret")
        verdict = tutelage.distill(prompts, **settings).verdict
    assert verdict.outcome == "better"
    assert all(sample.expected in sample.prompt for sample in verdict.samples)
    assert not any(b"the-secret" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))


@pytest.mark.parametrize(
    ("family", "depth"), [("gpt2", "n_layer"), ("qwen2", "num_hidden_layers"), ("deepseek", "num_hidden_layers")]
)
def test_a_student_is_made_of_the_teachers_layers(tiny, colours, tmp_path, family, depth):
    teacher = tiny(family, **{depth: 5})
    verdict = tutelage.distill(colours, teacher=str(teacher), student_layers=3, out=tmp_path, steps=4, lr=1e-4).verdict
    assert (verdict.against, verdict.teacher.change.value < 0) == (f"3 layers of {teacher.name}", True)
    assert theirs(tmp_path).config.num_hidden_layers == 3
    student, whole = ours(tmp_path), ours(teacher)
    assert student.config.layers == whole.config.layers[::2]
    torch.testing.assert_close(
        student.layers["1"].mixer.out.weight, whole.layers["2"].mixer.out.weight, atol=1e-3, rtol=0
    )


def test_a_run_that_is_stopped_while_the_teacher_answers_keeps_those_answers(
    tiny, teacher, prompts, tmp_path, monkeypatch
):
    answer, asked = LocalClient.answer, []

    def stopping(client, rows, *rest):
        asked.extend([len(rows)] * (str(client.llm.source.folder) == teacher))
        yield from islice(answer(client, rows, *rest), 60)
        if len(rows) > 60:
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalClient, "answer", stopping)
    settings = {"teacher": teacher, "model": tiny(), "out": tmp_path, "steps": 1}
    with pytest.raises(KeyboardInterrupt):
        tutelage.distill(prompts, **settings)
    tutelage.distill(prompts, resume=True, **settings)
    assert asked == [100, 40]
