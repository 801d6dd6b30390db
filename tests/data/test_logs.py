import pytest

TURNS = ["customer,Q", "agent,A", "customer,R", "agent,B"]


def log(columns, times, step=1):
    rows = [f"1,{turn},{when}" for turn, when in zip(TURNS, times.split("|"), strict=True)]
    return "\n".join([f"ticket_id,role,content,{columns}", *rows[::step]])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("columns", "times"),
    [
        ("date,time", "2024-01-01,16:10|2024-01-01,16:30|2024-01-02,09:05|2024-01-02,09:20"),
        ("Time,Day", "4:10 PM,31/01/2024|4:30 PM,31/01/2024|9:05 AM,01/02/2024|9:20 AM,01/02/2024"),
        ("message_date,message_time", "9 Jan 2024,23:50|9 Jan 2024,23:59|10 Jan 2024,0:05|10 Jan 2024,0:06"),
        ("日期,时间", "2024年1月9日,16:10|2024年1月9日,16:30|2024年1月10日,9:05|2024年1月10日,9:20"),
        ("due_date,timestamp", "2024-05-02,2024-01-01 16:10|2024-05-02,2024-01-01 16:30|"
         "2024-05-01,2024-01-02 09:05|2024-05-01,2024-01-02 09:20"),
        ("date", "2024-01-01|2024-01-01|2024-01-02|2024-01-02"),
    ],
)  # fmt: skip
def test_a_log_is_in_order_of_date_and_then_time(load, said, columns, times, step):
    assert said(load("a.csv", log(columns, times, step))) == [("Q", "A", "R", "B")]


@pytest.mark.parametrize("times", ["16:10|16:30|09:05|09:20", "23:58|23:59|00:01|00:02"])
def test_times_with_no_date_do_not_put_the_next_day_first(load, said, times):
    assert said(load("a.csv", log("time", times))) == [("Q", "A", "R", "B")]
