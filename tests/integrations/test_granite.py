"""Runs examples/granite.py as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.pretrained
def test_granite_answers_sensibly_and_stays_near_its_perplexity(tmp_path):
    paragraphs = (EXAMPLES / "text/evaluation.txt").read_text().split("\n\n")
    (text := tmp_path / "text.txt").write_text("\n\n".join(paragraphs[:4]))
    command = [sys.executable, EXAMPLES / "granite.py", "--text", text]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert re.search(r"^Reply: .*blue.*scatter", printed, re.MULTILINE)
    assert "Parameters here: 126,668,800 of 1,334,628,352" in printed
    original, served = map(float, re.findall(r"^  (?:bf16|W4A16) +(\S+)", printed, re.MULTILINE))
    assert original < served < 1.1 * original
