import csv
import json
import random
import subprocess
import sys

import openpyxl
import pytest
from tiny import write_rows

import tutelage
from tutelage.cli import main
from tutelage.data.flaws import is_typo, misspellings
from tutelage.evals import mislabels

TOPICS = {
    "billing": "invoice refund charge receipt payment coupon",
    "delivery": "parcel courier tracking doorstep address package",
    "login": "password username locked signin passcode reset",
    "repair": "broken cracked spare warranty faulty screen",
}
CHINESE = {
    "退款": "退钱 发票 扣费 账单 收据 付款",
    "物流": "快递 包裹 发货 地址 签收 配送",
    "登录": "密码 验证 账号 锁定 注册 找回",
}


def desk(topics=TOPICS, each=15, gap=" "):
    chance = random.Random(0)
    return [
        [f"{gap.join(chance.sample(words.split(), 3))} {number}", label]
        for number in range(each)
        for label, words in topics.items()
    ]


@pytest.fixture
def audit(tmp_path):
    """Findings by their line, in order. A row is a pair or a whole record."""

    def run(rows, **options):
        records = [row if isinstance(row, dict) else {"prompt": row[0], "completion": row[1]} for row in rows]
        path = write_rows(tmp_path / "rows.jsonl", records)
        result = tutelage.audit(path, out=tmp_path / "list.jsonl", overwrite=True, **options)
        assert len(result.out.read_bytes().splitlines()) == len(result.findings)
        return {int(finding["place"].removeprefix("rows.jsonl:")): finding for finding in result.findings}

    return run


def problems(found):
    return {line: finding["problem"] for line, finding in found.items()}


@pytest.mark.parametrize("topics, gap, block", [(TOPICS, " ", 2500), (CHINESE, "", 2500), (TOPICS, " ", 70)])
def test_flipped_labels_are_listed_with_the_right_ones(audit, monkeypatch, topics, gap, block):
    monkeypatch.setattr(mislabels, "BLOCK", block)
    rows = desk(topics, 30, gap)
    assert not audit(rows)
    right = {line: rows[line - 1][1] for line in (3, 17, 40, 62)}
    for line in right:
        rows[line - 1][1] = desk(topics, 30)[line][1]
    assert {line: finding["suggestion"] for line, finding in audit(rows).items()} == right


def test_copies_do_not_vouch_for_a_wrong_label(audit):
    found = audit([*desk(), *[["parcel courier tracking", "login"]] * 4])
    assert problems(found) == {61: "mislabelled"} | dict.fromkeys((62, 63, 64), "mislabelled, repeated")


def test_the_most_suspect_come_first(audit):
    extra = [["Invoice  REFUND charge", "billing"], ["invoice refund charge?", "billing"]]
    extra += [["password reset locked", "login"], ["password reset locked", "repair"], ["spare screen", "Repair"]]
    found = audit([*desk(), *extra, ["courier parcel", "delivrey"], ["faulty warranty", "other"], ["", "login"]])
    assert list(problems(found).items()) == [
        (68, "unusable"),
        (64, "mislabelled, contradictory"),
        (65, "misspelt"),
        (66, "misspelt"),
        (63, "contradictory"),
        (67, "rare label"),
        (62, "repeated"),
    ]
    assert [found[line]["suggestion"] for line in (64, 65, 66, 67)] == ["login", "repair", "delivery", "repair"]
    assert "rows.jsonl:61" in found[62]["reason"] and "rows.jsonl:64" in found[63]["reason"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "rows",
    [
        [["Hi", "a"]],
        [["one", "a"], ["two", "a"], ["three", "a"]],
        [["one", "a"], ["two", "a"], ["red", "b"], ["blue", "b"]],
        list(zip("猫狗鸟鱼马牛", "甲甲甲乙乙乙", strict=True)),
        list(zip("+-*/%&", "aaabbb", strict=True)),
        [[prompt, random.Random(prompt).choice("aab")] for prompt, _ in desk()],
    ],
)
def test_tiny_or_patternless_files_have_nothing_to_go_by(audit, rows):
    assert not audit(rows)


@pytest.mark.parametrize(
    "one, other, same",
    [
        ("When do you open?", "when do you  open", True),
        ("When do you open?", "Hi, when do you open, please? Thanks!", True),
        ("Where is my parcel?", "Wehre is my parcel?", True),
        ("几点开门？", "几点开门", True),
        ("What is 2+3?", "What is 2-3?", False),
        ("Round 1.5", "Round 15", False),
        ("Track order 10012", "Track order 10013", False),
        ("What does plan A cost?", "What does plan B cost?", False),
        ("How do you say hello", "How do you say thanks", False),
        ("请把客厅的灯打开", "请把客厅的门打开", False),
    ],
)
def test_contradictions_need_nearly_the_same_prompt(audit, one, other, same):
    found = audit([[one, "At nine."], ["Who are you?", "A desk."], [other, "At ten."]])
    assert problems(found) == ({1: "contradictory", 3: "contradictory"} if same else {})


def test_other_kinds_of_row(audit):
    pair = {"prompt": "Hi", "chosen": "Hello.", "rejected": "No."}
    pairs = [pair, pair | {"rejected": "Go."}, pair, pair | {"chosen": "No.", "rejected": "Hello."}]
    assert problems(audit(pairs)) == {4: "contradictory", 1: "contradictory", 3: "contradictory, repeated"}
    thumbs = [
        {"prompt": "Hi", "completion": text, "label": up} for text, up in [("A", True), ("B", False), ("A", False)]
    ]
    assert problems(audit(thumbs)) == {1: "contradictory", 3: "contradictory"}
    assert problems(audit([{"text": text} for text in ("A tale.", "A song.", "A tale.")])) == {3: "repeated"}
    systems = [{"system": system, "prompt": "Hi", "completion": system} for system in ("French", "German")]
    assert not audit(systems)


def test_labels_that_only_look_alike_are_left_alone():
    names = ["shipping"] * 9 + ["shopping"] * 8 + ["tier_a"] * 9 + ["1"] * 9 + ["C++"] * 9 + ["lost card"] * 9
    assert misspellings([*names, "tier_b", "-1", "C#", "Lost_Card", "lost  crad"]) == {
        "Lost_Card": "lost card",
        "lost  crad": "lost card",
    }
    assert not is_typo("happy", "unhappy")


def test_records(audit):
    rows = [[f"Book {n}", json.dumps({"city": f"Town {n}", "party": {"size": n}})] for n in range(40)]
    rows += [
        ["Cut", '{"city": "Oslo"'],
        ["Text", '{"city": "Oslo", "party": {"size": "two"}}'],
        ["Case", '{"City": "Oslo", "party": {"size": 2}}'],
        ["Lack", '{"party": {"size": 2}}'],
        ["More", '{"city": "Oslo", "party": {"size": 2}, "mood": "glad"}'],
        ["Book 0", '{"party": {"size":0}, "city": "Town 0"}'],
    ]
    found = audit(rows)
    assert problems(found) == {41: "invalid JSON", 46: "repeated"} | dict.fromkeys(range(42, 46), "odd field")
    for line, words in {42: "party.size is text", 43: "City as city", 44: "lacks city", 45: "mood"}.items():
        assert words in found[line]["reason"]


def test_tool_calls(audit):
    def row(prompt, name, arguments):
        call = {"id": f"call-{random.random()}", "function": {"name": name, "arguments": arguments}}
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"name": "weather"}]}

    rows = [row(f"Rain {n}?", "weather", {"city": f"Town {n}"}) for n in (*range(12), 0)]
    rows += [row("Sun?", "wether", {}), row("Fog?", "weather", {"ctiy": "Rome"}), row("Hail?", "weather", '{"city')]
    assert problems(audit(rows)) == {13: "repeated", 14: "unknown tool", 15: "odd field", 16: "unusable"}


def test_a_model_lists_the_rows_of_highest_loss(audit, tiny):
    rows = [[f"Say {n}", answer] for n, answer in enumerate(["Good day to you.", "zq xj", "It is 12.", "猫"])]
    [(line, finding)] = audit(rows, model=str(tiny())).items()
    paths = (write_rows(tiny().parent / "audited.jsonl", [{"prompt": p, "completion": c}]) for p, c in rows)
    losses = [tutelage.evaluate(tiny(), path, task="answers").loss.model.value for path in paths]
    assert (line, finding["problem"]) == (1 + losses.index(max(losses)), "unlikely")


def test_the_command_keeps_the_users_columns_as_text(tmp_path, capsys):
    with (data := tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["reason", "question", "answer"], *[["007", "=1+1", "Two.\x1b[2J"]] * 2])
    main(["audit", str(data), "--out", str(tmp_path / "out.xlsx")])
    assert "in.csv:3: It repeats in.csv:2." in capsys.readouterr().out
    head, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    cells = {name.value: cell for name, cell in zip(head, row, strict=True)}
    assert [(cells[name].value, cells[name].data_type) for name in ("your_reason", "question")] == [
        ("007", "s"),
        ("=1+1", "s"),
    ]
    for out, words in (tmp_path / "out.xlsx", "--overwrite"), (data, "data files"), (tmp_path / "out.pdf", ".csv"):
        with pytest.raises(tutelage.UserError, match=words):
            tutelage.audit(data, out=out)


def test_it_needs_no_torch():
    check = "import sys, tutelage.cli.commands, tutelage.workflows.audit; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
