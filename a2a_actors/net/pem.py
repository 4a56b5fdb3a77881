"""TLS settings that gRPC can share. It has its own TLS library, and no key comes out of an SSLContext."""

import os
import ssl
from pathlib import Path
from typing import Any, final


@final
class PemContext(ssl.SSLContext):
    """An SSLContext that remembers the certificates and the key that are loaded into it, as PEM."""

    chain = b""
    key = b""  # empty if it is encrypted
    authorities = b""

    def load_cert_chain(self, certfile: Any, keyfile: Any = None, password: Any = None) -> None:
        super().load_cert_chain(certfile, keyfile, password)
        self.chain, key = _read(certfile), _read(keyfile or certfile)
        self.key = b"" if b"ENCRYPTED" in key else key

    def load_verify_locations(self, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        super().load_verify_locations(cafile, capath, cadata)
        if cafile:
            self.authorities += _read(cafile) + b"\n"
        if isinstance(cadata, str):
            self.authorities += cadata.encode() + b"\n"


def _read(path: Any) -> bytes:
    return Path(os.fsdecode(path)).read_bytes()
