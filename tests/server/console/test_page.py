"""The page in headless Chromium, against `a2a-actors serve --inspect` and `a2a-actors admin console`."""

import json
import re
import signal

import pytest
from playwright.sync_api import Error, expect

from tests.chromium import browser_fixture  # noqa: F401
from tests.server.console.browsing import (
    DESK,
    admin_console,
    desk_server,
    expect_state,
    open_id,
    opened,
    origin_of,
    say,
    sign_in,
)
from tests.server.console.desk import HOSTILE, PIXEL

ANN, BOB = "ann-token-0123456789", "bob-token-0123456789"


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    arguments = f"/second={DESK}:without_inbox", "--store", "memory"
    with desk_server(*arguments, cwd=tmp_path_factory.mktemp("inspector")) as (_, link):
        yield link


@pytest.fixture
def page(browser, link):
    with opened(browser, link) as page:
        yield page


def send_elsewhere(page, text, **fields):
    """Another client's message. Returns its task's id, without waiting."""
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": text}], **fields}
    reply = page.request.post(
        f"{origin_of(page.url)}/message:send",
        data={"message": message, "configuration": {"returnImmediately": True}},
        headers={"A2A-Version": "1.0"},
    )
    assert reply.ok, reply.text()
    return reply.json()["task"]["id"]


def test_a_reload_brings_the_conversation_back_and_the_answer_reaches_its_task(page):
    say(page, "echo first", "completed")
    first = open_id(page)
    say(page, f"ask {HOSTILE}", "input-required")
    asking = open_id(page)
    assert asking != first and "key" not in page.url
    page.reload()
    expect(page.locator(".bubble")).to_have_text(["echo first", "first", f"ask {HOSTILE}", HOSTILE])
    expect(say(page, "Tuesday", "completed")).to_contain_text("Got Tuesday")
    assert open_id(page) == asking
    page.click("#fresh")
    expect(page.locator(".bubble")).to_have_count(0)
    page.go_back()
    expect(page.locator(".task")).to_have_count(2)


def test_any_task_is_found_opened_and_cancelled_and_keeps_its_question(page):
    asking = send_elsewhere(page, f"ask {HOSTILE}", contextId=HOSTILE)
    done = send_elsewhere(page, "echo done", contextId=HOSTILE)
    rows = page.locator("#tasks .row")
    page.fill("[name=context]", HOSTILE)
    expect(rows).to_have_count(2)
    page.select_option("[name=within]", "Last hour")
    page.select_option("[name=state]", "input-required")
    expect(rows).to_have_text([re.compile(f"{re.escape(HOSTILE)}waits for answer")])
    rows.click()
    expect_state(page, "input-required")
    assert open_id(page) == asking
    page.click("#cancel")
    expect(expect_state(page, "canceled").locator(".bubble.agent")).to_have_text(HOSTILE)
    expect(rows).to_have_count(0)
    page.select_option("[name=state]", "")
    expect(rows).to_have_count(2)
    page.check("[name=stuck]")
    expect(rows).to_have_count(0)
    page.fill("#find", done)
    page.press("#find", "Enter")
    expect_state(page, "completed")


def test_the_list_is_paged(page):
    oldest, *_ = [send_elsewhere(page, "echo", contextId="many") for _ in range(52)]
    page.fill("[name=context]", "many")
    expect(page.locator("#tasks .row .badge")).to_have_text(["completed"] * 50)
    page.click("#older")
    expect(page.locator("#tasks .row")).to_have_count(2)
    expect(page.locator("#tasks .row").last).to_have_attribute("data-task", oldest)
    page.click("#newer")
    expect(page.locator("#tasks .row")).to_have_count(50)


def test_a_caller_may_act_in_a_tenant(page):
    expect(page.locator("#link")).to_have_text("live")
    page.fill("#tenant", HOSTILE)
    page.press("#tenant", "Enter")
    say(page, "ask which?", "input-required")
    page.reload()
    expect(page.locator("#tasks .row")).to_have_count(1)
    expect(page.locator("#timeline dd").nth(2)).to_have_text(HOSTILE)
    page.click("#cancel")
    expect_state(page, "canceled")


def test_a_send_whose_reply_is_lost_runs_once_when_it_is_repeated(page):
    say(page, "echo first", "completed")
    page.route(f"{origin_of(page.url)}/", lambda route: (route.fetch(), route.abort()), times=1)
    page.fill("#text", "echo once")
    page.click("#send")
    expect(page.locator("#refusal")).to_contain_text("cannot be reached")
    expect(page.locator(".task")).to_have_count(2)
    lost = page.locator(".task footer a").last.get_attribute("title")
    page.click("#send")
    page.wait_for_url(f"**task={lost}")


def test_files_are_previewed_and_saved_and_a_url_is_at_most_a_link(page):
    task = say(page, "files", "completed")
    expect(task.locator("img")).to_have_js_property("naturalWidth", 1)  # the only one: an SVG has no preview
    expect(task.locator(".filename")).to_have_text(["dot.png", HOSTILE, "file", "file"])
    expect(task.locator(".file a")).to_have_text(["http://127.0.0.1:1/leak.png"])
    with page.expect_download() as saved:
        task.get_by_role("button", name="Save").first.click()
    assert (saved.value.suggested_filename, saved.value.path().read_bytes()) == ("dot.png", PIXEL)


def test_small_and_large_files_are_attached(page, tmp_path):
    sizes = {"dropped.txt": 1, "<b>small.png": 70, "empty": 0, "large.bin": 17_000_000}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(PIXEL.ljust(size)[:size])
    page.set_input_files("#files", [tmp_path / name for name in sizes])
    page.get_by_label("Remove dropped.txt").click()
    task = say(page, "sizes", "completed")
    expect(task.locator(".agent")).to_have_text('{"<b>small.png": 70, "empty": 0, "large.bin": 17000000}')
    expect(task.locator(".user img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#attached .chip")).to_have_count(0)


def test_a_failure_shows_its_steps_and_traceback_and_is_retried(page):
    say(page, f"steps {HOSTILE}", "failed")
    failed = open_id(page)
    expect(page.locator(".cause")).to_contain_text(f"ValueError: secret-cause {HOSTILE}")
    expect(page.locator(".cause")).to_contain_text("desk.py")
    expect(page.locator(".step-name")).to_have_text([f"fetch {HOSTILE}", "charge"])
    expect(page.locator(".step.failed")).to_contain_text(HOSTILE)
    run = re.search(r"run \d+", page.text_content(".step.done .code"))[0]
    page.click("#retry")
    expect(expect_state(page, "completed")).to_contain_text(run)  # the finished step was kept
    expect(page.locator("#retry")).to_be_hidden()
    page.locator("#timeline").get_by_title(failed).click()
    page.get_by_role("button", name="Retry from here").first.click()
    expect(expect_state(page, "completed")).not_to_contain_text(run)
    expect(page.locator(".task")).to_have_count(3)


def test_without_the_key_there_is_no_traceback(browser, link):
    with opened(browser, link.partition("#")[0]) as page:
        say(page, "steps keyless", "failed")
        expect(page.locator("#timeline")).to_have_attribute("data-empty", re.compile("link with the key"))
        assert "secret-cause" not in page.content()
        page.goto(f"{link}&task={open_id(page)}")
        expect(page.locator(".cause")).to_contain_text("secret-cause")


def test_a_running_turn_is_steered_only_if_its_agent_has_an_inbox(page):
    expect(say(page, "steer", "working")).to_contain_text("listening")
    expect(page.locator("#send")).to_have_text("Steer")
    expect(say(page, HOSTILE, "completed").locator(".bubble")).to_have_text(
        ["steer", HOSTILE, f"Steered by {HOSTILE}"]
    )
    say(page, "count 1", "working")
    expect(say(page, "never read", "working").locator(".untaken")).to_have_text("never read")
    page.click("#cancel")
    page.select_option("#agents", "/second")
    expect(page.locator("#name")).to_have_text(HOSTILE)
    say(page, "count 1", "working")
    page.reload()
    expect_state(page, "working")
    expect(page.locator("#send")).to_be_disabled()


def test_the_page_follows_a_task_that_is_answered_elsewhere_or_times_out(page):
    say(page, "ask when?", "input-required")
    send_elsewhere(page, "Friday", taskId=open_id(page))
    expect(expect_state(page, "completed")).to_contain_text("Got Friday")
    say(page, "ask quick?", "failed")
    expect(page.locator("#text")).to_have_attribute("placeholder", "Message")


def test_the_page_outlasts_a_server_that_hangs_and_one_that_restarts(browser, tmp_path):
    with desk_server("--store", "memory", cwd=tmp_path) as (process, link), opened(browser, link) as page:
        say(page, "ask when?", "input-required")
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#problem")).to_contain_text("does not answer")
        expect(page.locator("#link")).to_have_text("offline")
        process.send_signal(signal.SIGCONT)
        expect(page.locator("#link")).to_have_text("live")
        process.kill()
        expect(page.locator("#problem")).to_contain_text("cannot be reached")
        with desk_server("--store", "memory", "--port", origin_of(link).rpartition(":")[2], cwd=tmp_path):
            expect_state(page, "gone")
            say(page, "echo again", "completed")


def test_a_running_task_opens_with_all_of_its_events_and_tab_passes_them_in_one_stop(page):
    task_id = send_elsewhere(page, "count 1200")
    page.click("[data-tab=actors]")
    actor = page.locator(".actor", has=page.get_by_title(task_id))
    expect(actor).to_contain_text("turn_timeout")
    actor.get_by_role("button").click()
    task = expect_state(page, "working")
    expect(task.locator(".progress")).to_have_text("counted")
    assert task.locator(".artifact").text_content() == "".join(f"#{number}" for number in range(1200))
    page.click("[data-tab=events]")
    expect(page.locator("#events details")).to_have_count(500)
    while page.is_visible("#earlier"):
        page.click("#earlier")
    numbers = page.locator("#events .number").all_text_contents()
    assert len(numbers) > 1200 and numbers == [str(number + 1) for number in range(len(numbers))]
    page.focus("#text")
    stops = []
    while "events" not in stops:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id"))
    assert stops[0] == "send" and len(stops) < 10
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#events details[open]")).to_contain_text('"text": "count 1200"')
    page.keyboard.press("Tab")
    assert page.locator("#events :focus").count() == 0
    page.click("#cancel")
    expect_state(page, "canceled")


def test_of_a_5_mb_event_only_the_start_is_laid_out_and_all_is_saved(page):
    task = say(page, "large x", "completed")
    page.click("[data-tab=events]")
    page.locator("#events summary", has_text="artifact").first.click()
    expect(page.locator("#events .clipped")).to_be_visible()
    assert page.evaluate("document.body.textContent.length") < 200_000
    task.get_by_role("button", name="Show more").click()
    expect(task.locator(".clipped")).to_contain_text("200,000 of 5,000,000")
    with page.expect_download() as saved:
        task.get_by_role("button", name="Save all").click()
    assert saved.value.path().read_text() == "x" * 5_000_000


def test_data_must_be_json_and_keeps_its_digits(page):
    expect(page.locator("#send")).to_be_enabled()
    page.check("#as-data")
    page.fill("#text", "{nope")
    page.click("#send")
    expect(page.locator("#refusal")).to_contain_text("not JSON")
    task = say(page, '{"a": 1.0, "b": 9007199254740993}', "completed")
    expect(task.locator(".code")).to_have_text(['{ "a": 1.0, "b": 9007199254740993 }'] * 2)


def test_parts_stay_apart_and_chunks_join(page):
    expect(say(page, "parts", "completed").locator(".artifact .part")).to_have_text(["Total: 1", "2 items"])


def test_markdown_is_rendered_and_neither_runs_nor_fetches(page):
    text = (
        "# Title\n**bold *both* end** `<b>` 2*3*4 snake_case_name\n\n- one\n  1. inner\n- two\n\n> quoted\n\n"
        f"| a | b |\n| - | - |\n| 1 | ~~2~~ |\n\n```html\n{HOSTILE}\n```\n"
        f"[web](http://127.0.0.1:1/a_(b)) ![pixel](http://127.0.0.1:1/leak) [run](javascript:window.ran=1) "
        f"![own](/leak) [data](data:text/html,x) {HOSTILE}"
    )
    answer = say(page, f"echo {text}", "completed").locator(".agent")
    for selector, texts in {
        "h3": ["Title"],
        "strong": ["bold both end"],
        "em": ["both"],
        "code": ["<b>"],
        "ul > li > ol > li": ["inner"],
        "blockquote": ["quoted"],
        "td": ["1", "2"],
        "pre": [HOSTILE],
        "a": ["web", "Image: pixel"],
        "img": [],
    }.items():
        assert answer.locator(selector).all_text_contents() == texts
    expect(answer.locator("a").first).to_have_attribute("href", "http://127.0.0.1:1/a_(b)")
    expect(answer).to_contain_text("2*3*4 snake_case_name")
    page.uncheck("#markdown")
    assert answer.text_content() == text


def test_no_markdown_hangs_or_overflows_the_stack(page):
    pieces = "> ,- ,[,[a](,**a ,`,|,|-\n,1. ,_a ,~~a, ,\n,- a\n  ,```\n,a|b\n-|-\n,\\,# ,\u2028".split(",")  # noqa: SIM905
    script = """async (pieces) => {
        const { markdown } = await import("/inspect/markdown.js");
        let seed = 1;
        const pick = () => pieces[(seed = (seed * 48271) % 2147483647) % pieces.length];
        const mixed = Array.from({ length: 2000 }, () => Array.from({ length: 12 }, pick).join(""));
        const texts = [...pieces.map((piece) => piece.repeat(50_000 / piece.length)), ...mixed];
        return texts.map(markdown).length;
    }"""
    assert page.evaluate(script, pieces) == len(pieces) + 2000


def test_the_policy_stops_what_a_slip_in_the_script_would_let_through(browser, link):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(link)
        with page.expect_console_message(lambda line: "img-src" in line.text):
            page.evaluate("new Image().src = '/healthz'")
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_hostile_text_stays_text_and_nothing_is_clipped_at_375_px(browser, link):
    clipped = """() => [...document.querySelectorAll("header *, nav *, main *")].filter((each) => {
        const box = each.getBoundingClientRect();
        return box.width && (box.left < 0 || box.right > innerWidth);
    }).map((each) => each.outerHTML.slice(0, 100))"""
    with opened(browser, link, viewport={"width": 375, "height": 667}) as page:
        artifact = say(page, "hostile", "completed").locator(".artifact")
        expect(artifact).to_have_attribute("data-name", HOSTILE)
        expect(artifact.locator(".part").first).to_have_text(HOSTILE)
        expect(page.locator("#description")).to_have_text(HOSTILE)
        say(page, "files", "completed")
        say(page, f"steps {'w' * 200}", "failed")
        expect(page.locator(".cause")).to_be_attached()
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        for name in ("Conversation", "Tasks", "Details", "Events", "Actors"):
            page.get_by_role("button", name=name, exact=True).click()
            expect(page.locator("section:visible .scroll:visible > *").first).to_be_visible()
            assert page.evaluate(clipped) == [], name


def test_a_wrong_token_is_explained_and_a_right_one_names_its_caller(browser, tmp_path):
    (tmp_path / "tokens.toml").write_text(f'"<i>ann</i>" = "{ANN}"\nbob = "{BOB}"')
    arguments = "--store", "memory", "--tokens", "tokens.toml"
    with desk_server(*arguments, cwd=tmp_path) as (_, link), opened(browser, link) as page:
        expect(page.locator("#link")).to_have_text("token required")
        expect(page.locator("#send")).to_be_disabled()
        sign_in(page, "wrong")
        expect(page.locator("#problem")).to_contain_text("The token was refused: ")
        sign_in(page, f"“{ANN}”")
        expect(page.locator("#token-problem")).to_contain_text("cannot hold the character “")
        sign_in(page, f" Bearer {ANN} ")
        expect(page.locator("#caller")).to_have_text("<i>ann</i>")
        say(page, "ask ann's own", "input-required")
        page.reload()
        expect(page.locator("#tasks .row")).to_have_count(1)
        page.click("#change")
        sign_in(page, BOB)
        expect(page.locator("#caller")).to_have_text("bob")
        expect_state(page, "gone")
        assert "ann's own" not in page.content()


def test_an_operator_sees_every_caller_and_retries_and_cancels_on_a_live_store(browser, tmp_path):
    ann = HOSTILE.replace("\u202e", "")  # A name must be printable.
    name, store = json.dumps(ann, ensure_ascii=False), f"sqlite:///{tmp_path}/desk.db"
    (tmp_path / "tokens.toml").write_text(f'bob = "{BOB}"\n[tenants.{name}]\n{name} = "{ANN}"')
    with (
        desk_server("--store", store, "--tokens", "tokens.toml", cwd=tmp_path) as (_, link),
        opened(browser, link) as caller,
        admin_console(store) as console,
        opened(browser, console.partition("#")[0]) as page,
    ):
        sign_in(caller, ANN)
        say(caller, "steps for ann", "failed")
        caller.click("#fresh")
        caller.click("#change")
        sign_in(caller, BOB)
        expect(caller.locator("#caller")).to_have_text("bob")
        say(caller, f"drift {HOSTILE}", "input-required")
        say(caller, "yes", "working")

        expect(page.locator("#problem")).to_contain_text("needs the key")
        page.goto(console)
        page.on("dialog", lambda question: question.accept())
        owners = page.locator("#tasks .owner")
        expect(owners).to_have_text(["bob", f"{ann} / {ann}"])
        expect(page.locator("#composer")).to_be_hidden()
        page.fill("[name=caller]", ann)
        expect(owners).to_have_count(1)
        owners.click()
        expect(page.locator(".cause")).to_contain_text("secret-cause for ann")
        page.click("#retry")
        expect_state(page, "completed")  # on the replica, since the console runs no turns
        page.fill("[name=caller]", "")
        page.check("[name=stuck]")
        expect(owners).to_have_text(["bob"])
        owners.click()
        expect(page.locator(".cause")).to_contain_text("Held because")
        expect(page.locator("#retry")).to_be_visible()
        page.click("#cancel")
        expect_state(page, "canceled")
        expect_state(caller, "canceled")
