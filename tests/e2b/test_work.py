"""Commands, terminals, files and watches."""

import asyncio
import os

import httpx
import pytest
from conftest import URL, eventually, new_only
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)
from e2b import FilesystemEventType as Change


def test_a_command_gives_its_output_and_its_end(sandbox):
    run = sandbox.commands.run
    assert run(r"printf '\xe2'; sleep .3; printf '\x82\xac'").stdout == "€"
    assert len(run("head -c 1000000 /dev/zero").stdout) == 1_000_000
    assert run("echo $A $PWD", envs={"A": "b"}, cwd="/tmp", user="root").stdout == "b /tmp\n"
    assert run("pwd", cwd="~/..").stdout == "/home\n"
    with pytest.raises(CommandExitException) as failure:
        run("echo bad >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "bad\n")
    with pytest.raises(InvalidArgumentException, match="absent"):
        run("true", cwd="/absent")
    with pytest.raises(TimeoutException):
        run("sleep 999", timeout=2)
    eventually(lambda: sandbox.commands.list() == [])


def test_a_background_command_is_listed_fed_and_killed(sandbox):
    command = sandbox.commands.run("cat -", background=True, stdin=True)
    [listed] = Sandbox.connect(sandbox.sandbox_id).commands.list()
    assert (listed.pid, listed.cmd, listed.args[-1]) == (command.pid, "/bin/bash", "cat -")
    sandbox.commands.send_stdin(command.pid, "fed")
    assert next(iter(command))[0] == "fed"
    assert command.kill()
    with pytest.raises(CommandExitException) as failure:
        command.wait()
    assert failure.value.exit_code == -1 and not command.kill()


@new_only
def test_input_is_streamed_and_closed(sandbox):
    command = sandbox.commands.run("wc -c", background=True, stdin=True)
    sandbox.commands.stream_input(command.pid, (b"x" * 100_000 for _ in range(5)))
    command.close_stdin()
    assert command.wait().stdout == "500000\n"


def test_a_terminal_is_resized(sandbox):
    terminal, seen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=123))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=seen.append)
    assert b"31 123" in b"".join(seen)


def test_files_are_written_by_root_for_the_user(sandbox):
    files, blob = sandbox.files, os.urandom(3 << 20)
    assert files.write("a/é b.bin", blob).path == "/home/user/a/é b.bin"
    assert files.read("~/a/é b.bin", format="bytes") == blob
    files.write_files([{"path": f"/opt/new/{name}", "data": name} for name in ("y", "x/z")])
    files.write("/opt/new/y", "packed" * 9999, gzip=True, use_octet_stream=True)
    assert files.read("/opt/new/y") == "packed" * 9999
    sandbox.commands.run("ln -s x /opt/new/link")
    assert [(it.name, it.type, it.owner) for it in files.list("/opt/new", depth=2)] == [
        ("link", FileType.DIR, "user"),
        ("x", FileType.DIR, "user"),
        ("z", FileType.FILE, "user"),
        ("y", FileType.FILE, "user"),
    ]
    assert files.get_info("/opt/new/link").symlink_target == "/opt/new/x"
    moved = files.rename("/opt/new/y", "/dev/shm/b/y")
    assert (moved.size, moved.permissions) == (59994, "-rw-r--r--")
    assert files.make_dir("c/d") and not files.make_dir("c") and files.list("c/d") == []
    files.remove("c")
    files.remove("c")
    assert not files.exists("c")
    with pytest.raises(NotFoundException):
        files.read("c")
    with pytest.raises(InvalidArgumentException):
        files.read("a")


def test_a_watcher_tells_of_all_that_has_happened(sandbox):
    watcher = sandbox.files.watch_dir("/tmp", recursive=True)
    sandbox.files.write("/tmp/a", "text")
    assert [it.type for it in watcher.get_new_events()] == [
        Change.CREATE,
        Change.CHMOD,
        Change.WRITE,
    ]
    sandbox.commands.run("mv /tmp/a /tmp/b; rm /tmp/b")
    assert [(it.type, it.name) for it in watcher.get_new_events()] == [
        (Change.RENAME, "a"),
        (Change.CREATE, "b"),
        (Change.REMOVE, "b"),
    ]
    watcher.stop()


def test_a_signed_url_opens_one_path_one_way_for_a_time(create):
    bystander, sandbox = create(), create()
    upload, download = sandbox.upload_url("a b"), sandbox.download_url("a b", None, 600)
    assert httpx.post(upload, files={"file": b"signed"}, timeout=120).status_code == 200
    assert httpx.get(download, timeout=120).text == "signed" and not bystander.files.exists("a b")
    expired = sandbox.download_url("a b", None, -5)
    for url in (upload, expired, download.replace("a%20b", "c"), URL + "/files?path=a"):
        assert httpx.get(url).status_code == 401


def test_a_token_opens_no_other_sandbox_and_a_bad_body_is_refused(create):
    own, other = create(), create()
    headers = {"X-Access-Token": own._envd_access_token}
    named = {**headers, "E2b-Sandbox-Id": other.sandbox_id, "E2b-Sandbox-Port": "49983"}
    assert httpx.get(URL + "/health", headers=named).status_code == 401
    for more, body in [
        ({"Content-Type": "multipart/form-data; boundary=b"}, b"x" * (4 << 20)),
        ({"Content-Encoding": "gzip"}, b"no gzip"),
    ]:
        reply = httpx.post(URL + "/files?path=a", headers=headers | more, content=body, timeout=120)
        assert reply.json()["code"] == 400


def test_the_async_client_streams_output_and_changes():
    async def work():
        async with await AsyncSandbox.create() as sandbox:
            changes, lines = asyncio.Queue(), []
            watch = await sandbox.files.watch_dir("/tmp", on_event=changes.put_nowait)
            await sandbox.commands.run("echo one; touch /tmp/new", on_stdout=lines.append)
            change = await changes.get()
            await watch.stop()
            await sandbox.files.write("a", "text")
            await sandbox.pause()
            await sandbox.connect()
            return lines, change.name, await sandbox.files.read("a")

    assert asyncio.run(work()) == (["one\n"], "new", "text")


def test_git_sees_a_new_file(sandbox):
    sandbox.git.init("repo")
    sandbox.files.write("repo/new", "")
    assert sandbox.git.status("repo").untracked_count == 1
