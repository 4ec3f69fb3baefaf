"""A reverse proxy that makes the local Temporal UI send the console's cookie to the codec endpoint.

The UI has a setting for that, but `temporal server start-dev` has no flag for the setting.
"""

import json
import threading
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .ports import LOOPBACK

_UNFORWARDED_HEADERS = ("connection", "content-length", "transfer-encoding", "accept-encoding")


class _UiProxy(ThreadingHTTPServer):
    request_queue_size = 128
    upstream_port: int


class _UiProxyHandler(BaseHTTPRequestHandler):
    server: _UiProxy

    def forward_request(self) -> None:
        request_body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _UNFORWARDED_HEADERS}
        with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, self.server.upstream_port)) as upstream:
            upstream.request(self.command, self.path, request_body or None, headers)
            response = upstream.getresponse()
            response_body = response.read()
            if self.path.partition("?")[0] == "/api/v1/settings" and response.status == 200:
                settings = json.loads(response_body)
                settings["Codec"]["IncludeCredentials"] = True
                response_body = json.dumps(settings).encode()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in _UNFORWARDED_HEADERS:
                    self.send_header(name, value)
            self.send_header("content-length", str(len(response_body)))
            self.end_headers()
            self.wfile.write(response_body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request


@cache
def ensure_ui_proxy(port: int, upstream_port: int) -> None:
    """Proxy `port` to the UI on `upstream_port` until this process exits. A repeated call does nothing."""
    proxy = _UiProxy((LOOPBACK, port), _UiProxyHandler)
    proxy.upstream_port = upstream_port
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
