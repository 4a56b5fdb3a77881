"""Large files: their blocks, and the holds that keep them."""

from msgspec import structs

from ...protocol.files import BLOCK_SIZE
from ...stores.contract import FileStore, Hold, Store, StoredFile, Verdict
from .helpers import LONG, ME, SCOPE, create, expect

_FILE = StoredFile("f1", SCOPE, "r\u00e9sum\u00e9\0.pdf", "application/pdf", is_upload=True)
_WAITING = Hold("f1", "", LONG, "a1")
_FULL_BLOCK = bytes(range(256)) * (BLOCK_SIZE // 256)


async def _put(files: FileStore, hold: Hold = _WAITING) -> None:
    await files.create(structs.replace(_FILE, id=hold.file_id), hold)
    await files.append(hold.file_id, 0, b"abc")
    await files.finish(hold.file_id, 3, f"d{hold.file_id}")


class FileRules:
    async def test_a_file_is_seen_only_once_it_is_whole(self, store: Store) -> None:
        files, size = store.files, BLOCK_SIZE + 3
        await files.create(_FILE, _WAITING)
        expect(await files.append("f1", 0, _FULL_BLOCK), Verdict.STORED)
        expect(await files.finish("f1", size, "d1"), False)
        expect((await files.get("f1"), await files.find("d1")), (None, None))
        await files.append("f1", 1, b"\0\xff'")
        expect(await files.finish("f1", size, "d1"), True)
        expect(await files.get("f1"), structs.replace(_FILE, size=size))
        expect(await files.find("d1"), "f1")
        expect([await files.block("f1", number) for number in range(3)], [_FULL_BLOCK, b"\0\xff'", None])

    async def test_the_writes_of_a_file_may_be_repeated(self, store: Store) -> None:
        await _put(store.files)
        await _put(store.files)
        expect(await store.files.get("f1"), structs.replace(_FILE, size=3))
        expect(await store.files.block("f1", 1), None)

    async def test_a_file_goes_for_good_with_its_last_hold(self, store: Store) -> None:
        files = store.files
        await _put(files, Hold("f1", "t1", LONG))
        expect(await files.hold(Hold("f1", "t2", LONG)), True)
        await files.release("f1", "t1")
        while await files.purge():
            pass
        expect(await files.block("f1", 0), b"abc")
        await files.release("f1", "t2")
        expect((await files.get("f1"), await files.find("df1")), (None, None))
        expect(await files.hold(Hold("f1", "t3", LONG)), False)
        expect(await files.append("f1", 1, b"late"), Verdict.CONFLICT)
        expect(await files.finish("f1", 3, "df1"), False)
        while await files.purge():
            pass
        expect(await files.block("f1", 0), None)

    async def test_a_hold_falls_due_unless_it_is_renewed(self, store: Store) -> None:
        files = store.files
        await _put(files, Hold("f1", "t \u00e9", 0))
        await _put(files, Hold("f2", "", 0))
        expect(sorted(await files.due(10)), [("f1", "t \u00e9"), ("f2", "")])
        expect(len(await files.due(1)), 1)
        await files.hold(Hold("f2", "", LONG))
        await files.release("f1", "t \u00e9", only_if_due=True)
        await files.release("f2", "", only_if_due=True)
        expect([await files.find("df1"), await files.find("df2"), *await files.due(10)], [None, "f2"])

    async def test_only_a_task_that_exists_holds_a_file_for_good(self, store: Store) -> None:
        await _put(store.files, Hold("f1", "t1", 0))
        expect(await store.files.hold(Hold("f1", "t1", None)), False)
        await store.commit(ME, [create("t1")])
        expect(await store.files.hold(Hold("f1", "t1", None)), True)
        expect(len(await store.files.due(10)), 0)

    async def test_an_upload_counts_for_its_uploader_until_a_task_holds_it(self, store: Store) -> None:
        files = store.files
        await files.create(_FILE, _WAITING)
        expect(await files.waiting_blocks("a1"), 1)
        for number in range(2):
            await files.append("f1", number, _FULL_BLOCK)
        await _put(files, Hold("f2", "", LONG, "a1"))
        await _put(files, Hold("f3", "", LONG, "b2"))
        expect(await files.waiting_blocks("a1"), 3)
        await files.hold(Hold("f2", "t1", LONG))
        expect(await files.waiting_blocks("a1"), 2)
        await files.release("f2", "t1")
        expect(await files.get("f2"), None)
