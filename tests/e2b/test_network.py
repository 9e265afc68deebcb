"""The way out, to the mock sites, and the way in, by host name."""

import httpx
from conftest import URL, eventually, new_only

ECHO = """python3 -c '
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers}".encode())
HTTPServer(("", 8000), Echo).serve_forever()'"""


def reached(sandbox):
    script = "for n in allowed denied; do curl -skfo /dev/null https://$n.test && echo $n; done; :"
    return sandbox.commands.run(script).stdout.split()


def visit(sandbox, port, path="/", **headers):
    return httpx.get(URL + path, headers={"Host": sandbox.get_host(port), **headers}, timeout=120)


def test_the_internet_is_allowed_unless_it_is_denied(create):
    assert reached(create()) == ["allowed", "denied"]
    assert reached(create(allow_internet_access=False)) == []
    for network in [
        {"deny_out": ["0.0.0.0/0"], "allow_out": ["allowed.test"]},
        {"deny_out": ["203.0.113.0/24"], "allow_out": ["203.0.113.10"]},
    ]:
        assert reached(create(network=network)) == ["allowed"]


@new_only
def test_the_rules_change_while_it_runs(sandbox):
    sandbox.update_network({"deny_out": ["203.0.113.10"]})
    assert reached(sandbox) == ["denied"]
    assert sandbox.get_info().network["deny_out"] == ["203.0.113.10"]


def test_a_port_is_public_and_its_host_name_never_reaches_the_api(sandbox):
    assert "port is not open" in visit(sandbox, 8000).json()["message"]
    sandbox.commands.run(ECHO, background=True)
    eventually(lambda: visit(sandbox, 8000).status_code == 200)
    assert visit(sandbox, 8000, "/v1/sandboxes?a").text.startswith("/v1/sandboxes?a ")
    assert visit(sandbox, 49983, "/files?path=.bashrc").status_code == 401
    assert visit(sandbox, 49999, "/execute").status_code == 403


def test_a_private_port_needs_the_token_which_it_never_sees(create):
    network = {"allow_public_traffic": False, "mask_request_host": "masked:${PORT}"}
    sandbox = create(network=network)
    sandbox.commands.run(ECHO, background=True)
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    eventually(lambda: visit(sandbox, 8000, **token).status_code == 200)
    seen = visit(sandbox, 8000, **token).text
    assert "Host: masked:8000" in seen and sandbox.traffic_access_token not in seen
    assert visit(sandbox, 8000).status_code == 403
