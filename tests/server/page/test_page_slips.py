"""The chat page loses nothing to a slip, a reload, a second tab or a failing server, and anyone can read it."""

import json
import re

import pytest
from browsing import PHONE, button, check_legible, converse, correct, rate, saved, say, transcript
from playwright.sync_api import expect

import tutelage

ENDLESS = "word " * 900


@pytest.fixture
def page(server, visit, script):
    """The shared server's page, with no feedback stored."""
    for entry in saved(server):
        server.http.delete(f"/v1/feedback/{entry['id']}")
    script("One.", "Two.", "Three.", "Four.")
    return visit(server)


def second_tab(page, title):
    tab = page.context.new_page()
    tab.goto(page.url)
    button(tab, title).click()
    return tab


def compare(page, text="Hi"):
    """Gives the texts of A and B."""
    if button(page, "Compare").get_attribute("aria-pressed") == "false":
        button(page, "Compare").click()
    converse(page, text)
    expect(button(page, "Tie")).to_be_enabled()
    return page.locator(".side .markdown").all_text_contents()


def vote(page, choice):
    button(page, choice).click()
    expect(page.locator(".duel")).to_have_count(0)


def test_typing_after_a_comparison_writes_a_message_and_casts_no_vote(page, server):
    compare(page)
    for clicked in page.locator(".side .markdown").first, page.locator("h1"), page.get_by_label("Message"):
        page.get_by_label("Message").fill("")
        clicked.click()
        page.keyboard.type("but why? 1 or 2")
        page.keyboard.press("ArrowLeft")
        expect(page.get_by_label("Message")).to_have_value("but why? 1 or 2")
    expect(button(page, "Tie")).to_be_enabled()
    assert (saved(server), page.locator("kbd").all_text_contents()) == ([], ["←", "→"])


@pytest.mark.parametrize(
    ("choice", "undo", "said", "entries"),
    [
        ("B is better", "Undo vote", "You chose this answer.", [(None, False)]),
        ("Tie", "Undo vote", "You called it a tie.", [(None, True)]),
        ("Both are bad", "Undo vote", "You found both answers bad.", [("down", False)] * 2),
        ("Both are bad", "Bad answer", "You found both answers bad.", [("down", False)] * 2),
    ],
)
def test_each_vote_is_stored_acknowledged_and_undone_whole(page, server, choice, undo, said, entries):
    sides = compare(page)
    vote(page, choice)
    expect(page.get_by_role("status").last).to_contain_text(said)
    expect(page.get_by_label("Message")).to_be_focused()
    assert [(entry["rating"], entry["tie"]) for entry in saved(server)] == entries
    page.reload()
    button(page, undo).click()
    expect(page.locator(".side .markdown")).to_have_text(sides)
    assert saved(server) == []


def test_a_correction_keeps_its_text_and_caret_while_another_answer_ends_and_after_a_reload(page, script):
    converse(page, "First")
    script(ENDLESS, pause=0.05)
    say(page, "Second")
    expect(page.locator(".answer").last).to_contain_text("word")
    button(page, "Write a better answer").click()
    editor = page.get_by_label("A better answer")
    editor.fill("Half a")
    page.keyboard.press("ArrowLeft")
    button(page, "Stop").dispatch_event("click")  # which leaves the focus where it is
    expect(button(page, "Regenerate")).to_be_visible()
    page.keyboard.type("ide")
    expect(editor).to_have_value("Half idea")
    page.reload()
    expect(editor).to_have_value("Half idea")


def test_two_tabs_on_one_chat_keep_each_others_turns_ratings_and_settings(page):
    converse(page, "First")
    tab = second_tab(page, "First")
    converse(tab, "Second")
    expect(transcript(page)).to_have_count(4)
    expect(button(page, "Regenerate")).to_be_visible()
    rate(page, "Good answer")
    button(tab, "Settings").click()
    tab.get_by_label("System prompt").fill("Be brief.")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    converse(page, "Third")
    for each in [page, tab] * 2:
        expect(transcript(each)).to_have_text(["First", "One.", "Second", "Two.", "Third", "Three."])
        expect(button(each, "Good answer").nth(1)).to_have_attribute("aria-pressed", "true")
        each.reload()
    button(tab, "Delete chat").click()
    expect(transcript(page)).to_have_count(0)


def test_two_tabs_that_send_before_hearing_of_each_other_both_keep_their_turns(page):
    converse(page, "First")
    page.context.add_init_script("addEventListener('storage', (event) => event.stopImmediatePropagation())")
    tab = second_tab(page, "First")
    converse(page, "Second")
    expect(transcript(tab)).to_have_count(2)
    converse(tab, "Third")
    page.reload()
    expect(transcript(page)).to_have_text(["First", "One.", "Second", "Two.", "Third", "Three."])


def test_a_tab_waits_for_the_answer_that_another_is_receiving(page, script):
    script(ENDLESS, pause=0.05)
    say(page, "First")
    tab = second_tab(page, "First")
    expect(tab.locator("[aria-busy=true]")).to_contain_text("word")
    say(tab, "Second")
    expect(tab.locator("#notice")).to_contain_text("Another tab")
    page.reload()
    expect(tab.locator(".answer")).to_contain_text("Cut short")
    expect(tab.get_by_label("Message")).to_have_value("Second")


def test_a_reload_keeps_a_partial_answer_an_open_comparison_and_unsent_text(page, server, script):
    script(ENDLESS, pause=0.05)
    say(page, "First")
    expect(page.locator(".answer")).to_contain_text("word word")
    page.reload()
    expect(page.locator(".answer")).to_contain_text(re.compile("word word.*Cut short"))

    script("Left.", "Right.")
    sides = compare(page)
    page.get_by_label("Message").fill("Not sent")
    page.reload()
    expect(page.locator(".side .markdown")).to_have_text(sides)
    expect(page.get_by_label("Message")).to_have_value("Not sent")
    expect(button(page, "Compare")).to_have_attribute("aria-pressed", "true")
    button(page, "B is better").click()
    expect(page.locator(".answer .markdown").last).to_have_text(sides[1])
    assert [entry["rejected"]["content"] for entry in saved(server)] == [sides[0]]


def test_regenerating_never_loses_the_rated_answer(page):
    def shows(text, liked):
        expect(transcript(page)).to_have_text(["Hi", text])
        expect(button(page, "Good answer")).to_have_attribute("aria-pressed", liked)

    converse(page, "Hi")
    rate(page, "Good answer")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    button(page, "Regenerate").click()
    expect(page.locator("#turns .failure")).to_contain_text("cannot be reached")
    shows("One.", "true")
    page.evaluate("() => { fetch = () => new Promise(() => {}); }")  # the server never answers
    button(page, "Try again").click()
    expect(button(page, "Stop")).to_be_visible()
    page.reload()
    shows("One.", "true")
    button(page, "Regenerate").click()
    shows("Two.", "false")
    button(page, "Previous answer").click()
    shows("One.", "true")


def test_a_message_that_is_too_long_is_edited(page):
    converse(page, "word " * 1100)
    expect(page.locator("#turns .failure")).to_contain_text("context is 1,024 tokens")
    button(page, "Edit my message").click()
    page.get_by_label("Your new wording").fill("Short")
    button(page, "Ask again").click()
    expect(transcript(page)).to_have_text(["Short", "One."])
    expect(page.locator("#history .open")).to_have_text(["Short"])


def test_editing_an_answered_message_branches_and_keeps_the_chat(page):
    converse(page, "First", "Second")
    button(page, "Edit").last.click()
    page.get_by_label("Your new wording").fill("Other")
    button(page, "Ask again").click()
    expect(transcript(page)).to_have_text(["First", "One.", "Other", "Three."])
    button(page, "First").last.click()
    expect(transcript(page)).to_have_text(["First", "One.", "Second", "Two."])


def test_a_full_context_goes_on_without_its_oldest_messages(page, server):
    converse(page, "First", "Second", "Third", "猫" * 220, "狗" * 220)
    button(page, "Leave out the oldest messages").click()
    expect(button(page, "Good answer")).to_have_count(5)
    expect(page.locator(".start + .question")).to_have_text("狗" * 220)
    page.reload()
    converse(page, "More")
    rate(page, "Good answer")
    assert [turn["content"] for turn in saved(server)[0]["messages"]] == ["狗" * 220, "One.", "More"]


def test_settings_outlast_a_reload_before_the_first_message_and_limit_a_runaway_answer(page, script):
    script(ENDLESS)
    button(page, "Settings").click()
    for label, value in ("System prompt", "Be brief."), ("Temperature", "0.2"), ("Longest answer", "4"):
        page.get_by_label(label).fill(value)
    page.reload()
    with page.expect_request("**/chat/completions") as sent:
        say(page, "Hi")
    body = sent.value.post_data_json
    assert (body["messages"][0]["content"], body["temperature"], body["max_tokens"]) == ("Be brief.", 0.2, 4)
    expect(page.locator(".answer")).to_contain_text("Cut short")


def test_deleted_feedback_is_gone_from_every_chat_and_tab(page):
    converse(page, "Closed chat")
    correct(page, "Better.")
    tab = second_tab(page, "Closed chat")
    button(page, "New chat").click()
    for choice in "A is better", "Both are bad":
        compare(page, "Open chat")
        vote(page, choice)
    marks = ".answer [aria-pressed=true], .correction, .vote"
    for each, count in (page, 3), (tab, 2):
        expect(each.locator(marks)).to_have_count(count)
    button(page, "Feedback").click()
    for left in 3, 2, 1, 0:
        button(page, "Delete feedback").first.click()
        expect(page.locator(".entry")).to_have_count(left)
        expect(page.locator("h1")).to_be_focused()
    expect(tab.locator(marks)).to_have_count(0)
    for title, answers in ("Open chat", 2), ("Closed chat", 1):
        button(page, title).click()
        expect(page.locator(".answer")).to_have_count(answers)
        expect(page.locator(marks)).to_have_count(0)


def test_an_answer_that_was_chosen_liked_and_then_corrected_is_never_exported_as_good(page, server, tmp_path):
    chosen, other = compare(page)
    vote(page, "A is better")
    rate(page, "Good answer")
    correct(page, "Better.")
    rate(page, "Good answer", pressed="false")
    expect(page.locator("#notice")).to_have_text("Withdraw your better answer first.")
    assert saved(server)[0]["rating"] == "down"
    out = tutelage.export_feedback(workspace=server.workspace, out=tmp_path / "rows.jsonl", stage="kto")
    rows = [(row["completion"][0]["content"], row["label"]) for row in map(json.loads, out.read_text().splitlines())]
    assert rows == [(other, False), ("Better.", True)]
    assert chosen not in dict(rows)


def test_a_deleted_chat_comes_back_whole(page):
    converse(page, "First", "Second")
    rate(page, "Good answer")
    button(page, "Delete chat").dblclick()
    expect(transcript(page)).to_have_count(0)
    assert not [key for key in page.evaluate("Object.keys(localStorage)") if key != "tutelage-token"]
    button(page, "Undo").click()
    page.reload()
    expect(transcript(page)).to_have_text(["First", "One.", "Second", "Two."])
    expect(button(page, "Good answer").last).to_have_attribute("aria-pressed", "true")


def test_a_double_click_acts_once(page, server, script):
    script("The whole of a slow answer.", pause=0.05)
    page.get_by_label("Message").fill("Hi")
    button(page, "Send").dblclick(delay=50)
    expect(button(page, "Regenerate")).to_be_visible()
    expect(transcript(page)).to_have_text(["Hi", "The whole of a slow answer."])
    button(page, "Good answer").dblclick(delay=200)
    expect(button(page, "Good answer")).to_have_attribute("aria-pressed", "true")
    assert [entry["rating"] for entry in saved(server)] == ["up"]


def test_the_keyboard_keeps_its_place(page):
    converse(page, "Hi")
    for pressed in "true", "false":
        button(page, "Bad answer").press("Enter")
        expect(button(page, "Bad answer")).to_have_attribute("aria-pressed", pressed)
        expect(button(page, "Bad answer")).to_be_focused()
    steps = [
        ("Write a better answer", page.get_by_label("A better answer")),
        ("Cancel", page.get_by_label("Message")),
        ("Regenerate", page.get_by_label("Message")),
        ("Delete chat", button(page, "Undo")),
    ]
    for name, focused in steps:
        button(page, name).press("Enter")
        expect(focused).to_be_focused()


def test_a_chat_of_version_1_opens_whole_and_goes_on(page, server):
    answer = {"role": "assistant", "finish_reason": "stop", "system": "Old prompt", "model": "desk"}
    turns = [turn for n in range(6) for turn in ({"role": "user", "content": f"Q{n}"}, answer | {"content": f"A{n}"})]
    turns[1] |= {"id": "chatcmpl-1", "note": "You chose this answer.", "reasoning_content": "Hmm"}
    turns[11] |= {"id": "chatcmpl-2", "rating": "down", "correction": "Better."}
    stored = json.dumps({"version": 1, "id": "1767225600000-a", "system": "Now", "temperature": 0.3, "turns": turns})
    page.evaluate("(chat) => localStorage.setItem('tutelage-chat-1767225600000-a', chat)", stored)
    page.reload()
    button(page, "Q0").click()
    texts = [turn["content"] for turn in turns]
    expect(transcript(page)).to_have_text(texts)
    for shown in "You chose this answer.", "Hmm", "Better.":
        expect(page.locator("#turns")).to_contain_text(shown)
    expect(page.get_by_label("System prompt")).to_have_value("Now")
    assert page.evaluate("({...localStorage})") == {"tutelage-chat-1767225600000-a": stored}

    correct(page, "Best.")
    assert [turn["content"] for turn in saved(server)[0]["messages"]] == ["Old prompt", *texts[:-1]]
    converse(page, "New")
    page.reload()
    expect(transcript(page)).to_have_text([*texts, "New", "One."])
    expect(page.locator(".correction .plain")).to_have_text("Best.")


@pytest.mark.parametrize("device", [{"color_scheme": "light"}, {"color_scheme": "dark"} | PHONE], ids=["light", "dark"])
def test_all_text_has_a_contrast_of_4_5_and_fits_the_screen(server, visit, script, device):
    page = visit(server, **device)
    script("> A [link](https://docs.example) and `code`.\n```sh\nls\n```", "Two.", "Three.")
    button(page, "Settings").click()
    check_legible(page)
    converse(page, "Hi")
    rate(page, "Good answer")
    compare(page)
    check_legible(page)
    vote(page, "Tie")
    correct(page, "Better.")
    button(page, "Undo vote").hover()
    check_legible(page)
    converse(page, "word " * 1100)
    check_legible(page)
    if button(page, "Menu").is_visible():
        button(page, "Menu").click()
    button(page, "Delete chat").click()
    check_legible(page)
    button(page, "Feedback").click()
    expect(page.locator(".badge.up").first).to_be_visible()
    check_legible(page)
