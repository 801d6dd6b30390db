import pytest

from tutelage.errors import UserError


@pytest.mark.parametrize(
    "table",
    [
        "question,answer\nQ1,A1",
        " ANSWER , Question (English)\nA1,Q1",
        "text,category\nQ1,A1",
        "Sentiment,Text\nA1,Q1",
        "问题,回答\nQ1,A1",
        "input,output,label\nQ1,A1,billing",
        ",prompt,,response,\n0,Q1,,A1,",
    ],
)
def test_usual_names_need_no_configuration(load, said, table):
    assert said(load("a.csv", table)) == [("Q1", "A1")]


def test_chosen_columns_are_joined_and_only_they_are_used(load, said):
    table = "Tickets\nSubject,Body,System,Agent reply\nS,B,Linux,R\n,B,Linux,R\n"
    data = load("a.csv", table, columns="prompt=Subject+body, response=agent_reply")
    assert said(data) == [("S\n\nB", "R"), ("B", "R")]
    assert data.understood[0].endswith("prompt = Subject + Body, response = Agent reply; unused columns: System")


def test_a_record_is_made_of_several_columns(load, said):
    table = 'Email,Name,City,Order no\nE1,"A ""B""",北京,02134\nE2,C, ,7\nE3,,,\n'
    data = load("a.csv", table, columns="prompt=email,record=order_no+Name+City")
    assert said(data) == [
        ("E1", r'{"Order no": "02134", "Name": "A \"B\"", "City": "北京"}'),
        ("E2", '{"Order no": "7", "Name": "C", "City": null}'),
        ("E3", '{"Order no": null, "Name": null, "City": null}'),
    ]
    assert data.understood[0].endswith("prompt = Email, record = Order no + Name + City")
    assert data.understood[1].endswith("records whose fields are all empty: 1")


def test_a_record_keeps_the_types_of_json_and_leaves_the_prompt_to_its_name(load, said):
    lines = '{"text": "Q1", "label": "x", "price": 12.50, "to": {"tags": ["a"]}}\n{"text": "Q2", "label": false}\n'
    assert said(load("a.jsonl", lines, columns="record=label+price+to.tags")) == [
        ("Q1", '{"label": "x", "price": 12.50, "to.tags": ["a"]}'),
        ("Q2", '{"label": false, "price": null, "to.tags": null}'),
    ]


def test_one_chosen_column_leaves_the_rest_to_their_names(load, said):
    assert said(load("a.csv", 'question,answer,"C++, fixed"\nQ,old,new', columns="response=C++, fixed")) == [
        ("Q", "new")
    ]


def test_messages_may_be_json_in_a_cell(load, said):
    cell = '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]'
    assert said(load("a.tsv", f"id\tlog\n1\t{cell}", columns="messages=log")) == [("Q", "A")]


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("id,Subject,Fix", None, "a.csv: .*columns are: id, Subject, Fix.*--columns prompt=COLUMN,response=COLUMN$"),
        ("question,answer,reply", None, r"could be the response \(answer, reply\)"),
        ("question,answer,answer", None, "could be the response"),
        ("id,text,topic", None, "--columns text=text or --columns prompt=text,response=topic"),
        ("a,b,c", "prompt=a,response=d", "no column is called 'd'.*a, b, c"),
        ("a,b,c", "question=a", "keys are messages, prompt, response"),
        ("a,b,c", "text=a,response=b", "not a mixture"),
        ("a,b,c", "record=a+b,response=c", "cannot go with response="),
        ("x,y,z", "record=y+z", r"--columns prompt=COLUMN,record=y\+z$"),
    ],
)
def test_unclear_columns_are_never_guessed(load, header, columns, message):
    with pytest.raises(UserError, match=message):
        load("a.csv", f"{header}\n1,2,3\n", columns=columns)


@pytest.mark.parametrize(
    ("table", "suggestion"),
    [
        ("question,A,B,C,D,label\n2+2?,3,5,4,6,C", "prompt=question+A+B+C+D,response=label"),
        ("question,a,b,answer\n2+2?,3,4,b", "prompt=question+a+b,response=answer"),
        ("question,option1,option2,answer\n2+2?,3,4,2", "prompt=question+option1+option2,response=answer"),
        ("question,A,B,answer,reply\n2+2?,3,4,B,4", "prompt=question+A+B,response=COLUMN"),
        ("Category,Question,Resolution\nBilling,Why?,Refund", "prompt=Question,response=COLUMN"),
        ("intent,message,What we said\nbill,Why?,We refund it in 3 days.", "prompt=COLUMN,response=COLUMN"),
        ("user,issue,reply\nann,My card was declined twice,Sorry", "prompt=COLUMN,response=reply"),
        ("question,answer,reply\nQ,A,B", "prompt=question,response=COLUMN"),
        ("Fix,Subject\nRestart,Crash", "prompt=COLUMN,response=COLUMN"),
        ("text,type,channel\nHi,chat,email", "prompt=text,response=COLUMN"),
    ],
)
def test_a_doubtful_answer_is_asked_for_and_no_wrong_column_is_suggested(load, table, suggestion):
    with pytest.raises(UserError) as caught:
        load("a.csv", table, stage="sft")
    assert str(caught.value).endswith(f"--columns {suggestion}")


@pytest.mark.parametrize(
    "table",
    [
        "text,label,channel\nQ1,A1,email",
        "question,label,score,user_id,created_at,split\nQ1,A1,0.5,ann,9 Jan 2024,train",
        "user,assistant\nQ1,A1",
        "Q,A\nQ1,A1",
    ],
)
def test_columns_that_only_describe_a_row_raise_no_doubt(load, said, table):
    assert said(load("a.csv", table)) == [("Q1", "A1")]


def test_a_prompt_never_expects_a_guessed_answer(load):
    for table, expected in ("question,A,B,label\nQ,x,y,B", "B"), ("Category,Question,Resolution\nBill,Q,Refund", None):
        assert load("a.csv", table, stage="grpo").rows[0].expected == expected


@pytest.mark.parametrize(
    ("header", "lookalike"),
    [
        ("text,type,channel", "How do I log in?,question,chat"),
        ("text,type,channel", "Help,question,chat"),
        ("What do you need help with?,Kind,Via", "Where is my bike?,question,chat"),
        ("Subject,Kind,Via", "How do I log in again,question,chat"),
    ],
)
def test_values_that_look_like_column_names_are_not_the_header(load, header, lookalike):
    with pytest.raises(UserError, match=f"{header.split(',')[1]}, {header.split(',')[2]}"):
        load("a.csv", f"Tickets\n{header}\nCard declined,complaint,email\n{lookalike}\nCrash,bug,email\n")


def test_a_short_resolution_is_not_passed_over_for_the_category(load):
    with pytest.raises(UserError, match=r"could be Category, or another column \(Resolution\)"):
        load("a.csv", "Category,Message,Resolution\nBilling,My card failed twice,Try again\n")


@pytest.mark.parametrize("header", ["text,label,label_text", "question,category,difficulty"])
def test_a_column_that_describes_the_label_or_the_row_raises_no_doubt(load, said, header):
    assert said(load("a.csv", f"{header}\nQ,A,somewhere in between\n")) == [("Q", "A")]


def test_lists_of_labels_are_answers_even_if_all_are_as_long(load, said):
    rows = [{"text": "Q", "labels": ["a", "b"]}, {"text": "R", "labels": ["c", "d"]}]
    assert said(load("a.jsonl", rows)) == [("Q", '["a", "b"]'), ("R", '["c", "d"]')]
