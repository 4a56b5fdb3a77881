"""Compresses the files that it is sent: a2a-actors serve archive:agent"""

import gzip
import shutil

from a2a_actors import Agent, BlockingTurn


def compress(turn: BlockingTurn) -> None:
    for part in turn.files:
        with (
            turn.open(part) as source,
            turn.file(f"{part.filename}.gz", media_type="application/gzip") as out,
            gzip.GzipFile(fileobj=out, mode="wb", compresslevel=1) as packed,
        ):
            shutil.copyfileobj(source, packed)


agent = Agent(compress, name="Archive", description="Compresses files")
