"""`tutelage generate`, and `sft` on documents, with a scripted teacher."""

import json
import re

import pytest
from document_files import TOWNS, depot_questions
from tiny import chat, write_rows

import tutelage
from tutelage.cli import main
from tutelage.console import SILENT
from tutelage.data.reader import read
from tutelage.data.split import hold_out, without_prompts_of
from tutelage.documents.index import Index
from tutelage.documents.prompt import DECLINE, question_in
from tutelage.errors import UserError
from tutelage.methods.job import Job
from tutelage.methods.questions import Question
from tutelage.methods.reading_rows import Steps
from tutelage.options import SftOptions


def lines(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def test_only_new_questions_that_their_passage_answers_are_kept(handbook, remote, tmp_path, capsys):
    handbook.write_text("# Cedar\nThe depot in Cedar has 14 vans. Its manager is called Ng.")
    remote.finish, remote.reply = (
        "length",
        lambda _: (
            "Here you are!\n1. **Question:** How many vans has the depot?\n**Answer:** 14.\n"
            "Q: how many VANS has the depot\nA: 14\nQ: How many vans are red?\nA: 4\n"
            "Q: Is the manager called Ng?\nA: Ng\nQ: Who is the manager?\nA: Ng"
        ),
    )
    main(
        [
            "generate",
            str(handbook),
            f"--teacher={remote.options['teacher']}",
            "--teacher-model=large",
            "--max-rows=3",
            f"--out={tmp_path / 'rows.jsonl'}",
        ]
    )
    [row] = lines(tmp_path / "rows.jsonl")
    assert (row["question"], row["answer"], row["source"]) == (
        "How many vans has the depot?",
        "14",
        "handbook.md, Cedar",
    )
    assert row["model_written"] is True and row["teacher"] == "large"
    assert read([tmp_path / "rows.jsonl"]).rows[0].messages == chat(row["question"], "14")
    said = capsys.readouterr().err
    assert "100 read, 7 written" in said and "1 repeated" in said and "2 not supported" in said


def test_a_stopped_job_asks_only_for_what_it_lacks(handbook, remote, tmp_path, monkeypatch):
    monkeypatch.setattr("tutelage.engine.clients.CONCURRENT_REQUESTS", 1)
    options = remote.options | {"out": tmp_path / "rows.jsonl", "max_rows": 24}
    remote.reply = lambda prompt: depot_questions(prompt) if len(remote.prompts) <= 5 else None
    with pytest.raises(UserError, match="401"):
        tutelage.generate(handbook, **options)
    answered, remote.prompts, remote.reply = remote.prompts[:5], [], depot_questions
    assert len(lines(tutelage.generate(handbook, **options))) == 2 * len(TOWNS)
    assert len(set(remote.prompts)) == 3 and not set(answered) & set(remote.prompts)
    assert {path.name for path in tmp_path.iterdir()} == {"handbook.md", "rows.jsonl"}


def test_a_local_teacher_that_writes_nothing_usable_is_named(handbook, tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tutelage.methods.questions.MAX_TOKENS", 4)
    with pytest.raises(UserError, match="wrote no usable row"):
        tutelage.generate(
            handbook, teacher=str(tiny(max_position_embeddings=1024)), out=tmp_path / "a.jsonl", max_rows=1
        )
    assert re.search(r"tokens: \d{3} read, 4 written", capsys.readouterr().err)


def test_wordings_keep_their_label_and_are_held_out_with_their_original(remote, tmp_path):
    rows = [{"text": f"{label} {number}", "label": label} for label in ("taxi", "hotel") for number in ("one", "two")]

    def reply(prompt):
        last = re.findall(r"^- (.*)", prompt, re.MULTILINE)[-1]
        return f'Sure:\n1. "{last}, please"\n2. {last.upper()}!\n3. help me'

    remote.reply = reply
    out = tutelage.generate(write_rows(tmp_path / "few.jsonl", rows), out=tmp_path / "more.jsonl", **remote.options)
    assert [row["model_written"] for row in lines(out)] == [False] * 4 + [True] * 4
    both = read([out]).rows
    assert sorted(str(row.messages) for row in both) == sorted(
        str(chat(row["text"] + end, row["label"])) for row in rows for end in ("", ", please")
    )
    held = hold_out(both, 3, 0)
    assert len(held) == 2 and held[1].messages[0]["content"] == held[0].messages[0]["content"] + ", please"
    assert len(without_prompts_of(held[:1], both)) == 6


def test_a_wording_must_keep_the_values_of_a_record(remote, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Table for 4 in Oslo", "completion": '{"city": "Oslo"}'}])
    remote.reply = lambda _: "1. Oslo, 4 of us\n2. Oslo, 5 of us\n3. Bergen, 4 of us"
    _, new = lines(tutelage.generate(data, out=tmp_path / "b.jsonl", **remote.options))
    assert new["messages"] == chat("Oslo, 4 of us", '{"city": "Oslo"}')


def test_a_mistake_is_refused_before_the_teacher_is_asked(handbook, colours, remote, tmp_path):
    for command, data, out, cause in (
        (tutelage.generate, [handbook, colours], "a.jsonl", "each kind by itself"),
        (tutelage.generate, handbook, "a.csv", r"\.jsonl"),
        (tutelage.sft, colours, "run", "run `tutelage generate` first"),
        (tutelage.sft, handbook, ".", "holds something else"),
    ):
        with pytest.raises(UserError, match=cause):
            command(data, out=tmp_path / out, **remote.options)
    assert not remote.prompts


def test_a_step_shares_its_passages_and_declines_only_what_they_do_not_answer(handbook):
    index = Index([handbook], SILENT)
    questions = [
        Question(f"How many vans in {own.heading}?", own.text.partition(".")[0], own) for own in index.passages
    ]
    steps = Steps(questions, index.passages, index, SftOptions(out=""))
    replies, edited, sizes = [], 0, set()
    for step in range(40):
        rows = steps.rows(step)
        assert rows == steps.rows(step) and len(rows) == 8
        assert (
            len({str(row.messages).partition("Question:")[0] for row in rows if "Passage (" in str(row.messages)}) == 1
        )
        for *_, asked, answer in (row.messages for row in rows):
            prompt, reply = asked["content"], answer["content"]
            if town := re.fullmatch(r"How many vans in (\w+)\?", question_in(prompt)):
                is_shown = f"Passage ({town[1]})" in prompt
                assert (town[1] in reply and reply in prompt) if is_shown else reply == DECLINE
                replies.append(reply)
                edited += is_shown and reply not in handbook.read_text()
                sizes.add(prompt.count("Passage ("))
    assert 0.1 < replies.count(DECLINE) / len(replies) < 0.4 and edited > 20 and {1, 3} <= sizes


def test_sft_trains_on_documents_and_is_judged_on_unseen_passages(
    handbook, remote, tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("tutelage.evals.documents.ANSWER_TOKENS", 4)
    jobs, run = [], Job.run
    monkeypatch.setattr(Job, "run", lambda job, *arguments: jobs.append(job) or run(job, *arguments))
    model, out = str(tiny(max_position_embeddings=1024)), tmp_path / "run"
    options = {"model": model, "out": out, "steps": 6, "decline": "Ask HR."}
    verdict = tutelage.sft(handbook, **options, **remote.options).verdict
    assert verdict.holds_answer.against and verdict.unanswerable_declined.against and verdict.rows == 3
    [unseen] = {town for town in TOWNS for sample in verdict.samples if town in sample.prompt}
    trained = str([row.messages for row in jobs[0].train_rows])
    assert unseen not in trained and "Ask HR." in trained
    assert not any(b"depot" in path.read_bytes() for path in (out / "run.json", out / "report.html"))

    remote.reply = lambda _: None
    assert tutelage.sft(handbook, resume=True, **options, **remote.options).verdict == verdict
    rows = [
        {key: row[key] for key in ("question", "answer")}
        for row in lines(tmp_path / "run.private/generated/rows.jsonl")
    ]
    data = write_rows(tmp_path / "own.jsonl", [*rows, {"question": "Boats?", "answer": "None"}])
    tutelage.sft(data, documents=handbook, eval_rows=0, **options | {"steps": 1, "overwrite": True})
    assert "'The depot in" not in str(jobs[-1].train_rows)
    main(["chat", str(out), "Hi", "--max-tokens", "1"])
    said = capsys.readouterr().err
    assert "Left out: 1 row whose answer was not found" in said and "Add --documents" in said
