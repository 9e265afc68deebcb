"""The control plane."""

import httpx
import pytest
from conftest import URL, control, eventually, new_only
from e2b import AuthenticationException, NotFoundException, Sandbox, SandboxException, SandboxQuery
from e2b import SandboxState as State


def ids(limit=None, **query):
    pages, found = Sandbox.list(query=SandboxQuery(**query), limit=limit), []
    while pages.has_next:
        found += [info.sandbox_id for info in pages.next_items()]
    return found


def seconds_left(sandbox):
    info = sandbox.get_info()
    return (info.end_at - info.started_at).total_seconds()


def test_a_sandbox_has_e2bs_defaults_until_it_is_killed(create):
    sandbox = create(envs={"A": "b"})
    assert sandbox.sandbox_id.isalnum() and sandbox.is_running()
    assert sandbox.commands.run("echo $A $USER $PWD; sudo id -u").stdout == "b user /home/user\n0\n"
    info = sandbox.get_info()
    assert (info.template_id, info.cpu_count, info.memory_mb) == ("base", 1, 512)
    assert 300 <= seconds_left(sandbox) < 400
    sample = sandbox.get_metrics()[-1]
    assert 0 < sample.mem_used <= sample.mem_total and 0 < sample.disk_used < sample.disk_total

    assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)


def test_a_listing_is_filtered_and_paged_newest_first(create):
    labels = {"a key": "100% & é=+"}
    first, second, other = create(metadata=labels), create(metadata=labels), create()
    assert ids(limit=1, metadata=labels) == [second.sandbox_id, first.sandbox_id]
    other.pause()
    assert ids(state=[State.PAUSED]) == [other.sandbox_id]
    assert len(ids(limit=2, state=[State.PAUSED, State.RUNNING])) == 3


def test_a_timeout_kills_and_a_connect_never_shortens_it(sandbox):
    Sandbox.connect(sandbox.sandbox_id, timeout=1)
    assert seconds_left(sandbox) >= 300
    Sandbox.connect(sandbox.sandbox_id, timeout=900)
    assert seconds_left(sandbox) >= 900
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    assert ids() == []


def test_a_pause_keeps_processes_and_only_a_connect_ends_it(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": False})
    pid = sandbox.commands.run("cat", background=True, stdin=True, timeout=0).pid
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == State.PAUSED)
    with pytest.raises(SandboxException, match="paused"):
        sandbox.commands.run("true")

    again = Sandbox.connect(sandbox.sandbox_id)
    attached = again.commands.connect(pid)
    again.commands.send_stdin(pid, "still here")
    assert next(iter(attached))[0] == "still here"


def test_a_request_resumes_a_sandbox_that_asked_for_that(create):
    sandbox = create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    path = f"/sandboxes/{sandbox.sandbox_id}/pause"
    eventually(lambda: control("POST", path).status_code == 409)
    assert sandbox.commands.run("echo up").stdout == "up\n"
    assert seconds_left(sandbox) >= 300


def test_a_snapshot_starts_sandboxes_by_its_id_or_its_name(create, sandbox):
    sandbox.create_snapshot(name="saved")
    sandbox.files.write("/dev/shm/mark", "in memory")
    plain, named = sandbox.create_snapshot(), sandbox.create_snapshot(name="saved")
    listed = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items()
    assert [it.snapshot_id for it in listed] == [named.snapshot_id, plain.snapshot_id]
    for name in (plain.snapshot_id, "saved"):
        assert create(name).files.read("/dev/shm/mark") == "in memory"
        assert Sandbox.delete_snapshot(name) and not Sandbox.delete_snapshot(name)


@new_only
def test_forks_have_their_own_tokens_and_timeouts(sandbox):
    sandbox.files.write("mark", "parent")
    forks = sandbox.fork(count=2, timeout=1000)
    forks[0].files.write("mark", "child")
    assert [it.files.read("mark") for it in (*forks, sandbox)] == ["child", "parent", "parent"]
    assert 1000 <= seconds_left(forks[1]) < 1100
    assert all(fork.kill() for fork in forks)


@new_only
def test_a_paused_sandbox_goes_when_its_retention_is_over(sandbox):
    sandbox.pause()
    path = f"/sandboxes/{sandbox.sandbox_id}/paused-retention"
    assert control("PUT", path, json={"pausedRetentionSeconds": 1}).status_code == 204
    eventually(lambda: ids() == [])


@pytest.mark.parametrize(
    "fields, status, word",
    [
        ({"templateID": "mcp-gateway", "mcp": {"a": {}}}, 501, "mcp"),
        ({"volumeMounts": [{"name": "absent", "path": "/data"}]}, 404, "absent"),
        (
            {"network": {"rules": {"a.test": [{"transform": {"headers": {"a b": "c"}}}]}}},
            400,
            "a b",
        ),
        ({"autoPauseMemory": False, "autoResume": {"enabled": True}}, 400, "autoPauseMemory"),
        ({"memoryMB": 1}, 400, "memory"),
        ({"novelty": 1}, 400, "novelty"),
        ({"timeout": -1}, 400, "timeout"),
        ({"templateID": "absent"}, 404, "absent"),
    ],
)
def test_no_field_is_ignored(fields, status, word):
    reply = control("POST", "/sandboxes", json={"templateID": "base", **fields})
    assert reply.status_code == reply.json()["code"] == status and word in reply.json()["message"]
    assert ids() == []


@new_only
def test_a_create_may_ask_for_a_size():
    size = {"cpuCount": 2, "memoryMB": 256, "diskSizeMB": 5120}
    reply = control("POST", "/sandboxes", json={"templateID": "base", **size}).json()
    path = f"/sandboxes/{reply['sandboxID']}"
    assert size.items() <= control("GET", path).json().items()
    assert control("DELETE", path).status_code == 204


def test_what_is_not_there_says_so():
    assert control("GET", "/default-templates").json() == {
        "code": 501,
        "message": "Kindling does not support GET /default-templates",
    }
    assert httpx.get(URL + "/v2/sandboxes").json()["code"] == 401
