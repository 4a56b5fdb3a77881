"""docs/examples/streaming_page.html in headless Chromium, served from another origin than its agent."""

from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from playwright.sync_api import expect

from tests.chromium import browser_fixture  # noqa: F401
from tests.support import ROOT, server_process

PAGE = (ROOT / "docs" / "examples" / "streaming_page.html").read_text()


@contextmanager
def page_and_agent(browser, folder):
    class Site(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(PAGE.replace("http://127.0.0.1:8000", url).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site, browser.new_context() as context:
        origin = f"http://127.0.0.1:{site.server_port}"
        Thread(target=site.serve_forever, daemon=True).start()
        try:
            with server_process("--store", "memory", "--cors-origin", origin, cwd=folder) as (process, url):
                page = context.new_page()
                page.goto(origin)
                yield page, process
        finally:
            site.shutdown()


def test_the_page_streams_answers_questions_and_tells_of_a_break(browser, tmp_path):
    def say(text, status):
        page.fill("input", text)
        page.click("button")
        expect(page.locator("#status")).to_contain_text(status)

    with page_and_agent(browser, tmp_path) as (page, process):
        say("ask", "INPUT_REQUIRED next?")
        markup = "<b>é🙂</b>" * 20_000  # long enough to come in several reads
        with page.expect_request(lambda request: request.method == "POST") as sent:
            say(f"echo {markup}", "COMPLETED")
        assert sent.value.post_data_json["message"]["taskId"]
        assert page.text_content("#answer") == markup
        say("crash", "FAILED The agent failed.")
        say("stream 600 100", "WORKING")
        expect(page.locator("#answer")).to_contain_text("#2@")
        process.kill()
        expect(page.locator("#status")).to_contain_text("ERROR")
