"""The manual's Python examples, run against a real server."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/layers.md", pytest.param("docs/python.md", marks=pytest.mark.cxx)]
)
def test_the_examples_run(server, client, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    program = "\n".join(examples)
    assert "assert" in program
    exec(compile(program.replace("127.0.0.1:50051", server.address), page, "exec"), {})
