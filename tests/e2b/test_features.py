"""Secrets, metadata, logs and a pause without memory."""

import e2b
import pytest
from conftest import control, eventually, native, new_only


def test_a_guest_knows_where_it_is_and_its_log_outlives_it(sandbox):
    variables = sandbox.commands.run("echo $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID").stdout
    assert variables.split() == ["true", sandbox.sandbox_id, "base"]
    eventually(lambda: len(sandbox.get_metrics()) > 1)
    command = sandbox.commands.run("sleep 9999", background=True, timeout=0)
    sandbox.kill()
    with pytest.raises(Exception) as failure:
        command.wait()
    assert "sandbox was killed or reached its end of life" in str(failure.value)
    if hasattr(e2b, "SandboxNotRunningException"):
        assert failure.type is e2b.SandboxNotRunningException
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/logs?direction=backward&limit=1"
    assert [entry["message"] for entry in control("GET", path).json()["logs"]] == ["deleted"]


@new_only
def test_a_rule_adds_a_secret_that_the_guest_never_sees(create):
    def sent(host="allowed.test"):
        return sandbox.commands.run(f"curl -sk https://{host}/echo").stdout

    secret = e2b.Secret.create("Api-Key", "first-value", metadata={"a": "b"})
    assert (secret.name, secret.version) == ("api-key", 1)
    headers = {"Authorization": f"Token {e2b.Secret.fill('api-key')}"}
    rules = {"allowed.test": [{"transform": {"headers": headers}}]}
    sandbox = create(network={"rules": rules})
    assert sandbox.get_info().network["rules"] == rules
    assert (sent(), sent("other.test")) == (f"you sent Token {'*' * 11}.", "you sent .")
    updated = e2b.Secret.update(secret.secret_id, "second")
    assert (updated.version, updated.metadata) == (2, {"a": "b"})
    assert sent() == "you sent Token ******."
    names = {it["name"] for it in native("secrets")}
    wider = {"*.allowed.test": rules["allowed.test"], "six.test": rules["allowed.test"]}
    sandbox.update_network({"rules": wider | rules})
    assert names < {it["name"] for it in native("secrets")}
    assert sent() == sent("six.test") == "you sent Token ******."
    assert [it.name for it in e2b.Secret.list().next_items()] == ["api-key"]
    assert e2b.Secret.destroy("api-key") and not e2b.Secret.exists("api-key")
    assert "does not exist" in sent()
    sandbox.update_network({})
    assert sent() == "you sent ."


@new_only
def test_metadata_and_entries_and_files_outlive_a_pause_without_memory(sandbox):
    watcher = sandbox.files.watch_dir("/home/user", include_entry=True)
    assert sandbox.files.write("mark", "disk", metadata={"Owner": "me"}).metadata == {"owner": "me"}
    entries = [event.entry for event in watcher.get_new_events()]
    assert (entries[-1].size, entries[-1].metadata) == (4, {"owner": "me"})
    sandbox.files.write("/dev/shm/mark", "memory")
    path = f"/sandboxes/{sandbox.sandbox_id}/pause"
    assert control("POST", path, json={"memory": False}).status_code == 204
    sandbox.connect(request_timeout=300)
    assert sandbox.files.get_info("mark").metadata == {"owner": "me"}
    assert sandbox.files.read("mark") == "disk" and not sandbox.files.exists("/dev/shm/mark")
