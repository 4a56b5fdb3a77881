"""Opening the page, and talking through it."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.support import server_process

DESK = Path(__file__).with_name("desk.py")


@contextmanager
def desk_server(*arguments, cwd):
    """`a2a-actors serve --inspect`, as (process, the link that it prints)."""
    with server_process("--inspect", *arguments, cwd=cwd, target=f"{DESK}:agent") as (process, _):
        yield process, next(line for line in process.stdout if line.startswith("Inspect:")).split()[1]


@contextmanager
def admin_console(store):
    """`a2a-actors admin console`, as the link that it prints."""
    command = [sys.executable, "-m", "a2a_actors", "admin", "console", "--store", store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.kill()


def origin_of(link):
    return link.partition("/inspect")[0]


@contextmanager
def opened(browser, link, **options):
    """No script may fail, be injected or break the policy, and only the page's own calls may go out."""
    own = re.compile(rf"{re.escape(origin_of(link))}/(inspect\b.*|second/|files\?.*|)")
    problems = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: own.fullmatch(request.url) or problems.append(request.url))
        page.goto(link)
        yield page
        assert page.evaluate("window.ran") is None
        assert page.locator("body :is(script, link, iframe, img:not([src^='data:']))").count() == 0
    assert problems == []


def expect_state(page, state):
    expect(page.locator(".task.open footer .badge")).to_have_text(state)
    return page.locator(".task.open")


def say(page, text, state):
    """Returns the task that took the message, once that is in this state."""
    expect(page.locator("#send")).to_be_enabled()
    said = page.locator(".bubble.user").count()
    page.fill("#text", text)
    page.press("#text", "Enter")
    expect(page.locator(".bubble.user")).to_have_count(said + 1)
    return expect_state(page, state)


def open_id(page):
    return re.search(r"task=([^&]+)", page.evaluate("location.hash"))[1]


def sign_in(page, token):
    page.fill("#token", token)
    page.press("#token", "Enter")
