import io
import json
import os
import re
import signal
import subprocess
import sys
from functools import partial

import pytest
from openai import OpenAI
from tiny import chat, write_rows

import tutelage
from tutelage.cli import main

TUTELAGE = [sys.executable, "-m", "tutelage"]


@pytest.fixture
def run(capsys):
    """A command's exit status, standard output and standard error."""

    def call(*arguments):
        capsys.readouterr()
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit_:
            return exit_.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return call


def test_from_a_file_to_an_unchanged_openai_script(run, tiny, colours, tmp_path, monkeypatch):
    status, out, err = run("sft", colours, "--model", tiny(), "--out", tmp_path, "--full", "--lr=3e-3", "--steps=100")
    assert status == 0
    assert "is better than" in out
    assert "Full fine-tuning" in err
    assert run("chat", tmp_path, "Order 7: paint it blue")[1] == "blue\n"
    assert json.loads(run("eval", tmp_path, colours, "--json")[1])["exact"]["model"]["value"] == 1

    command = [*TUTELAGE, "serve", tmp_path, "--port", "0", "--workspace", tmp_path / "workspace"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for name, value in re.findall(r"(\w+)=(\S+)", next(line for line in server.stderr if "export" in line)):
                monkeypatch.setenv(name, value)
            assert os.environ["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")
            request = {"model": "gpt-4", "messages": chat("Order 7: paint it green"), "temperature": 0}
            assert OpenAI().chat.completions.create(**request).choices[0].message.content == "green"
            chunks = OpenAI().chat.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "green"
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read()


def test_inspect_shows_the_trained_tokens_and_each_unusable_row(run, tiny, tmp_path):
    (data := tmp_path / "a.csv").write_text("Question,Answer\nHi \x1b[2J,Hello\nBye,\n")
    out = run("inspect", data, "--model", tiny(), "--encoding", "utf-8")[1]
    assert "Hi \\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[Hello<|im_end|>]]" in out
    assert "a.csv:3: Answer is empty" in out
    _, out, err = run("inspect", data, "--json", "--encoding", "utf-8")
    assert json.loads(out) == {"messages": chat("Hi \x1b[2J", "Hello")}
    assert "a.csv:3" in err


def test_a_gbk_console_shows_chinese_and_escapes_the_rest(tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"问题": "你好🙂", "回答": "猫"}, {"问题": "🙂", "回答": "", "🙂": 1}])
    environment = os.environ | {"PYTHONIOENCODING": "gbk"}
    result = subprocess.run([*TUTELAGE, "inspect", data, "--model", tiny()], env=environment, capture_output=True)
    assert "你好\\U0001f642" in result.stdout.decode("gbk")


def test_the_terminal_chat_remembers_until_told_to_start_again(run, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n/new\nTwo\n/quit\nUnread\n"))
    asked, stream = [], tutelage.engine.llm.LLM.stream
    monkeypatch.setattr("tutelage.engine.llm.LLM.stream", lambda a, m, **k: asked.append(m) or stream(a, m, **k))
    assert run("chat", tiny(), "--max-tokens", 3)[0] == 0
    assert [[m["content"] for m in messages[::2]] for messages in asked] == [["One"], ["One", "Two"], ["Two"]]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--epochs 0", "--epochs"),
        ("--epoks 2", "--epoks"),
        ("--full --quant int4", "needs LoRA"),
        ("--steps 2 --epochs 2", "exclude each other"),
        ("--max-length 9999", "context"),
        ("--columns prompt=Subject", "Subject"),
        ("missing.csv", "missing.csv"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(run, tiny, colours, tmp_path, flags, named):
    status, out, err = run("sft", colours, *flags.split(), "--model", tiny(), "--out", tmp_path / "out")
    assert (bool(status), out) == (True, "")
    message = err.partition("tutelage: ")[2]
    assert named in message
    assert len(message.splitlines()) <= 2
    assert not (tmp_path / "out").exists()


def test_python_refuses_an_unknown_option(colours):
    with pytest.raises(tutelage.UserError, match="Did you mean epochs"):
        tutelage.sft(colours, out="x", epoch=2)


def test_help_does_not_wait_for_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", *TUTELAGE[1:], "sft", "--help"], capture_output=True)
    assert b"--lora-rank" in result.stdout
    assert b"torch" not in result.stderr


def test_the_demo_tunes_on_its_bundled_data_and_reuses_its_run(run, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tutelage.cli.demo.MODEL", tiny())
    monkeypatch.setattr(tutelage, "sft", partial(tutelage.sft, steps=4))
    first, second = (run("demo", "--no-serve", "--out", tmp_path) for _ in range(2))
    assert first[1] == second[1]
    assert first[1].count("\nBefore ") == 3
    assert "gives the right reply to" in first[1]
    assert "no row answers:\n\nQuestion  Can I take my dog?" in first[1]
    assert "declined." in first[2]
    assert "The task: stock replies." in first[2]
    assert "Left out" not in first[2]
