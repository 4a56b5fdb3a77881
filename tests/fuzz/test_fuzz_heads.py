"""Whatever head httptools is trusted with, h11 reads the same."""

import h11
from hypothesis import strategies as st

from a2a_actors.server.http.plain_head import read_plain_head
from a2a_actors.server.messages import decoded_headers
from tests.fuzz.generating import fuzz

HEAD = (
    b"POST /a/b?c=d HTTP/1.1\r\nHost: a\r\nContent-Length: 12\r\nX-Some:  b c \r\nConnection: close\r\n\r\n"
)
LINES = [
    b"Host: b",
    b"content-length: 12",
    b"X-Some: d",
    b" folded",
    b"Empty:",
    b"Transfer-Encoding: chunked",
    b"Expect: 100-continue",
    b"Upgrade: websocket",
]


def check(data):
    """Returns whether httptools took it."""
    head = data[: data.find(b"\r\n\r\n") + 4]
    if (plain := head.endswith(b"\r\n\r\n") and read_plain_head(head)) in (False, None):
        return False
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(head)
    request = connection.next_event()
    assert plain == (
        request.method.decode(),
        request.target.decode(),
        decoded_headers(request.headers.raw_items()),
    ), head
    assert (request.http_version, connection.trailing_data[0]) == (b"1.1", b""), head
    assert not connection.they_are_waiting_for_100_continue
    return True


def test_every_byte_at_every_place():
    taken = [
        check(HEAD[:at] + bytes([byte]) + HEAD[at + replaced :])
        for at in range(len(HEAD))
        for byte in range(256)
        for replaced in (0, 1)
    ]
    assert check(HEAD) and 0.1 < sum(taken) / len(taken) < 0.9


pieces = (
    st.binary(max_size=3)
    | st.sampled_from([b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b",", b"0" * 30, b"\xb2", b"http://h"])
    | st.sampled_from(LINES).map(lambda line: b"\r\n" + line)
)
places = st.integers(0, len(HEAD)) | st.sampled_from([n for n in range(len(HEAD)) if HEAD[n] == ord("\r")])


@fuzz(st.lists(st.tuples(places, st.integers(0, 3), pieces), min_size=1, max_size=4))
def test_several_changes_together(changes):
    data = HEAD
    for at, replaced, piece in sorted(changes, reverse=True):
        data = data[:at] + piece + data[at + replaced :]
    check(data)
