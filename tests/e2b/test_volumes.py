import os

import httpx
import pytest
from conftest import URL
from e2b import NotFoundException, Volume
from e2b.exceptions import VolumeException


@pytest.fixture
def volume():
    volume = Volume.create("work")
    yield volume
    assert Volume.destroy(volume.volume_id)
    assert not Volume.destroy(volume.volume_id)


def test_a_volume_has_files_without_a_sandbox(volume):
    assert [it.name for it in Volume.list()] == ["work"]
    assert volume.make_dir("/a/b", force=True, uid=1000).uid == 1000
    written = volume.write_file("/a/b/c", b"\0\1", mode=0o640)
    assert (written.size, written.mode, written.type.value) == (2, 0o640, "file")
    with pytest.raises(VolumeException):
        volume.write_file("/a/b/c", "again", force=False)
    assert Volume.connect(volume.volume_id).read_file("/a/b/c", format="bytes") == b"\0\1"
    assert volume.update_metadata("/a/b/c", gid=7).gid == 7
    assert [it.path for it in volume.list("/", depth=2)] == ["/a", "/a/b"]
    volume.remove("/a")
    with pytest.raises(NotFoundException):
        volume.list("/a")


def test_a_sandbox_mounts_a_volume(volume, create):
    volume.write_file("/in", "given")
    sandbox = create(volume_mounts={"/data": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "work", "path": "/data"}]
    sandbox.commands.run("cat /data/in > /data/out; echo -n ' and changed' >> /data/in")
    sandbox.kill()
    assert [volume.read_file(path) for path in ("/in", "/out")] == ["given and changed", "given"]


def test_only_the_volumes_token_opens_its_files(volume):
    headers = {"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"}
    url = f"{URL}/volumecontent/{volume.volume_id}/dir?path=/"
    assert httpx.get(url, headers=headers).status_code == 401
