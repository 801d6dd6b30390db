"""From a spreadsheet to a promoted model, in a browser. The tests share one server, and where they can one job."""

import io
import json
import os
import re
import shutil
import socket
import time
from zipfile import ZipFile, is_zipfile

import openpyxl
import pytest
from browsing import OTHER_HOST, PHONE, button, check_legible, converse
from playwright.sync_api import expect
from serving import running
from tiny import chat

import tutelage
from tutelage.server.jobs import process

PATIENCE = 600  # seconds, for a job on a busy machine
HTML = "<img src=x onerror=window.ran=1>"
# No column has a usual name, and a colour has nothing to do with its order, so some answers must be wrong.
HEADER = "Ref", "What they wrote", "Paint"
ROWS = [(n, f"Quagga {n * 7 % 40} {HTML}", ["red", "green", "blue"][n % 3]) for n in range(40)]
COLUMNS = "prompt=What they wrote,response=Paint"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """It has no model of its own. A tiny one stands in for the published ones."""
    workspace = tmp_path_factory.mktemp("training") / "workspace"
    with pytest.MonkeyPatch.context() as patch, running([], workspace=workspace, api_key="u", admin_key="a") as server:
        patch.setattr("tutelage.server.jobs.routes.BASE_MODELS", ["./missing", str(tiny())])
        patch.setattr("tutelage.server.jobs.process.NICENESS", 0)
        server.http.headers["Authorization"] = "Bearer a"
        yield server


@pytest.fixture(scope="module")
def workbook(tmp_path_factory):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Orders")
    for row in HEADER, *ROWS, (99, "It has no answer", None):
        sheet.append(row)
    book.save(path := tmp_path_factory.mktemp("upload") / "orders.xlsx")
    return path


@pytest.fixture(scope="module")
def request_body(server, workbook, tiny):
    file = upload(server, workbook.name, workbook.read_bytes())
    return {"model": str(tiny()), "training_file": file, "options": {"sheet": "Orders", "columns": COLUMNS}}


@pytest.fixture
def job(server, request_body):
    """One that has succeeded: an earlier test's, if there is one."""

    def succeeded():
        return next((job for job in get(server, "jobs")["data"] if job["status"] == "succeeded"), None)

    if not succeeded():
        post(server, "jobs", request_body)
    return wait_for(succeeded)


def upload(server, name, content):
    return server.http.post("/v1/files", files={"file": (name, content)}, data={"purpose": "fine-tune"}).json()["id"]


def get(server, path):
    return server.http.get(f"/v1/fine_tuning/{path}").raise_for_status().json()


def post(server, path, body=None):
    return server.http.post(f"/v1/fine_tuning/{path}", json=body).raise_for_status().json()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


def answering(server, model):
    """The name of the model that answers, or else the error's status."""
    body = {"model": model, "messages": chat("Hi"), "max_tokens": 1}
    response = server.http.post("/v1/chat/completions", json=body, headers={"Authorization": "Bearer a"})
    return response.json().get("model", response.status_code)


def enter_key(page, label, key):
    page.get_by_label(label).fill(key)
    page.keyboard.press("Enter")


def press(page, name):
    button(page, name).focus()
    page.keyboard.press("Enter")


def test_the_whole_job_from_another_machine_with_keys_and_reloads(server, visit, workbook, tiny, tmp_path):
    page = visit(server, host=OTHER_HOST)
    assert not page.evaluate("isSecureContext")
    enter_key(page, "This server needs its API key", "u")
    enter_key(page, "Training needs the admin key", "a")
    expect(page.locator("h1")).to_have_text("Train a model")

    carrying = "() => { const data = new DataTransfer(); data.items.add(new File(['%PDF-1.7'], 'a.pdf')); return data }"
    page.dispatch_event("#drop-zone", "drop", {"dataTransfer": page.evaluate_handle(carrying)})
    expect(page.locator("#rows")).to_contain_text("a.pdf")
    expect(button(page, "Start training")).to_be_hidden()
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a file")
    chooser.value.set_files(workbook)
    expect(page.locator("#rows")).to_contain_text("Choose one above")
    assert "a.pdf" not in server.http.get("/v1/files").text
    page.get_by_label("Sheet", exact=True).select_option("Orders")
    expect(page.locator("#rows")).to_contain_text("which column holds the question")
    page.get_by_label("What they wrote", exact=True).select_option("Question")
    page.get_by_label("Paint", exact=True).focus()
    page.keyboard.press("a")
    expect(page.locator("#rows")).to_contain_text("40 rows can be used. The task: labels.")
    expect(page.get_by_label("Paint", exact=True)).to_be_focused()
    page.get_by_label("A name for your model").fill("paint shop")

    page.reload()
    expect(page.locator("#rows dd")).to_have_text(list(ROWS[0][1:]))
    expect(page.locator("#rows")).to_contain_text("orders.xlsx:42: Paint is empty")
    expect(page.locator("#bases label:has(:disabled)")).to_contain_text("not a folder")
    expect(page.locator("#bases label:has(:checked)")).to_contain_text(re.compile(r"weights · .*minute.* GB of memory"))
    check_legible(page)
    press(page, "Start training")
    expect(button(page, "Stop training")).to_be_visible()
    page.reload()
    expect(page.locator(".outcome")).to_contain_text("The tuned model is", timeout=1000 * PATIENCE)
    job = get(server, "jobs")["data"][0]
    name, mistakes = job["fine_tuned_model"], get(server, f"jobs/{job['id']}/verdict")["mistakes"]
    assert name.startswith(f"ft:{tiny().name}:paint-shop:") and mistakes
    wrong = page.locator("details", has_text="Wrong answers").locator("dd:last-child")
    expect(wrong).to_have_text([mistake["expected"] for mistake in mistakes])
    assert page.locator("main img").count() == 0 and page.evaluate("window.ran") is None

    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.suggested_filename == "paint-shop.zip"
    ZipFile(download.value.path()).extractall(tmp_path)
    assert tutelage.load(tmp_path / "paint-shop").chat(ROWS[0][1]) in ("red", "green", "blue")

    assert answering(server, "gpt-4") == 404
    press(page, "Promote")
    expect(button(page, "Undo promotion")).to_be_focused()
    assert answering(server, "gpt-4") == name
    press(page, "Undo promotion")
    expect(button(page, "Promote")).to_be_visible()
    assert answering(server, "gpt-4") == 404

    press(page, "Chat with before and after")
    converse(page, ROWS[0][1])
    expect(page.locator(".side h2")).to_have_text(["Before", "After"])
    before, after = page.locator(".side .markdown").all_text_contents()
    assert after in ("red", "green", "blue") and before != after
    button(page, "After is better").click()
    expect(page.locator(".vote")).to_contain_text(f"by {name}, and the other by {name}:before.")


def test_a_phone_in_the_dark_follows_the_curve_stops_the_job_and_reads_a_verdict(server, visit, request_body, job):
    endless = post(server, "jobs", request_body | {"options": request_body["options"] | {"steps": 10**5}})
    page = visit(server, color_scheme="dark", **PHONE)
    enter_key(page, "This server needs its API key", "a")
    page.get_by_role("button", name=re.compile("Waiting|Training$")).click()
    curve = page.locator(".curve path.train")
    expect(curve).to_have_attribute("d", re.compile("L"), timeout=1000 * PATIENCE)
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    expect(page.locator("#job")).to_contain_text(re.compile(r"Step \d+ of 100000, with .* left"))
    check_legible(page)
    button(page, "Stop training").click()
    expect(page.locator("#job h2")).to_have_text("Stopped")
    assert get(server, f"jobs/{endless['id']}")["status"] == "cancelled"
    assert server.http.get(f"/v1/fine_tuning/jobs/{endless['id']}/model.zip").status_code == 409

    folder = server.workspace / "jobs" / endless["id"]
    pid = json.loads((folder / "object.json").read_text())["internal"]["pid"]
    wait_for(lambda: not process.find(pid, folder / "model"))
    button(page, "Delete").click()
    expect(page.locator("h1")).to_have_text("Train a model")
    assert endless["id"] not in str(get(server, "jobs"))
    page.get_by_role("button", name=job["fine_tuned_model"]).click()
    page.get_by_text("Figures", exact=True).click()
    expect(page.locator("#job table").first).to_contain_text("95% interval")
    check_legible(page)


def test_the_download_quotes_no_row(server, job):
    archive = ZipFile(io.BytesIO(server.http.get(f"/v1/fine_tuning/jobs/{job['id']}/model.zip").content))
    names = {name.partition("/")[2] for name in archive.namelist()}
    assert {"README.md", "config.json", "model.safetensors"} <= names and not names & {"run.json", "report.html"}
    private = b"Quagga", os.fsencode(server.workspace)
    assert [name for name in archive.namelist() if any(text in archive.read(name) for text in private)] == []


def test_a_promotion_outlasts_a_restart_with_or_without_a_model(server, job, tiny):
    name, path = job["fine_tuned_model"], f"/v1/fine_tuning/jobs/{job['id']}/promotion"
    assert server.http.delete(path).status_code == 409
    assert server.http.post(path).json() == {"promoted": "latest", "replaces": None}
    assert server.http.post(path).status_code == 409
    with running([], workspace=server.workspace) as restarted:
        assert answering(restarted, "gpt-4") == name
    with running(tiny(), workspace=server.workspace) as restarted:
        assert [answering(restarted, model) for model in (tiny().name, f"{name}:before")] == [name, f"{name}:before"]
        assert restarted.http.delete(path).json()["promoted"] is None
        wait_for(lambda: answering(restarted, "gpt-4") == tiny().name)
        assert [answering(restarted, model) for model in (name, f"{name}:before")] == [name, tiny().name]
        assert restarted.http.get(path).json()["replaces"] == tiny().name
    wait_for(lambda: answering(server, "gpt-4") == 404)


def test_an_estimate_has_the_jobs_own_steps_and_follows_the_clock(server, job, request_body, monkeypatch):
    estimate = post(server, "estimate", request_body)
    events = get(server, f"jobs/{job['id']}/events?limit=1000")["data"]
    assert {event["data"]["total_steps"] for event in events if event["type"] == "metrics"} == {estimate["steps"]}
    assert any(f"Memory: about {estimate['memory_bytes'] / 1e9:.1f} of" in event["message"] for event in events)
    clock = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: 100 * clock())
    assert post(server, "estimate", request_body)["seconds"] > 10 * estimate["seconds"] > 0


@pytest.mark.parametrize(
    ("name", "content", "rows", "problem"),
    [
        (
            "chats.jsonl",
            b'{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}',
            1,
            "",
        ),
        ("texts.jsonl", b'{"text": "Plain."}\n{"text": "\\ud800"}\n[', 1, ""),
        ("header.csv", b"question,answer\n", 0, "header.csv has no rows"),
        ("damaged.xlsx", b"PK\x03\x04cut off", 0, "damaged.xlsx"),
    ],
)
def test_a_preview_explains_any_file_under_its_own_name(server, name, content, rows, problem):
    preview = post(server, "preview", {"training_file": (file := upload(server, name, content))})
    assert (preview["rows"], len(preview["examples"])) == (rows, rows) and file not in str(preview)
    assert problem in preview["problem"] if problem else preview["problem"] is None


def test_the_routes_need_the_admin_key_and_take_no_path(server, job, request_body, workbook):
    own = [f"jobs/{job['id']}/{route}" for route in ("verdict", "promotion", "model.zip")]
    calls = [*(("GET", path) for path in ["models", *own]), *(("POST", path) for path in ("preview", "estimate"))]
    for method, path in [*calls, ("POST", own[1]), ("DELETE", own[1])]:
        response = server.http.request(method, f"/v1/fine_tuning/{path}", headers={"Authorization": "Bearer u"})
        assert response.status_code == 403
    assert server.http.post("/v1/fine_tuning/preview", json={"training_file": str(workbook)}).status_code == 404
    folder = {"model": str(server.workspace / "jobs" / job["id"] / "model")}
    assert server.http.post("/v1/fine_tuning/estimate", json=request_body | folder).status_code == 400


@pytest.fixture
def firefox(tmp_path, monkeypatch):
    """Playwright cannot drive a stock Firefox, so this is Mozilla's own driver."""
    if not (binary := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    marionette = pytest.importorskip("marionette_driver.marionette")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    prefs = {"browser.download.dir": str(tmp_path), "browser.download.folderList": 2}
    files = {"workspace": str(tmp_path), "gecko_log": str(tmp_path / "firefox.log")}
    with monkeypatch.context() as patch:  # only for Firefox: in a new home, a job would compile every kernel
        patch.setenv("HOME", str(tmp_path))
        driver = marionette.Marionette(bin=binary, port=port, headless=True, prefs=prefs, startup_timeout=120, **files)
    try:
        driver.start_session({"unhandledPromptBehavior": "accept"})
        yield driver
    finally:
        driver.cleanup()


def test_the_main_path_in_firefox(server, firefox, tmp_path):
    def shown(xpath):
        return wait_for(lambda: next((e for e in firefox.find_elements("xpath", xpath) if e.is_displayed()), None))

    def click(name):
        shown(f"//button[normalize-space()='{name}']").click()

    (table := tmp_path / "orders.csv").write_text("\n".join(",".join(map(str, row)) for row in [HEADER, *ROWS[:16]]))
    firefox.navigate(server.url)
    shown("//input[@id='key']").send_keys("a")
    click("Continue")
    shown("//div[@id='drop-zone']")
    firefox.find_element("id", "file").send_keys(str(table))
    for column, part in ("What they wrote", "prompt"), ("Paint", "response"):
        option = f"//select[@aria-label='{column}']/option[@value='{part}']"
        shown(option).click()
        shown(f"{option}[@selected]")  # as drawn from the server's answer
    shown("//div[@id='bases']//span[contains(., 'GB of memory')]")
    click("Start training")
    assert "The tuned model is" in shown("//div[contains(@class, 'outcome')]").text
    assert shown("//figure/*[name()='svg']").rect["height"] > 100
    click("Download")
    wait_for(lambda: is_zipfile(tmp_path / "model.zip"))
    click("Chat with before and after")
    shown("//textarea[@id='message']").send_keys("Quagga 7\ue007")  # WebDriver's code for Enter
    shown("//button[starts-with(., 'After is better') and not(@disabled)]")
    assert shown("(//div[@class='markdown'])[2]").text in ("red", "green", "blue")
