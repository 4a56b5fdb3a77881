"""`--file` and `--save`, and the examples of docs/guides/files.md."""

import gzip
import subprocess
import sys

import pytest

from a2a_actors import Part
from tests.cli.client.test_commands import as_json, run, run_process
from tests.file_helpers import LARGE, written
from tests.support import ROOT, served, server_process

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("server"), f"{EXAMPLES / 'archive.py'}:agent"
    with server_process("--max-request-size", 2**21, cwd=folder, target=target) as (_, url):
        yield url


def test_a_large_file_is_uploaded_and_saved(url, tmp_path):
    path, folder = written(tmp_path / "a.bin"), tmp_path / "out"
    [task] = as_json("send", url, "--file", path, "--save", folder)
    assert "Saved" in run("get", url, task["id"], "--save", folder).stderr
    saved = {path.name: gzip.decompress(path.read_bytes()) for path in folder.iterdir()}
    assert saved == {"a.bin.gz": LARGE, "a.bin-1.gz": LARGE}
    assert run("get", url, task["id"]).stdout.startswith(f"{url}/files/")


def test_the_example_program(url, tmp_path):
    arguments = url, written(tmp_path / "a.bin"), tmp_path / "a.gz"
    subprocess.run([sys.executable, EXAMPLES / "send_file.py", *arguments], check=True)
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == LARGE


async def test_the_chunks_of_one_file_are_saved_as_one_and_a_foreign_url_is_not_fetched(tmp_path):
    async def in_chunks(turn):
        async with turn.artifact() as out:
            for number in range(30):
                await out.write(Part(raw=b"%d," % number, filename="a.csv"))
        async with turn.artifact() as out:
            for _ in range(2):
                await out.write(Part(raw=b"image", media_type="image/png"))
        return Part(url="https://other.invalid/a.bin")

    async with served(in_chunks) as (_, url):
        sent = await run_process("send", url, "go", "--save", tmp_path)
    assert (sent.returncode, sent.stdout) == (0, b"https://other.invalid/a.bin\n")
    saved = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert saved == {
        "a.csv": b"".join(b"%d," % n for n in range(30)),
        "file.png": b"image",
        "file-1.png": b"image",
    }
