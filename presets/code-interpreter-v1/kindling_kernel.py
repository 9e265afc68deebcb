"""Helper functions that the server calls inside a Jupyter kernel."""

import importlib
import io
import json
import os
import random
import sys
from typing import Any

from IPython.core.getipython import get_ipython

shell: Any = get_ipython()
saved_env: dict[str, str | None] = {}


def install() -> None:
    formatters = shell.display_formatter.formatters
    for kind in (dict, list):
        formatters["application/json"].for_type(kind, as_json)
    shell.events.register("post_run_cell", restore_env)


def as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def preload() -> None:
    """Imports libraries before the snapshot, so every sandbox starts with them loaded."""
    importlib.import_module("numpy.random")
    importlib.import_module("pandas")
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.plot([0, 1])
    pyplot.savefig(io.BytesIO(), format="png")
    pyplot.close()


def adjust(is_new_copy: bool, env: dict[str, str]) -> None:
    os.environ.update(env)
    if is_new_copy:
        random.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()


def set_cell_env(env: dict[str, str]) -> None:
    """Sets environment variables until the end of the next cell."""
    saved_env.update({name: os.environ.get(name) for name in env if name not in saved_env})
    os.environ.update(env)


def restore_env(_result: object) -> None:
    while saved_env:
        name, value = saved_env.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
