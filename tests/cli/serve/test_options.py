"""The options of `a2a-actors serve` that concern callers."""

import os
import shutil
import subprocess

import pytest

from a2a_actors import ConfigError, Credentials
from a2a_actors.cli.serve.files import read_tokens
from tests.server.helpers import CARD, bearer
from tests.server.raw import echo, fetch, get, request
from tests.support import PROBE, server_process

OTHER = """
from a2a_actors import Agent

async def tell(turn):
    return f"{turn.tenant}/{turn.caller}"

agent = Agent(tell, name="Other", description="Tells who calls")
"""


@pytest.mark.parametrize(
    ("content", "tenant"),
    [
        ('"a.b" = "secret"', ""),
        ("\ufeff# Saved on Windows\r\n[tokens]\r\n'a.b' = 'secret'\r\n", ""),
        ('"a.b" = ["older", "secret"]', ""),
        ('tokens = "x"\n[tenants.acme]\n"a.b" = "secret"', "acme"),
    ],
)
async def test_the_forms_of_a_tokens_file(tmp_path, content, tenant):
    (file := tmp_path / "tokens.toml").write_bytes(content.encode())
    identity = await read_tokens(file).authenticate(Credentials({"x-api-key": "secret"}))
    assert (identity.caller, identity.tenant or "") == ("a.b", tenant)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no token"),
        ("alice = secret", "line 1"),
        ('a.b = "secret"', "in quotes"),
        ('[acme]\nalice = "secret"', r"\[tenants.NAME\]"),
        ('[tenants]\nalice = "secret"', r"\[tenants.NAME\]"),
        ('alice = "Bearer secret"', "without spaces"),
        ("alice = 12345", "string"),
        ('alice = "secret"\nbob = "secret"', "same token"),
        ('alice = "secret"\n[tokens]\nalice = "x"', "both"),
    ],
)
def test_a_bad_tokens_file_names_the_cause_and_no_token(tmp_path, content, cause):
    (file := tmp_path / "tokens.toml").write_text(content)
    with pytest.raises(ConfigError, match=f"tokens.toml: .*{cause}") as caught:
        read_tokens(file)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


async def test_two_agents_behind_tokens(tmp_path):
    (tmp_path / "other.py").write_text(OTHER)
    (tmp_path / "tokens.toml").write_text('[tenants.acme]\nalice = "secret"')
    flags = [
        "/other=other.py",
        "--tokens",
        "tokens.toml",
        "--no-protocol-0.3",
        "--cors-origin",
        "https://app.test",
    ]
    with server_process(*flags, "--rate-limit", 0.01, "--rate-burst", 2, cwd=tmp_path) as (process, url):
        assert (await fetch(url, request(echo("a")))).status == 401
        data = request(echo("a"), path="/other", headers=bearer("secret") | {"Origin": "https://app.test"})
        assert (await fetch(url, data)).text == "acme/alice"
        assert b'"0.3"' not in (await get(url, CARD)).body
        assert {file.name for file in tmp_path.glob("*.db")} == {"probe.a2a.db", "other.a2a.db"}
        hint = next(line for line in process.stdout if line.startswith("Try:")).removeprefix("Try:")
        if not shutil.which("curl"):
            pytest.skip("curl is not installed")
        environment = os.environ | {"TOKEN": "secret", "no_proxy": "*"}
        assert b'"result"' in subprocess.run(hint, shell=True, env=environment, capture_output=True).stdout
        assert (await fetch(url, data)).status == 429


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "192.0.2.1"], "--public"),
        (["--jwks-url", "https://issuer.invalid"], "--jwks-url needs --jwt-issuer"),
        ([PROBE], "path of its own"),
        ([f"/b={PROBE}"], "share a store"),
    ],
)
def test_an_unsafe_or_incomplete_command_is_refused(tmp_path, flags, cause):
    with pytest.raises(AssertionError, match=f"^Error: .*{cause}"), server_process(*flags, cwd=tmp_path):
        pass
