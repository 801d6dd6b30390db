"""A reader follows each page from top to bottom, in a folder that holds the files that the manual speaks of.

Models' names lead to tiny ones, and runs are cut short once their options have been accepted as written.
"""

import csv
import io
import json
import os
import re
import shutil
import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import openpyxl
import pytest
from dialects import model_of
from document_files import HANDBOOK, depot_questions, pdf
from manual import PAGES, ROOT
from stand_in_hub import parquet
from terminal import Terminal
from tiny import BASE, GPT2, INSTRUCT, chat, make_model, make_tokenizer, write_rows

from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.workspace import Workspace
from tutelage.hardware import compiler_cache
from tutelage.options import DEFAULT_MODEL
from tutelage.options.base import Options

SHORT = {"steps": 2, "epochs": None, "max_rows": 16, "batch_size": 4, "max_tokens": 8}
SHORT |= {"calibration_tokens": 256, "precision": "fp32"}
TICKETS = [(f"Where is dock {number}?", f"On street {number}.") for number in range(12)]
SUMS = [{"question": f"What is {number} + 1?", "answer": f"#### {number + 1}"} for number in range(12)]


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name, rows in {
        "tickets.csv": [("question", "answer"), *TICKETS],
        "test.csv": [("question", "answer"), *((f"So, {question}", answer) for question, answer in TICKETS)],
        "prompts.csv": [("question",), *((question,) for question, _ in TICKETS)],
        "thumbs.csv": [("question", "answer", "rating")]
        + [row for question, answer in TICKETS for row in ((question, answer, "up"), (question, "No.", "down"))],
    }.items():
        with (home / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    book = openpyxl.Workbook()
    for row in ("Subject", "Body", "Reply", "question"), *(("Docks", q, a, q) for q, a in TICKETS):
        book.active.append(row)
    book.save(home / "tickets.xlsx")
    write_rows(home / "chats.jsonl", [{"messages": chat(f"Hello, {answer}", "Hello!")} for _, answer in TICKETS])
    write_rows(home / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in TICKETS])
    write_rows(home / "sums.jsonl", SUMS)
    write_rows(home / "worked.jsonl", [row | {"reasoning": "Count on."} for row in SUMS])
    text = (ROOT / "LICENSE").read_text("utf-8")
    write_rows(home / "manuals.jsonl", [{"text": text}] * 2)
    (home / "handbook.pdf").write_bytes(pdf(*([(line, 10, 700)] for line in HANDBOOK.splitlines() if "vans" in line)))
    (home / "plays").mkdir()
    for name in "articles.txt", "plays/first.txt", "plays/second.txt":
        (home / name).write_text(text * 2, "utf-8")
    shutil.copytree(ROOT / "examples", home / "examples")
    for number in range(30):
        Entries(Workspace(home / "desk")).save(
            Entry("desk", chat(f"Ticket {number}?"), None, None, correction="Thanks!")
        )

    base = make_model(tmp_path_factory.mktemp("base"), "gpt2", make_tokenizer(template=None))
    chatty = tiny(max_position_embeddings=512)
    models = dict.fromkeys([DEFAULT_MODEL, INSTRUCT, "runs/desk"], chatty) | dict.fromkeys(
        [BASE, GPT2, f"{GPT2}-xl"], base
    )
    models |= {"runs/desk-2": tiny("qwen3"), "Qwen/Qwen3-0.6B": model_of("qwen3", tmp_path_factory.mktemp("qwen"))}
    for name, folder in models.items():
        shutil.copytree(folder, home / name)
    return home


class LargeModel(BaseHTTPRequestHandler):
    """An endpoint, for teachers, judges and --upstream."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        if numbers := re.findall(r"\nAnswer (\d+): ", asked):  # a rubric's scores
            text = json.dumps({number: int(number) for number in numbers})
        elif "\nText: " in asked:
            text = depot_questions(asked)
        else:
            text = f"1. So: {asked.splitlines()[0]}" if "other ways" in asked else "A"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"id": "a", "model": "large", "choices": [choice]}).encode())


@pytest.fixture
def terminal(hub, tmp_path, monkeypatch):
    hub.push(
        {f"main/{split}.parquet": parquet(*rows) for split, rows in (("train", SUMS[:8]), ("test", SUMS[8:]))},
        [{"config_name": "main", "data_dir": "main"}],
        repo="openai/gsm8k",
    )
    accept, connect = Options.of.__func__, socket.socket.connect

    def shortened(kind, given):
        options = accept(kind, given)
        return replace(options, **{name: value for name, value in SHORT.items() if hasattr(options, name)})

    def only_to_our_own(client, address):
        assert "http://{}:{}".format(*address) in {hub.url, *terminal.addresses.values()}
        connect(client, address)

    with ThreadingHTTPServer(("127.0.0.1", 0), LargeModel) as endpoint, mock.patch.dict(os.environ, HOME=str(tmp_path)):
        os.environ["XDG_CACHE_HOME"] = str(compiler_cache().parent)  # or a job's process would compile every kernel
        threading.Thread(target=endpoint.serve_forever, args=[0.01], daemon=True).start()
        with Terminal({"https://api.example": f"http://127.0.0.1:{endpoint.server_port}"}) as terminal:
            monkeypatch.setattr(Options, "of", classmethod(shortened))
            monkeypatch.setattr(socket.socket, "connect", only_to_our_own)
            monkeypatch.setattr("tutelage.evals.drift.ANSWER_TOKENS", 4)
            monkeypatch.setattr("tutelage.server.launch.serve", terminal.serve)
            monkeypatch.setattr(sys, "stdin", io.StringIO("Where do I park?\n"))
            yield terminal
        endpoint.shutdown()


@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks], ids=str)
def test_a_reader_can_follow_the_page(page, home, terminal, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "reader"))
    for made in re.findall(r"--out (runs/\S+)", "".join(text for _, text in page.blocks)):
        if Path(made).exists():
            shutil.rmtree(made)
    for language, text in page.blocks:
        terminal.follow(language, text)
