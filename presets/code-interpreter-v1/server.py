"""The HTTP server that E2B's code interpreter SDKs talk to."""

import json
import select
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from context import Context, Event
from process_context import PROGRAMS, ProcessContext

PORT = 49999
DEFAULT = "default"
MAX_CONTEXTS = 16
ALIASES = {"js": "javascript", "sh": "bash"}

contexts: dict[str, Context | ProcessContext] = {}
creating = threading.Lock()


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def find(name: str) -> Context | ProcessContext:
    if name not in contexts:
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {name!r}")
    return contexts[name]


def describe(name: str) -> dict[str, str]:
    return {"id": name, "language": find(name).language, "cwd": find(name).cwd}


def language_of(request: dict[str, Any]) -> str:
    language = str(request.get("language") or "python").lower()
    language = ALIASES.get(language, language)
    if language != "python" and language not in PROGRAMS:
        raise Refusal(HTTPStatus.NOT_IMPLEMENTED, f"Kindling does not support {language} code")
    return language


def create(name: str, language: str, cwd: Path) -> str:
    """Does nothing if there is a context of this name."""
    if not cwd.is_dir():
        raise Refusal(HTTPStatus.BAD_REQUEST, f"{cwd} is not a directory")
    with creating:
        if name in contexts:
            return name
        if len(contexts) >= MAX_CONTEXTS:
            raise Refusal(HTTPStatus.CONFLICT, f"there are {MAX_CONTEXTS} contexts; remove one")
        is_python = language == "python"
        contexts[name] = Context(str(cwd)) if is_python else ProcessContext(language, str(cwd))
    return name


def default_context(language: str) -> str:
    return DEFAULT if language == "python" else create(language, language, Path.home())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self) -> None:
        try:
            self.route(self.read_request())
        except Refusal as refusal:
            self.reply({"code": refusal.status, "message": str(refusal)}, refusal.status)
        except ConnectionError:
            self.close_connection = True

    do_GET = do_POST = do_DELETE = serve

    def read_request(self) -> dict[str, Any]:
        try:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return dict(json.loads(body or "{}"))
        except (TypeError, ValueError) as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"expected a JSON object: {error}") from None

    def route(self, request: dict[str, Any]) -> None:
        match self.command, self.path.split("/")[1:]:
            case "POST", ["execute"]:
                self.execute(request)
            case "GET", ["contexts"]:
                self.reply([describe(name) for name in list(contexts)])
            case "POST", ["contexts"]:
                cwd = Path.home() / str(request.get("cwd") or "")
                self.reply(describe(create(str(uuid.uuid4()), language_of(request), cwd)))
            case "POST", ["contexts", name, "restart"]:
                find(name).restart()
                self.reply(describe(name))
            case "DELETE", ["contexts", name] if name != DEFAULT:
                find(name).close()
                self.reply({"id": name, "cwd": contexts.pop(name).cwd})
            case "GET", ["health"]:
                python.warm_up()
                self.reply("OK")
            case _:
                message = f"Kindling does not support {self.command} {self.path}"
                raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)

    def execute(self, request: dict[str, Any]) -> None:
        if not isinstance(request.get("code"), str):
            raise Refusal(HTTPStatus.BAD_REQUEST, "code is missing")
        context = find(str(request.get("context_id") or default_context(language_of(request))))
        sandbox_env, cell_env = (request.get(key) or {} for key in ("sandbox_env", "env_vars"))
        with closing(context.execute(request["code"], sandbox_env, cell_env)) as events:
            self.stream(events)

    def stream(self, events: Iterator[Event | None]) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            if event is not None:
                line = json.dumps(event).encode() + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
            elif self.client_has_left():
                raise ConnectionResetError
        self.wfile.write(b"0\r\n\r\n")

    def client_has_left(self) -> bool:
        readable, _, _ = select.select([self.connection], [], [], 0)
        return bool(readable) and not self.connection.recv(1, socket.MSG_PEEK)

    def reply(self, value: object, status: HTTPStatus = HTTPStatus.OK) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    contexts[DEFAULT] = python = Context(str(Path.home()))
    python.preload()
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
