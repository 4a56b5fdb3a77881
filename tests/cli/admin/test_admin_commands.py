"""`a2a-actors admin`, on a stopped store."""

import json

import pytest
import trio
from click.testing import CliRunner

from a2a_actors import open_admin
from a2a_actors.cli import main
from a2a_actors.cli.admin.commands import admin_group
from tests.admin.agents import QUICK, Shop, row_of
from tests.support import ROOT, running

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\nforged\u202eb"


@pytest.fixture
def ids(sqlite_url):
    async def fill():
        async with (
            running(Shop().agent, store=sqlite_url, limits=QUICK) as host,
            open_admin(sqlite_url) as admin,
        ):
            failed = await host.acting_as(HOSTILE, tenant=HOSTILE).send(f"buy {HOSTILE}", context_id=HOSTILE)
            waiting = await host.acting_as("ann").send("wait", wait=False)
            await row_of(admin, waiting.id, waits_for="resume")
        return {"failed": failed.id, "waiting": waiting.id}

    return trio.run(fill)


@pytest.fixture
def run(sqlite_url, ids):
    def run(*arguments, code=0, **options):
        env = {"A2A_ACTORS_STORE": sqlite_url}
        result = CliRunner().invoke(main, ["admin", *arguments], catch_exceptions=False, env=env, **options)
        assert result.exit_code == code, result.output
        return result

    return run


def values(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_tasks_are_a_table_or_json(run, ids):
    heading, waiting, failed = run("tasks").stdout.splitlines()
    assert heading.split()[:4] == ["ID", "TENANT", "CALLER", "STATE"]
    assert waiting.split()[:5] == [ids["waiting"], "-", "ann", "working", "resume"]
    assert "The agent failed." in failed
    [row] = values(run("tasks", "--state", "failed", "--since", "1h", "--until", "2999-01-01", "--json"))
    assert (row["id"], row["caller"], row["contextId"]) == (ids["failed"], HOSTILE, HOSTILE)
    assert "There are more" in run("tasks", "-n", "1").stderr
    assert "No tasks" in run("tasks", "--stuck").stderr
    assert "Give an age" in run("tasks", "--since", "soon", code=2).stderr


def test_show_has_the_steps_and_the_traceback(run, ids):
    shown = run("show", ids["failed"]).stdout
    for expected in ("turn 1: failed", "reserve: ", 'gave "reserved"', "Traceback", "the bank's secret"):
        assert expected in shown
    assert values(run("show", ids["failed"], "--json"))[0]["turns"][0]["steps"][0]["name"] == "quote"
    assert "missing" in run("show", "missing", code=4).stderr


def test_what_a_caller_wrote_stays_text(run, ids):
    for arguments in (["tasks"], ["show", ids["failed"]], ["export", "--caller", HOSTILE]):
        output = run(*arguments).output
        assert "title" in output
        assert output.replace("\n", "").isprintable()
        assert "\nforged" not in output
    assert run("erase", "--caller", HOSTILE, code=4).output.replace("\n", "").isprintable()


def test_retry_resume_cancel_and_rename(run, ids):
    [retry] = values(run("retry", ids["failed"], "--from", "reserve", "--json"))
    assert f"{retry['id']} is canceled" in run("cancel", retry["id"]).stdout
    assert "not JSON" in run("resume", ids["waiting"], "--data", "{", code=2).stderr
    assert "is working" in run("resume", ids["waiting"], "done", "--data", "1").stdout
    assert "no longer to 'Shop'" in run("rename-agent", "Store").stdout


def test_erase_asks_first(run):
    assert "Name a caller" in run("erase", "--yes", code=4).stderr
    for answer in ("", "no\n"):
        assert "Nothing was erased" in run("erase", "--caller", "ann", input=answer, code=4).stderr
    assert [item["type"] for item in values(run("export", "--caller", "ann"))] == ["task", "memory"]
    assert values(run("erase", "--caller", "ann", "--json", input="y\n")) == [{"tasks": 1, "isWiped": True}]
    assert "--vacuum" in run("erase", "--tenant", HOSTILE, "--yes", "--no-vacuum").stderr
    assert "No tasks" in run("tasks").stderr


def test_the_guide_names_every_command_and_option():
    guide = (ROOT / "docs" / "guides" / "operating.md").read_text()
    for name, command in admin_group.commands.items():
        assert f"admin {name}" in guide
        assert [p.opts for p in command.params if p.opts[0][0] == "-" and p.opts[0] not in guide] == []
