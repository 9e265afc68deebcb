"""The code interpreter's contexts for JavaScript and bash, on the host."""

from contextlib import closing

from process_context import ProcessContext


def run(context, code, **cell_env):
    events = [event for event in context.execute(code, {"S": "sandbox"}, cell_env) if event]
    assert events[-1]["type"] == "end_of_execution"
    return [(event["type"], event.get("text") or event["name"]) for event in events[1:-1]]


def test_javascript_keeps_state_and_survives_errors(tmp_path):
    with closing(ProcessContext("javascript", str(tmp_path))) as js:
        assert run(js, "let x = 20; console.log('é')") == [("stdout", "é\n")]
        assert run(js, "x += await Promise.resolve(22); ({x})") == [("result", "{ x: 42 }")]
        assert run(js, "null.x") + run(js, "+*") == [
            ("error", "TypeError"),
            ("error", "SyntaxError"),
        ]
        assert run(js, "process.env.S + process.env.A", A="!") == [("result", "sandbox!")]
        assert run(js, "process.env.A") == []
        printed = run(js, "console.log('x'.repeat(500000))")
        assert sum(len(text) for _, text in printed) == 500_001
        assert run(js, "process.exit(3)") == [("error", "KernelDied")]
        assert run(js, "typeof x") == [("result", "undefined")]


def test_bash_keeps_state_and_a_client_that_leaves_ends_the_code(tmp_path):
    with closing(ProcessContext("bash", str(tmp_path))) as bash:
        assert run(bash, 'x=1; cd /; echo "$S $A"', A="it's") == [("stdout", "sandbox it's\n")]
        assert run(bash, "echo $x$A $PWD >&2; false") == [
            ("stderr", "1 /\n"),
            ("error", "ExitStatus"),
        ]
        with closing(bash.execute("sleep 9999", {}, {})) as events:
            assert None in events
        assert run(bash, "echo $x$S") == [("stdout", "sandbox\n")]
