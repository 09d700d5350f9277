"""SeaweedFS on loopback, behind a proxy that records requests, can misbehave, and passes for Google's store too."""

import http.client
import json
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from support import conda_tool

KEY, SECRET = "made-up-key-id", "made-up-secret-for-this-test"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def request(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, headers or {})
    answer = connection.getresponse()
    result = answer.status, answer.getheaders(), answer.read()
    connection.close()
    return result


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        store, headers = self.server.store, dict(self.headers)
        is_copy = any(name.endswith("-copy-source") for name in headers)
        method = "COPY" if is_copy else self.command
        store.requests.append((method, unquote(self.path)))
        path = self.path
        if not headers.get("authorization", "").startswith("AWS"):
            # Google's XML API is S3's, but for its token, its headers' names and its escaping of slashes.
            headers = {name.replace("x-goog-", "x-amz-"): value for name, value in headers.items()}
            headers.pop("authorization", None)
            name, mark, query = path.partition("?")
            path = name.replace("%2F", "/") + mark + query
        if fault := store.fault(method, unquote(self.path)):
            status, code = fault
            # S3 repeats the request in some of its errors.
            text = f"<Error><Code>{code}</Code><Message>Sorry</Message><Request>{headers}</Request></Error>"
            answer, body = [("content-length", str(len(text)))], text.encode()
        else:
            status, answer, body = request(store.port, self.command, path, body, headers)
        self.send_response_only(status)
        for name, value in answer:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        length = {name.lower(): value for name, value in answer}.get("content-length", 0)
        self.send_header("content-length", length if self.command == "HEAD" else len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """The tests kill the client."""


class Store:
    def __init__(self, port):
        self.port, self.requests, self.fault = port, [], lambda method, path: None
        self.proxy = Server(("127.0.0.1", 0), Proxy)
        self.proxy.store = self
        threading.Thread(target=self.proxy.serve_forever, daemon=True).start()

    def variables(self):
        """They name the credentials and the endpoint, so that nothing asks a metadata address."""
        endpoint = f"http://127.0.0.1:{self.proxy.server_port}"
        account = dict(gcs_base_url=endpoint, disable_oauth=True, client_email="", private_key="", private_key_id="")
        amazon = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT": endpoint, "REGION": "us-east-1"}
        google = {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_ALLOW_HTTP": "true"}
        return {f"AWS_{name}": value for name, value in amazon.items()} | google | {"AWS_ALLOW_HTTP": "true"}

    def names(self, prefix):
        _, _, listing = request(self.port, "GET", f"/models?list-type=2&prefix={prefix}")
        return sorted(name for name in re.findall(r"<Key>(.*?)</Key>", listing.decode()) if not name.endswith("/"))

    def files(self, folder):
        """The objects beneath a prefix, read without ckptforge."""
        read = {name: request(self.port, "GET", f"/models/{name}")[2] for name in self.names(f"{folder}/")}
        return {name.removeprefix(f"{folder}/"): data for name, data in read.items()}

    def put(self, name, data):
        return request(self.port, "PUT", f"/models/{name}", data)[0]


@contextmanager
def seaweedfs(folder):
    """A store with the bucket `models`."""
    weed = conda_tool("seaweedfs", "seaweedfs") / "weed"
    rights = ["Admin", "Read", "Write", "List"]
    user = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": rights}
    (folder / "s3.json").write_text(json.dumps({"identities": [user, {"name": "anonymous", "actions": rights}]}))
    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-volume.max=100", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1000", *(f"-{name}={port}" for name, port in ports.items())]
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    store = Store(ports["s3.port"])
    try:
        for _ in range(600):
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            try:
                request(store.port, "PUT", "/models")
                if store.put("ready", b"x" * 10000) == 200:
                    break
            except OSError:
                pass
            time.sleep(0.2)
        yield store
    finally:
        store.proxy.shutdown()
        server.kill()
        server.wait()
