"""Does a small job in a sandbox, with only Python's standard library.

KINDLING_API_KEY="$(sudo cat /var/lib/kindling/api-key)" python3 examples/agent.py
"""

import json
import os
import sys
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

URL = os.environ.get("KINDLING_URL", "http://127.0.0.1:7070")
KEY = os.environ.get("KINDLING_API_KEY") or sys.exit("set KINDLING_API_KEY")


def call(method: str, path: str, body: bytes | None = None) -> bytes:
    request = Request(URL + path, body, {"Authorization": f"Bearer {KEY}"}, method=method)
    try:
        with urlopen(request) as reply:
            return bytes(reply.read())
    except HTTPError as refusal:
        sys.exit(f"{method} {path}: {refusal.read().decode()}")


def post(path: str, **fields: object) -> Any:
    return json.loads(call("POST", path, json.dumps(fields).encode()))


sandbox = "/v1/sandboxes/" + post("/v1/sandboxes", ttl_s=600)["id"]
try:
    call("PUT", f"{sandbox}/files?path=site/make.py", b"print(f'<h1>{6 * 7}</h1>')")
    made = post(f"{sandbox}/commands", shell="python3 make.py > index.html", cwd="site")
    print("exit code:", made["exit_code"])
    print("file:", call("GET", f"{sandbox}/files?path=site/index.html").decode().strip())

    post(f"{sandbox}/commands", shell="python3 -m http.server 8000", cwd="site", background=True)
    wait = "until curl -sf localhost:8000; do sleep 0.1; done"
    post(f"{sandbox}/commands", shell=wait, timeout_ms=120_000)
    print("served:", call("GET", f"{sandbox}/ports/8000/").decode().strip())
finally:
    call("DELETE", sandbox)
