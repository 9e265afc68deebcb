"""A context for JavaScript or bash: one process, which runs one piece of code at a time."""

import codecs
import json
import os
import re
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Event = dict[str, Any]

POLL_S = 0.5
READ_BYTES = 1 << 16

# A pipe holds no more than this, so the rest is from processes in the background.
MAX_FINAL_BYTES = 1 << 20

# It takes the descriptors for requests and for answers. The loop is at the top level, so that what
# the code declares is global.
BASH_LOOP = r"""
__requests=$1 __answers=$2; set --
while IFS= read -r -d '' -u "$__requests" __request; do
    eval "$__request"
    __status=$?
    if ((__status == 0)); then echo '[]'; else
        echo '[{"type": "error", "name": "ExitStatus", "value": "'$__status'", "traceback": ""}]'
    fi >&"$__answers"
done
"""

PROGRAMS = {
    "bash": ["bash", "-c", BASH_LOOP, "bash"],
    "javascript": ["node", "--expose-internals", str(Path(__file__).with_name("repl.js"))],
}


class ProcessContext:
    def __init__(self, language: str, cwd: str) -> None:
        self.language, self.cwd = language, cwd
        self.lock = threading.Lock()
        self.start()

    def start(self) -> None:
        (requests, to_requests), (self.answers, answers) = os.pipe(), os.pipe()
        (stdout, to_stdout), (stderr, to_stderr) = os.pipe(), os.pipe()
        self.process = subprocess.Popen(
            [*PROGRAMS[self.language], str(requests), str(answers)],
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            stdout=to_stdout,
            stderr=to_stderr,
            pass_fds=(requests, answers),
            start_new_session=True,
        )
        for descriptor in (requests, answers, to_stdout, to_stderr):
            os.close(descriptor)
        self.requests = os.fdopen(to_requests, "wb")
        decoder = codecs.getincrementaldecoder("utf-8")
        self.outputs = {
            stdout: ("stdout", decoder("replace")),
            stderr: ("stderr", decoder("replace")),
        }
        self.env: dict[str, str] = {}
        self.count = 0

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def release(self) -> None:
        if not self.requests.closed:
            with suppress(BrokenPipeError):
                self.requests.close()
            for descriptor in (self.answers, *self.outputs):
                os.close(descriptor)

    def close(self) -> None:
        # This ends any running code, which releases the lock.
        self.kill()
        with self.lock:
            self.release()

    def restart(self) -> None:
        self.kill()
        with self.lock:
            self.restart_if_dead()

    def restart_if_dead(self) -> None:
        if self.process.poll() is not None:
            self.release()
            self.start()

    def execute(
        self, code: str, sandbox_env: dict[str, str], cell_env: dict[str, str]
    ) -> Generator[Event | None, None, None]:
        """Yields events, or None while there is no output. Closing it ends the process."""
        with self.lock:
            self.restart_if_dead()
            self.count += 1
            yield {"type": "number_of_executions", "execution_count": self.count}
            new_env, self.env = (sandbox_env if sandbox_env != self.env else {}), sandbox_env
            try:
                self.requests.write(self.encode(code, new_env, cell_env).encode() + b"\0")
                self.requests.flush()
                yield from self.follow()
            except GeneratorExit:
                self.kill()
                raise
        yield {"type": "end_of_execution"}

    def encode(self, code: str, sandbox_env: dict[str, str], cell_env: dict[str, str]) -> str:
        if self.language == "javascript":
            return json.dumps({"code": code, "sandbox_env": sandbox_env, "cell_env": cell_env})
        exports = "".join(f"export {word}; " for word in assignments(sandbox_env))
        words = [*assignments(cell_env), "eval", "--", shlex.quote(code)]
        return (exports + " ".join(words)).replace("\0", "")

    def follow(self) -> Iterator[Event | None]:
        answer, sources = b"", [self.answers, *self.outputs]
        while not answer.endswith(b"\n") and self.process.poll() is None:
            ready, _, _ = select.select(sources, [], [], POLL_S)
            for source in ready:
                data = os.read(source, READ_BYTES)
                if not data:
                    sources.remove(source)
                elif source == self.answers:
                    answer += data
                else:
                    yield self.output(source, data)
            if not ready:
                yield None
        for source in self.outputs:
            if select.select([source], [], [], 0)[0] and (data := os.read(source, MAX_FINAL_BYTES)):
                yield self.output(source, data)
        if answer.endswith(b"\n"):
            yield from json.loads(answer)
        else:
            value = f"{self.language} has ended with {self.process.returncode}; its state is lost"
            yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}

    def output(self, source: int, data: bytes) -> Event:
        name, decoder = self.outputs[source]
        return {"type": name, "text": decoder.decode(data), "timestamp": time.time_ns()}


def assignments(env: dict[str, str]) -> list[str]:
    """Leaves out the names that bash cannot assign."""
    names = filter(re.compile(r"[A-Za-z_][A-Za-z0-9_]*").fullmatch, env)
    return [f"{name}={shlex.quote(env[name])}" for name in names]
