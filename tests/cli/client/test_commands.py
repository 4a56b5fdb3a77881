"""The commands that call an agent, against a server in another process."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import trio
from click.testing import CliRunner

from a2a_actors import Part
from a2a_actors.cli import main
from a2a_actors.cli.client.attachments import save
from a2a_actors.client.transports.registry import TRANSPORTS
from tests.client.mocks import card, chunk, error, events, mock_agent, reply, said, snapshot, status
from tests.support import server_process

COMMAND = [sys.executable, "-m", "a2a_actors"]
HOSTILE = "a\x1b]0;title\x07\x9b2J\r\u202eb"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with server_process("--grpc-port", 0, cwd=tmp_path_factory.mktemp("server")) as (_, url):
        yield url


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def as_json(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").stdout.splitlines()]


async def run_process(*arguments, **variables):
    options = {"capture_stdout": True, "capture_stderr": True, "check": False, "env": os.environ | variables}
    return await trio.run_process([*COMMAND, *arguments], **options)


def test_card(url):
    assert "Does what each message commands" in run("card", url.removeprefix("http://")).stdout
    assert as_json("card", url)[0]["name"] == "Probe"


def test_send_prints_the_answer_alone(url):
    for sent in run("send", url, "echo", "hello"), run("send", url, input="\ufeffecho hello\r\n"):
        assert (sent.exit_code, sent.stdout, sent.stderr) == (0, "hello\n", "")
    assert run("send", url, "mirror", "--data", '{"a": 1}').stdout == 'mirror\n{"a":1}\n'
    assert as_json("send", url, "stream 1", "--key", "k") == as_json("send", url, "stream 1", "--key", "k")


@pytest.mark.parametrize("binding", TRANSPORTS)
def test_each_binding(url, binding):
    assert run("send", url, "echo hello", "--binding", binding).stdout == "hello\n"
    assert run("get", url, "none", "--binding", binding).exit_code == 4


def test_an_unknown_binding_and_an_unsigned_card(url, tmp_path):
    (key := tmp_path / "key.pem").touch()
    for option, value, code, words in [
        ("--binding", "soap", 2, "binding must be one of"),
        ("--card-key", key, 2, "ID=FILE"),
        ("--card-key", f"k={key}", 3, "unsigned"),
    ]:
        refused = run("card", url, option, value)
        assert refused.exit_code == code and words in refused.stderr


def test_a_question_and_its_answer(url):
    asked = run("send", url, "ask")
    assert (asked.exit_code, asked.stdout) == (5, "next?\n")
    task_id = asked.stderr.split()[-2]
    assert run("get", url, task_id).exit_code == 5
    assert run("send", url, "--task", task_id, "echo done").stdout == "done\n"
    assert run("get", url, task_id, "--history").stdout == "user: ask\nagent: next?\nuser: echo done\ndone\n"
    assert run("watch", url, task_id).stdout == "done\n"
    assert run("watch", url, task_id, "--after", 1).stdout == "next?\ndone\n"


def test_exit_codes(url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{unused.getsockname()[1]}"
        for code, words, arguments in [
            (1, "The task failed", ("send", url, "crash")),
            (2, "nothing to send", ("send", url)),
            (2, "not JSON", ("send", url, "--data", "{")),
            (2, "cannot be read", ("send", url, "--file", "/none/such")),
            (2, "NAME=NUMBER", ("card", url, "--limit", "speed=1")),
            (2, "The agent comes first", ("send", "hello", "--config", "/none/such")),
            (2, "--ca-file must hold", ("card", url, "--ca-file", __file__)),
            (2, "a certificate and its key", ("card", url, "--cert-file", __file__)),
            (3, "starts with http.", ("card", url.replace("http:", "https:"))),
            (3, "refused", ("send", nobody, "x", "--limit", "max_retries=0")),
            (3, "none below that path", ("card", f"{url}/agent")),
            (4, "was not found", ("get", url, "none")),
            (6, "a2a-actors watch", ("send", url, "sleep 60000", "--max-wait", 0.1)),
        ]:
            outcome = run(*arguments)
            assert (outcome.exit_code, words in outcome.stderr, outcome.stdout) == (code, True, ""), (
                outcome.stderr
            )


def test_list_watch_and_cancel(url):
    task_id = run("send", url, "sleep 60000", "--no-wait", "--context", "mine").stdout.strip()
    assert run("watch", url, task_id, "--max-wait", 0.3).exit_code == 6
    assert "canceled" in run("cancel", url, task_id).stdout
    run("send", url, "echo x", "--context", "mine")
    assert run("list", url, "--context", "mine", "--state", "canceled").stdout.split()[:2] == [
        task_id,
        "canceled",
    ]
    assert [len(as_json("list", url, "--context", "mine", "-n", count)) for count in (1, 9)] == [1, 2]


def test_history_and_listing_show_data_and_name_files(url, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"\xff")
    (task,) = as_json("send", url, "mirror", "-f", file, "--data", '{"a": 1}', "--context", "parts")
    for shown in run("get", url, task["id"], "--history"), run("list", url, "--context", "parts"):
        assert 'mirror [a.png] {"a":1}' in shown.stdout


def test_files_go_there_and_back(url, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"\xff\0")
    assert "--save" in run("send", url, "mirror", "-f", file).stderr
    (task,) = as_json("send", url, "mirror", "-f", file, "--save", tmp_path)
    assert task["artifacts"][0]["parts"][1]["mediaType"] == "image/png"
    assert (tmp_path / "a-1.png").read_bytes() == b"\xff\0"


@pytest.mark.parametrize(
    "name", ["../x", "/x", "..\\x", "C:x", "..", "", ".bashrc", "-rf", "a\0\n", "NUL.txt", "é" * 999, "link"]
)
def test_a_remote_name_never_leaves_the_folder(name, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    path = save(Part(raw=b"1", filename=name), folder)
    assert (path.resolve().parent, path.read_bytes()) == (folder.resolve(), b"1")
    assert list(tmp_path.iterdir()) == [folder]
    assert path.name.isprintable() and not path.name.startswith((".", "-", "NUL"))


def test_chat_follows_questions(url):
    script = "ask\necho a\n\necho b\n/new\necho c\n"
    assert run("chat", url, input=script).stdout == "next?\na\nb\nc\n"
    asked, answered, later, fresh = map(
        json.loads, run("chat", url, "--json", input=script).stdout.splitlines()
    )
    assert asked["id"] == answered["id"] != later["id"]
    assert asked["contextId"] == later["contextId"] != fresh["contextId"]


@pytest.mark.parametrize("as_json", [False, True])
async def test_remote_text_cannot_drive_the_terminal(as_json):
    async def serve_card(request):
        await reply(card(url) | {"name": HOSTILE, "description": HOSTILE})(request)

    answer = events(snapshot("working", message=said(HOSTILE)), chunk(HOSTILE), status("completed"))
    async with mock_agent(answer, error(-32001, HOSTILE), serve_card=serve_card) as (url, _):
        for command in ("send", url, "x"), ("get", url, "t"), ("card", url):
            done = await run_process(*command, *["--json"] * as_json)
            shown = (done.stdout + done.stderr).decode()
            assert "title" in shown and shown.replace("\n", "").isprintable()
    assert not as_json or json.loads(done.stdout)["name"] == HOSTILE


async def test_credentials_come_from_the_environment_or_the_file(tmp_path):
    async with mock_agent(events(snapshot("completed"))) as (url, calls):
        (file := tmp_path / "agents.toml").write_text(
            f'[agents.a]\nurl = "{url}"\nheaders.X-Key = "${{KEY}}"'
        )
        for arguments in (url,), ("a",), (url, "-H", "X-Key: ${KEY}"):
            await run_process("send", *arguments, "x", A2A_TOKEN="t", KEY="k", A2A_AGENTS=str(file))
    sent = [(call.headers.get("authorization"), call.headers.get("x-key")) for call in calls]
    assert sent == [("Bearer t", None), (None, "k"), ("Bearer t", "k")]


def test_tokens_show_as_they_come_and_an_interrupt_cancels(url):
    command = [*COMMAND, "send", url, "stream 2 60000", "--context", "interrupted"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b"#0"
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    assert "canceled" in run("list", url, "--context", "interrupted").stdout


def test_serving_does_not_import_the_client():
    code = "import sys; from a2a_actors.cli import main; main.get_command(None, 'serve'); print(*sys.modules)"
    assert "a2a_actors.client" not in subprocess.check_output([sys.executable, "-c", code], text=True)
