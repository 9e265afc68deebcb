"""One Jupyter kernel, which runs one piece of code at a time."""

import queue
import socket
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from jupyter_client.manager import KernelManager

Event = dict[str, Any]

START_TIMEOUT_S = 300
POLL_S = 0.5

# The SDKs' names for the formats of a result.
FORMATS = {
    "application/javascript": "javascript",
    "application/json": "json",
    "application/pdf": "pdf",
    "image/jpeg": "jpeg",
    "image/png": "png",
    "image/svg+xml": "svg",
    "text/html": "html",
    "text/latex": "latex",
    "text/markdown": "markdown",
    "text/plain": "text",
}

HELPERS = "kindling_kernel"
FIND_HELPERS = f"__import__('sys').path.append({str(Path(__file__).with_name('helpers'))!r})"


class Context:
    language = "python"

    def __init__(self, cwd: str) -> None:
        self.cwd = cwd
        self.lock = threading.Lock()
        self.start()

    def start(self) -> None:
        self.sockets = tempfile.TemporaryDirectory(prefix="kernel-")
        self.manager = KernelManager(transport="ipc", ip=f"{self.sockets.name}/socket")
        # Clones would share a history, and keeping one costs a write for each cell.
        options = ["--HistoryManager.enabled=False", "--InteractiveShell.colors=nocolor"]
        self.manager.start_kernel(cwd=self.cwd, extra_arguments=options)
        self.client = self.manager.client()
        self.client.start_channels(hb=False, stdin=False, control=False)
        self.client.wait_for_ready(timeout=START_TIMEOUT_S)
        self.run_silently(FIND_HELPERS)
        self.call("install")
        self.hostname = socket.gethostname()
        self.env: dict[str, str] = {}

    def close(self) -> None:
        # This ends any running code, which releases the lock.
        self.manager.shutdown_kernel(now=True)
        with self.lock:
            self.client.stop_channels()
            self.sockets.cleanup()

    def restart(self) -> None:
        self.close()
        with self.lock:
            self.restart_if_dead()

    def restart_if_dead(self) -> None:
        if not self.manager.is_alive():
            self.client.stop_channels()
            self.start()

    def preload(self) -> None:
        self.call("preload")

    def warm_up(self) -> None:
        with self.lock:
            self.adjust(self.env)

    def execute(
        self, code: str, sandbox_env: dict[str, str], cell_env: dict[str, str]
    ) -> Generator[Event | None, None, None]:
        """Yields events, or None while there is no output. Closing it interrupts the code."""
        with self.lock:
            self.restart_if_dead()
            if (socket.gethostname(), sandbox_env) != (self.hostname, self.env):
                self.adjust(sandbox_env)
            if cell_env:
                self.call("set_cell_env", cell_env)
            messages = self.run(code, silent=False)
            try:
                for message in messages:
                    yield None if message is None else translate(message)
            except GeneratorExit:
                if self.manager.is_alive():
                    self.manager.interrupt_kernel()
                raise
            if not self.manager.is_alive():
                value = "the kernel has ended, perhaps for lack of memory, and its state is lost"
                yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}
        yield {"type": "end_of_execution"}

    def adjust(self, env: dict[str, str]) -> None:
        """Updates the environment. A new hostname means a clone or fork, so it also reseeds."""
        hostname = socket.gethostname()
        self.call("adjust", hostname != self.hostname, env if env != self.env else {})
        self.hostname, self.env = hostname, env

    def call(self, helper: str, *arguments: object) -> None:
        self.run_silently(f"__import__('{HELPERS}').{helper}(*{arguments!r})")

    def run_silently(self, code: str) -> None:
        for message in self.run(code, silent=True):
            if message is not None and message["msg_type"] == "error":
                raise RuntimeError(message["content"]["evalue"])

    def run(self, code: str, silent: bool) -> Iterator[Event | None]:
        request = self.client.execute(code, silent=silent, allow_stdin=False, stop_on_error=False)
        while self.manager.is_alive():
            try:
                message = self.client.get_iopub_msg(timeout=POLL_S)
            except queue.Empty:
                yield None
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            yield message
        # The shell channel's replies add no information. Discard them so they do not pile up.
        while self.client.shell_channel.msg_ready():
            self.client.shell_channel.get_msg()


def translate(message: Event) -> Event | None:
    content = message["content"]
    match message["msg_type"]:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "error":
            traceback = "\n".join(content["traceback"])
            name, value = content["ename"], content["evalue"]
            return {"type": "error", "name": name, "value": value, "traceback": traceback}
        case "execute_result" | "display_data" | "update_display_data" as kind:
            data = content["data"]
            result = {FORMATS[name]: data[name] for name in data if name in FORMATS}
            extra = {name: data[name] for name in data if name not in FORMATS}
            is_main = kind == "execute_result"
            return {"type": "result", "is_main_result": is_main, "extra": extra, **result}
    return None
