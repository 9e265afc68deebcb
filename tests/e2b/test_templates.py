"""Template builds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import call_native, control, eventually, native
from e2b import BuildException, Template, wait_for_file


def test_a_template_is_built_from_steps_and_files(create, tmp_path):
    for name in ("app/main.txt", "app/deep/a.py", "app/deep/b.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_image("base")
        .copy("app", "whole")
        .copy("app/**/*.py", "/opt/some", user="root", mode=0o755)
        .set_envs({"WORDS": 'it\'s "two"\nlines'})
        .set_envs({"PATH": "/opt/tool/bin:/usr/bin:/bin"})
        .run_cmd("id -un > /etc/builder", user="root")
        .run_cmd('echo "$WORDS" > words; echo from the step')
        .set_start_cmd("touch /tmp/up; sleep 9999", wait_for_file("/tmp/up"))
    )
    log = []
    size = {"cpu_count": 1, "memory_mb": 256}
    first = Template.build_in_background(template, "made:v1", **size)
    joined = Template.build(template, "made:v1", **size, on_build_logs=log.append)
    repeated = Template.build_in_background(template, "made:v1", tags=["latest"], **size)
    assert Template.get_build_status(repeated).status == "ready"
    assert [it["template"] for it in native("builds")].count("made--v1") == 1
    assert [entry.message for entry in log].count("from the step") == 1
    assert Template.exists("made:v1") and not Template.exists("made:default")

    # A tag that waits for another build of its name holds up no other request.
    endless = {"name": "made--slow", "dockerfile": "FROM base\nRUN sleep 9999"}
    build = f"builds/{call_native('POST', 'templates', json=endless).json()['id']}"
    eventually(lambda: call_native("GET", build).json()["state"] == "building")
    with ThreadPoolExecutor() as pool:
        tags = ["early", "slow"]
        waiting = pool.submit(Template.build, template, "made:v1", tags=tags, **size)
        eventually(lambda: Template.exists("made:early"))
        Template.build(template, "made:v1", **size)
        assert not waiting.done()
        call_native("DELETE", build)
        waiting.result()

    Template.assign_tags(f"made:{joined.build_id}", ["stable"])
    Template.remove_tags("made", ["v1", "latest", *tags])
    assert [it.tag for it in Template.get_tags("made")] == ["stable"]
    assert [it["templateID"] for it in control("GET", "/templates").json()] == ["base", "made"]

    sandbox = create(f"made:{first.build_id}")
    script = "cat words /etc/builder; stat -c '%n %U %a' whole/deep/b.md /opt/some/*/*"
    assert sandbox.commands.run(f"pgrep -x sleep >/dev/null && {script}").stdout.splitlines() == [
        'it\'s "two"',
        "lines",
        "root",
        "whole/deep/b.md user 644",
        "/opt/some/deep/a.py root 755",
    ]
    assert sandbox.get_info().memory_mb == 256
    # The SDK runs a login shell, whose profile sets a PATH of its own.
    assert sandbox.commands.run("echo $PATH").stdout.startswith("/opt/tool/bin:")
    own = sandbox.commands.run("echo $PATH", envs={"PATH": "/own:/usr/bin"})
    assert own.stdout.startswith("/own:")
    assert control("DELETE", "/templates/made").status_code == 204
    assert not Template.exists("made")


def test_a_template_is_neither_deleted_by_a_shorter_name_nor_built_on_itself():
    for name in ("web--prod", "base"):
        call_native("POST", "templates", json={"name": name, "dockerfile": "FROM base"})
    eventually(lambda: sum(bool(it["tenant"]) for it in native("templates")) == 2)
    assert control("DELETE", "/templates/web").status_code == 404
    for name in ("web:prod", "base"):
        with pytest.raises(BuildException, match="the template that it replaces"):
            Template.build(Template().from_template(name), name)
        assert control("DELETE", f"/templates/{name}").status_code == 204


def test_a_failed_step_fails_the_build_and_an_upload_needs_its_link():
    with pytest.raises(BuildException, match="exited with 7"):
        Template.build(Template().from_template("base").run_cmd("exit 7"), "broken", cpu_count=1)
    assert not Template.exists("broken")
    assert control("PUT", "/templates/uploads/admin/guess", content=b"x").status_code == 403
