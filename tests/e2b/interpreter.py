"""The code interpreter. Only the newest SDK can be pointed at a server by its settings."""

import base64

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

DRAW = "import random, numpy; random.random(), numpy.random.random()"


def test_code_keeps_state_and_gives_output_results_errors_and_plots():
    with Sandbox.create(envs={"A": "sandbox"}) as sandbox:
        first = sandbox.run_code(
            "import os, sys; x = 20; print('out'); print('e', file=sys.stderr)"
        )
        assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("out\n", "e\n")
        second = sandbox.run_code("{'x': x + 22}")
        assert (second.text, second.results[0].json) == ("{'x': 42}", {"x": 42})
        assert (first.execution_count, second.execution_count) == (1, 2)
        error = sandbox.run_code("x / 0").error
        assert error.name == "ZeroDivisionError" and "x / 0" in error.traceback
        plot = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
        assert base64.b64decode(plot.results[0].png).startswith(b"\x89PNG")
        assert "<table" in sandbox.run_code("__import__('pandas').DataFrame([1])").results[0].html

        assert sandbox.run_code("os.environ['A']", envs={"A": "own"}).text == "'own'"
        assert sandbox.run_code("os.environ['A']").text == "'sandbox'"
        with pytest.raises(TimeoutException):
            sandbox.run_code("while True: pass", timeout=2)
        assert sandbox.run_code("x").text == "20"
        with pytest.raises(SandboxException, match="does not support r code"):
            sandbox.run_code("1", language="r")

        context = sandbox.create_code_context(cwd="/tmp")
        assert sandbox.run_code("%pwd", context=context).text == "'/tmp'"
        assert sandbox.run_code("x", context=context).error.name == "NameError"
        assert (
            sandbox.run_code("import os; os._exit(1)", context=context).error.name == "KernelDied"
        )
        sandbox.restart_code_context(context)
        assert sandbox.run_code("1 + 1", context=context).text == "2"
        sandbox.remove_code_context(context)
        assert len(sandbox.list_code_contexts()) == 1

        sandbox.run_code("const x = 20", language="js")
        assert sandbox.run_code("x + 22 + process.env.A", language="js").text == "42sandbox"
        assert sandbox.run_code("import os from 'os'; os.type()", language="js").text == "Linux"
        assert sandbox.run_code("echo $E2B_SANDBOX", language="bash").logs.stdout == ["true\n"]


def test_clones_and_forks_draw_their_own_random_numbers():
    with Sandbox.create() as first, Sandbox.create() as second:
        draws = [sandbox.run_code(DRAW).text for sandbox in (first, second)]
        [fork] = first.fork()
        draws += [sandbox.run_code(DRAW).text for sandbox in (first, fork)]
        fork.kill()
    assert len({float(number) for draw in draws for number in draw.strip("()").split(",")}) == 8
