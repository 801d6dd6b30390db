"""The chat page, in headless Chromium."""

from browsing import button, converse, saved, say
from dialects import model_of, scripted
from playwright.sync_api import expect
from tiny import chat, until

from tutelage.feedback.promotions import Promotions

HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'
MARKDOWN = """## Steps
1. Run **this** and `<that>`:
   ```sh
   echo "<i>*hi*</i>"
   ```
2. Then
   - one_two_three
   - [docs](https://docs.example/a) [no](javascript:alert(1)) ![pixel](https://other.example/p.png)

| a | b |
|---|---|
| 1 | *2* |"""


def test_an_answer_names_its_source_which_stays_text(serve, visit, script, tmp_path):
    (tmp_path / "<b>.txt").write_text(f"Vans are red. {HTML}")
    (tmp_path / "other.txt").write_text("Vans are washed daily.")
    page = visit(serve(window=256, documents=[tmp_path]))
    script("Vans are red.")
    converse(page, "What colour are the vans?")
    page.reload()
    page.get_by_text("Source: <b>.txt").click()
    expect(page.locator(".source > div")).to_have_text([f"Vans are red. {HTML}"], use_inner_text=True)


def test_a_person_chats_rates_corrects_and_deletes_and_html_stays_text(serve, visit, script):
    server = serve(window=256)
    page = visit(server)
    script(HTML)
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.2")
    with page.expect_request("**/chat/completions") as sent:
        say(page, HTML)
    assert sent.value.post_data_json["temperature"] == 0.2
    button(page, "Good answer").click()
    expect(button(page, "Good answer")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".user, .answer .markdown")).to_have_text([HTML, HTML])
    assert [(entry["rating"], entry["messages"][0]["content"]) for entry in saved(server)] == [("up", "Be brief.")]

    button(page, "Bad answer").click()
    expect(button(page, "Bad answer")).to_have_attribute("aria-pressed", "true")
    button(page, "Write a better answer").click()
    page.get_by_label("A better answer").fill(HTML + "!")
    button(page, "Save").click()
    expect(page.locator(".correction .plain")).to_have_text(HTML + "!")
    assert [(entry["rating"], entry["correction"]) for entry in saved(server)] == [("down", HTML + "!")]

    button(page, "Withdraw your better answer").click()
    expect(page.locator(".correction")).to_have_count(0)
    assert [(entry["rating"], entry["correction"]) for entry in saved(server)] == [("down", None)]
    button(page, "Write a better answer").click()
    page.get_by_label("A better answer").fill(HTML + "!")
    button(page, "Save").click()
    expect(page.locator(".correction .plain")).to_be_visible()

    button(page, "Feedback").click()
    expect(page.locator(".entry dd")).to_have_text(["Be brief.", HTML, HTML, HTML + "!"])
    assert page.locator("main img, main script, main b, #history img").count() == 0
    assert page.evaluate("window.ran") is None
    button(page, "Delete feedback").click()
    until(lambda: not saved(server))
    expect(page.locator(".entry")).to_have_count(0)


def test_markdown_is_shown_and_fetches_nothing(server, visit, script):
    page = visit(server, viewport={"width": 360, "height": 640}, color_scheme="dark")
    script(MARKDOWN + "\n\n" + "long" * 40)
    say(page, "Hi")
    expect(button(page, "Regenerate")).to_be_visible()
    texts = {
        "h3": ["Steps"],
        "ol strong": ["this"],
        "li p code": ["<that>"],
        "li pre": ['echo "<i>*hi*</i>"'],
        "em": ["2"],
    }
    for selector, expected in (texts | {"ol ul a": ["docs", "pixel"], "th": ["a", "b"]}).items():
        assert page.locator(f".answer {selector}").all_text_contents() == expected
    assert page.evaluate("[document.body, scroller].every(box => box.scrollWidth <= 360)")
    background = "getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    button(page, "Light or dark").click()
    assert dark != page.evaluate(background) == "rgb(255, 255, 255)"


def test_two_models_are_compared_blind_by_the_keyboard(serve, visit, script, tiny):
    server = serve(compare=str(tiny("qwen3")))
    page = visit(server)
    script("First.", "Second.")
    button(page, "Compare").click()
    say(page, "Hi")
    expect(button(page, "B is better")).to_be_enabled()
    left, right = page.locator(".side .markdown").all_text_contents()
    assert not any(model.name in page.locator("#turns").inner_html() for model in server.models.all())
    page.keyboard.press("ArrowRight")
    expect(page.locator(".answer")).to_contain_text("It was written by")
    [entry] = saved(server)
    assert (entry["answer"]["content"], entry["rejected"]["content"]) == (right, left)
    assert {entry["model"], entry["rejected_model"]} == {model.name for model in server.models.all()}
    expect(page.locator(".vote")).to_contain_text(f"by {entry['model']}, and the other by {entry['rejected_model']}.")

    say(page, "Again")
    expect(button(page, "Both are bad")).to_be_enabled()
    button(page, "Both are bad").click()
    expect(page.locator(".answer")).to_have_count(2)
    assert {(entry["rating"], entry["model"]) for entry in saved(server)[:2]} == {
        ("down", model.name) for model in server.models.all()
    }


def test_people_choose_the_models_and_an_open_page_follows_a_promotion(serve, visit, script, tiny):
    first, second, third, new = tiny(), tiny("qwen3"), tiny("llama-biases"), tiny(max_position_embeddings=1024)
    server = serve([first, second, third])
    page = visit(server)
    script("One.", "Two.")
    expect(page.locator("h1")).to_have_text(first.name)
    Promotions(server.models.workspace).promote(str(first), str(new))
    converse(page, "Hi")
    expect(page.locator("h1")).to_have_text(new.name)

    button(page, "Compare").click()
    expect(page.locator("#against")).to_have_value(new.name)
    page.locator("#model").select_option(third.name)
    page.locator("#against").select_option(second.name)
    page.reload()
    converse(page, "Again")
    button(page, "Tie").click()
    expect(page.locator(".vote")).to_be_visible()
    [entry] = saved(server)
    assert {entry["model"], entry["rejected_model"]} == {second.name, third.name}


def test_stop_regenerate_and_history(server, visit, script):
    page = visit(server)
    script("word " * 300, pause=0.05)
    with page.expect_request("**/chat/completions") as first:
        say(page, "First chat")
    expect(page.locator(".answer")).to_contain_text("word")
    button(page, "Stop").click()
    expect(page.locator(".answer")).to_contain_text("Cut short")
    until(lambda: not server.llm.engine.busy)
    script("Short.")
    with page.expect_request("**/chat/completions") as second:
        button(page, "Regenerate").click()
    assert [sent.value.post_data_json["temperature"] for sent in (first, second)] == [None, 0.7]
    expect(page.locator(".answer .markdown")).to_have_text("Short.")
    expect(button(page, "Send")).to_be_visible()
    button(page, "New chat").click()
    page.reload()
    expect(page.locator(".answer")).to_have_count(0)
    button(page, "First chat").click()
    expect(page.locator(".answer .markdown")).to_have_text("Short.")
    button(page, "Delete chat").click()
    assert page.evaluate("localStorage.length") == 0


def test_enter_does_not_send_while_an_input_method_is_composing(server, visit, script):
    page = visit(server)
    script("好")
    page.get_by_label("Message").focus()
    devtools = page.context.new_cdp_session(page)
    devtools.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    assert page.locator(".user").count() == 0
    devtools.send("Input.insertText", {"text": "你好"})
    page.keyboard.press("Enter")
    expect(page.locator(".user")).to_have_text("你好")


def test_a_wrong_key_is_called_wrong_in_any_script_and_the_right_one_then_works(serve, visit, script):
    page = visit(serve(api_key="钥匙-é"))
    script("Hello.")
    key = page.get_by_label("This server needs its API key")
    for wrong in "typo", "密码", "it\u2019s", "a\x01b":
        key.fill(wrong)
        with page.expect_response("**/models"):
            page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong.")
    button(page, "Cancel").click()
    expect(page.locator("#notice")).to_contain_text("missing or wrong")
    say(page, "Hi")
    key.fill("钥匙-é")
    page.keyboard.press("Enter")
    expect(page.locator(".answer .markdown")).to_have_text("Hello.")
    page.reload()
    expect(page.locator("h1")).to_contain_text("llama")


def test_a_user_withdraws_their_own_feedback_and_the_admin_sees_everyones(serve, visit, script):
    server = serve(api_key="secret", admin_key="boss")
    server.http.headers["Authorization"] = "Bearer boss"
    server.http.post("/v1/feedback", json={"messages": chat("Someone else's", "Yes"), "rating": "up"})
    page = visit(server)
    script("Hello.")
    page.get_by_label("This server needs its API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    say(page, "Mine")
    for pressed, entries in ("true", 2), ("false", 1), ("true", 2):
        button(page, "Good answer").click()
        expect(button(page, "Good answer")).to_have_attribute("aria-pressed", pressed)
        assert len(saved(server)) == entries
    button(page, "Feedback").click()
    expect(page.locator(".entry dd")).to_have_text(["Mine", "Hello."])
    button(page, "Delete feedback").click()
    expect(page.locator(".entry")).to_have_count(0)
    button(page, "Show everyone's").click()
    for wrong in "typo", "secret":
        page.get_by_label("Everyone's feedback needs the admin key").fill(wrong)
        with page.expect_response("**/feedback?limit=1"):
            page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong.")
    assert page.evaluate("sessionStorage['tutelage-key']") == "secret"
    page.get_by_label("Everyone's feedback needs the admin key").fill("boss")
    page.keyboard.press("Enter")
    expect(page.locator(".entry dd")).to_have_text(["Someone else's", "Yes"])


def test_a_thought_is_folded_kept_and_sent_with_a_rating(visit, serve, tmp_path, monkeypatch):
    server = serve(model_of("qwen3", tmp_path / "thinker"), quant="none")
    sampler = scripted(server.llm.encoder.tokenizer, f"<think>\n{HTML}\n</think>\n\nYes.<|im_end|>")
    monkeypatch.setattr("tutelage.server.turns.Sampler", sampler)
    say(page := visit(server), "Well?")
    button(page, "Good answer").click()
    expect(button(page, "Good answer")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".answer .markdown")).to_have_text("Yes.")
    expect(page.get_by_text(HTML)).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text(HTML)).to_be_visible()
    assert server.http.get("/v1/feedback").json()["data"][0]["answer"]["reasoning_content"] == HTML
