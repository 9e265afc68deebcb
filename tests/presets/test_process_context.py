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


def test_javascript_imports_modules_and_leaves_text_alone(tmp_path):
    package = tmp_path / "node_modules/local"
    package.mkdir(parents=True)
    (package / "package.json").write_text('{"type": "module", "exports": "./main.js"}')
    (package / "main.js").write_text("export default 40; export const two = await 2")
    with closing(ProcessContext("javascript", str(tmp_path))) as js:
        for _ in range(2):
            code = (
                "import forty, { two as more } from 'local'\nimport * as os from 'os'\nimport 'fs'"
            )
            assert run(js, code) == []
        assert run(js, "forty + more + os.EOL") == [("result", "42\n")]
        assert run(js, "(await import('local')).two") == [("result", "2")]
        assert run(js, "`\nimport a from 'b'`") == [("result", "\nimport a from 'b'")]
        (tmp_path / "data.json").write_text("[7]")
        run(js, "import data from './data.json' with { type: 'json' }")
        assert run(js, "data[0]") == [("result", "7")]
        assert run(js, "import { typo } from 'os'") == [("error", "SyntaxError")]
        assert run(js, "import 'missing'") + run(js, "import +") == [
            ("error", "Error"),
            ("error", "SyntaxError"),
        ]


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
