"""A proxy on loopback that makes MinIO behave as other S3 stores and networks do."""

import contextlib
import http.client
import http.server
import threading
import time


class FaultyProxy(http.server.ThreadingHTTPServer):
    """Forwards requests to MinIO and injects faults.

    Args:
        upstream_port: MinIO's port on loopback.
        select_fault: Maps a request to "501", "503", "cut upload", "cut download", "lose reply", the `(status, code)`
            of an S3 error, or a falsy value for no fault.
        max_bytes_per_second: The upload limit of each connection, in bytes per second.
    """

    request_queue_size = 64

    def __init__(self, upstream_port, select_fault=lambda request: None, max_bytes_per_second=None):
        super().__init__(("127.0.0.1", 0), _ProxyRequestHandler)
        self.upstream_port = upstream_port
        self.select_fault = select_fault
        self.max_bytes_per_second = max_bytes_per_second
        self.fault_count = 0
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, *_):
        """Ignore connection errors, since tests kill clients on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _ProxyRequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _read_body(self):
        start_time = time.monotonic()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.max_bytes_per_second:
            time.sleep(max(0, start_time + len(body) / self.server.max_bytes_per_second - time.monotonic()))
        return body

    def _send_s3_error(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def forward_request(self):
        body = self._read_body()
        fault = self.server.select_fault(self)
        self.server.fault_count += bool(fault)
        self.close_connection = bool(fault)
        if isinstance(fault, tuple):
            return self._send_s3_error(*fault)
        if fault in ("501", "503"):
            return self.send_error(int(fault))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            try:
                connection.request(
                    self.command, self.path, body[: len(body) // 2] if fault == "cut upload" else body, headers
                )
                if fault == "cut upload":
                    return None
                response = connection.getresponse()
                content = response.read()
            except OSError, http.client.HTTPException:
                return self.send_error(502)
        if fault == "lose reply":
            return None
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        if response.chunked:
            self.send_header("Content-Length", len(content))
        self.end_headers()
        return self.wfile.write(content[: len(content) // 2] if fault == "cut download" else content)

    do_GET = forward_request
    do_PUT = forward_request
    do_POST = forward_request
    do_HEAD = forward_request
    do_DELETE = forward_request
