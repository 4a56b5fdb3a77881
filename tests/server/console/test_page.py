"""The page in headless Chromium, against `a2a-actors serve --inspect`."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.chromium import browser_fixture  # noqa: F401
from tests.support import PROBE, server_process


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    arguments = f"/second={PROBE}", "--inspect", "--store", "memory"
    with server_process(*arguments, cwd=tmp_path_factory.mktemp("inspector")) as (_, url):
        yield url


@contextmanager
def inspector(browser, url):
    """No script may fail, break the policy or load anything from elsewhere."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(f"{url}/inspect")
        yield page
    assert problems == []


@pytest.fixture
def page(browser, url):
    with inspector(browser, url) as page:
        yield page


def say(page, text, state):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#text", text)
    page.press("#text", "Enter")
    answer = page.locator(".bubble.agent").last
    expect(answer.locator(".badge")).to_have_text(state)
    return answer


def test_a_question_and_its_answer_are_one_task(page):
    expect(say(page, "ask", "input-required")).to_contain_text("next?")
    task, context = page.text_content("#watched"), page.text_content("#context")
    expect(say(page, "echo Tuesday", "completed")).to_contain_text("Tuesday")
    assert page.text_content("#watched") == task
    say(page, "echo more", "completed")
    assert page.text_content("#watched") != task and page.text_content("#context") == context
    page.click("#fresh")
    say(page, "ask", "input-required")
    assert page.text_content("#context") != context
    page.click("#cancel")
    expect(page.locator(".bubble .badge")).to_have_text("canceled")


def test_a_running_task_streams_shows_in_the_tree_and_is_cancelled(page, browser, url):
    answer = say(page, "stream 600 100", "working")
    expect(answer).to_contain_text("#2@")
    task_id = page.get_attribute("#watched", "title")
    with inspector(browser, url) as other:
        row = other.locator(".actor", has=other.get_by_title(task_id))
        expect(row).to_contain_text("turn_timeout")
        expect(row.locator(".deadline")).to_contain_text("59m")
        row.get_by_role("button").click()
        expect(other.locator("#events .type").nth(1)).to_have_text("artifact")
        page.click("#cancel")
        expect(other.locator("#events .badge").last).to_have_text("canceled")
        expect(row).to_have_count(0)
    expect(answer.locator(".badge")).to_have_text("canceled")


def test_a_long_answer_is_whole_and_its_events_are_bounded(page):
    assert say(page, "stream 5000", "completed").text_content().count("#") == 5000
    assert page.locator("#events details").count() == 500
    assert page.text_content("#event-count").startswith("last 500 of 5,00")


def test_text_stays_text(page):
    markup = '<img src=x onerror="document.title=1"><script>document.title=1</script> &amp; 🙂'
    assert say(page, f"echo {markup}", "completed").locator(".artifact").text_content() == markup
    page.locator("#events summary", has_text="artifact").click()
    expect(page.locator("#events pre")).to_contain_text("<script>")
    assert page.locator("main img, main script").count() == 0


def test_data_must_be_json_and_keeps_its_digits(page):
    expect(page.locator("#send")).to_be_enabled()
    page.check("#as-data")
    page.fill("#text", "{nope")
    page.click("#send")
    assert "not JSON" in page.eval_on_selector("#text", "field => field.validationMessage")
    say(page, '{"n": 9007199254740993}', "failed")  # the probe takes only commands
    page.locator("#events summary").first.click()
    expect(page.locator("#events pre")).to_contain_text("9007199254740993")


def test_each_agent_of_a_site_can_be_chosen(page):
    page.select_option("#agents", "/second")
    with page.expect_request(lambda request: request.method == "POST") as sent:
        say(page, "echo hi", "completed")
    assert sent.value.url.endswith("/second/")


def test_a_token_is_asked_for_and_a_lost_server_is_shown(browser, tmp_path):
    (tmp_path / "tokens.toml").write_text('ann = "ann-token-0123456789"')
    arguments = "--inspect", "--store", "memory", "--tokens", "tokens.toml"
    with server_process(*arguments, cwd=tmp_path) as (process, url), inspector(browser, url) as page:
        expect(page.locator("#link")).to_have_text("token required")
        expect(page.locator("#send")).to_be_disabled()
        page.fill("#token", " Bearer ann-token-0123456789 ")
        page.press("#token", "Enter")
        answer = say(page, "sleep 60000", "working")
        process.kill()
        expect(answer.locator(".badge")).to_have_text("disconnected")
        expect(page.locator("#link")).to_have_text("offline")
