"""The route that outside systems call to answer a durable turn's callback. Its URL is its credential."""

from codecs import BOM_UTF8

import msgspec

from ...protocol import codec
from ...protocol.errors import A2AError, MethodNotAllowed, ParseError
from ...protocol.ids import new_id
from ...protocol.types import Message, Part, Role
from ..messages import JSON, NO_STORE, RequestHead, Response
from .endpoint import Mount, encode_status, error_headers


class CallbackRoute:
    call = None  # its sender is no caller

    def __init__(self, mount: Mount, head: RequestHead, path: str) -> None:
        """`path` is what follows the callbacks' own: TASK/TOKEN."""
        if head.method != "POST":  # so that a link preview or a mail scanner answers nothing
            raise MethodNotAllowed("POST text or JSON to a callback.", allow="POST")
        self._mount = mount
        self._task_id, _, self._token = path.partition("/")
        self._media_type = head.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def precheck(self) -> Response | None:
        """A wrong URL is refused before its body is read."""
        try:
            await self._mount.service.posts.check_token(self._task_id, self._token)
        except A2AError as error:
            return self.refuse(error)
        return None

    async def respond(self, body: bytes) -> Response:
        posts = self._mount.service.posts
        try:
            key = await posts.check_token(self._task_id, self._token)
            message = Message(message_id=new_id(), role=Role.AGENT, parts=(self._part(body),))
            is_awaited = await posts.to_callback(self._task_id, key, codec.encode(message))
        except A2AError as error:
            return self.refuse(error)
        # One that comes too late is no error, or its sender would go on repeating it.
        return Response(200, JSON + NO_STORE, b'{"accepted":%b}' % (b"true" if is_awaited else b"false"))

    def _part(self, body: bytes) -> Part:
        if not (body and self._media_type.endswith(("/json", "+json"))):
            try:
                return Part(text=body.decode("utf-8-sig"))
            except UnicodeDecodeError:
                return Part(raw=body, media_type=self._media_type or "application/octet-stream")
        limits = self._mount.service.limits
        codec.check_depth(body, limits.max_json_depth)
        codec.count_values(body, limits.max_json_values)
        try:
            return Part(data=msgspec.json.decode(body.removeprefix(BOM_UTF8)))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ParseError(f"The body is labelled as JSON, and is not: {error}") from None

    def refuse(self, error: A2AError) -> Response:
        return Response(
            error.codes.http, JSON + error_headers(error, self._mount.access), encode_status(error)
        )
