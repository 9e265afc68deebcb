"""Harbor and Inspect, unmodified. The daemon's tenant has a quota of three sandboxes for Harbor."""

import json
import os
import subprocess
import sys
from pathlib import Path

from conftest import native

# Each task's input, its solution, and what that must write.
TASKS = {
    "count-lines": ("a\nb\nc\n", "wc -l < input", "3"),
    "sum": ("1\n2\n39\n", "awk '{n += $1} END {print n}' input", "42"),
    "reverse": ("kindling\n", "python3 -c 'print(input()[::-1])' < input", "gnildnik"),
    "upper-case": ("fire\n", "tr a-z A-Z < input", "FIRE"),
    "largest": ("7\n100\n23\n", "sort -n input | tail -1", "100"),
    "unique": ("b\na\nb\n", "sort -u input | paste -sd,", "a,b"),
    "field": ('{"a": {"b": 5}}\n', "jq .a.b input", "5"),
    "column": ("x,1\ny,2\n", "cut -d, -f1 input | paste -sd+", "x+y"),
    "replace": ("a cold night\n", "sed s/cold/warm/ input", "a warm night"),
    "search": ("ok\nerror 7\nok\n", "grep error input", "error 7"),
}

INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

def model(messages, *_):
    last = messages[-1]
    if last.role == "tool":
        output = ModelOutput.from_content("mockllm/model", last.text)
    else:
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": last.text})
    output.usage = ModelUsage()
    return output

@task
def squares():
    return Task(
        dataset=[
            Sample(input=f"echo $(cat /etc/word) $(({n} * {n})).", target=f"square {n * n}.")
            for n in range(50)
        ],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        model=get_model("mockllm/model", custom_outputs=model),
        sandbox=("e2b", "Dockerfile"),
    )
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run(program, arguments, folder):
    command = [Path(sys.executable).with_name(program), *arguments.split()]
    variables = {**os.environ, "HOME": str(folder), "HARBOR_TELEMETRY": "0"}
    subprocess.run(command, cwd=folder, env=variables, check=True)


def rewards(job):
    results = [json.loads(path.read_text()) for path in job.glob("*/result.json")]
    return [it["exception_info"] or it["verifier_result"]["rewards"]["reward"] for it in results]


def test_harbor(tmp_path):
    for name, (text, solution, expected) in TASKS.items():
        check = f'test "$(cat /app/output)" = "{expected}" && echo 1 || echo 0'
        files = {
            "task.toml": "[environment]\nbuild_timeout_sec = 1800\ncpus = 1\nmemory_mb = 512\n",
            "instruction.md": f"{name}: write the answer for /app/input to /app/output.\n",
            "environment/Dockerfile": "FROM base\nWORKDIR /app\nCOPY input /app/input\n",
            "environment/input": text,
            "solution/solve.sh": f"#!/bin/bash\ncd /app && {solution} > output\n",
            "tests/test.sh": f"#!/bin/bash\n({check}) > /logs/verifier/reward.txt\n",
        }
        write(tmp_path / "tasks" / name, files)
    run("harbor", "run -a oracle -e e2b -p tasks -n 5 --job-name all", tmp_path)
    assert rewards(tmp_path / "jobs/all") == [1.0] * 10
    run("harbor", "run -a oracle -e e2b -p tasks/sum --force-build --job-name forced", tmp_path)
    assert rewards(tmp_path / "jobs/forced") == [1.0]
    assert native("sandboxes") == []


def test_inspect(tmp_path):
    from inspect_ai.log import list_eval_logs, read_eval_log

    dockerfile = "FROM base\nUSER root\nRUN echo square > /etc/word\n"
    write(tmp_path, {"Dockerfile": dockerfile, "squares.py": INSPECT_TASK})
    run("inspect", "eval squares.py --max-samples 20 --max-sandboxes 20 --display plain", tmp_path)
    [log] = map(read_eval_log, list_eval_logs(str(tmp_path / "logs")))
    assert log.status == "success", log.error
    assert (log.results.completed_samples, log.results.scores[0].metrics["accuracy"].value) == (
        50,
        1,
    )
    assert (len(native("builds")), native("sandboxes")) == (1, [])
