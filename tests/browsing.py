"""What a person does on the chat page."""

from pathlib import Path

from playwright.sync_api import expect

OTHER_HOST = "tutelage.test"  # it leads to loopback, but the browser and the server treat it as another machine
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def saved(server):
    return server.http.get("/v1/feedback").json()["data"]


def converse(page, *texts):
    """Sends each message, and waits for its answer or its comparison to end."""
    for text in texts:
        say(page, text)
        expect(page.locator(".user").last).to_have_text(text)
        expect(button(page, "Send")).to_be_visible()


def rate(page, thumb, pressed="true"):
    button(page, thumb).last.click()
    expect(button(page, thumb).last).to_have_attribute("aria-pressed", pressed)


def correct(page, text):
    button(page, "Write a better answer").last.click()
    page.get_by_label("A better answer").fill(text)
    button(page, "Save").click()
    expect(page.locator(".correction .plain").last).to_have_text(text)


def check_legible(page):
    """All text has a contrast of 4.5, and nothing is wider than the screen."""
    found = page.evaluate((Path(__file__).parent / "server/page/contrasts.js").read_text())
    assert len(found) > 3 and [(text, ratio) for text, ratio in found if ratio < 4.5] == []
    assert page.evaluate("[document.body, scroller].every(box => box.scrollWidth <= innerWidth)")


def transcript(page):
    return page.locator(".user, .answer .markdown")
