"""Runs the README's quick start, with a tiny Granite in place of the real one."""

import re

import pytest

from tests.integrations.models import tiny_granite
from tests.support.manual import GRANITE, example


def take_first_steps(terminal, serve):
    terminal.swaps[GRANITE] = _with_tokenizer(tiny_granite().save(terminal.folder / "granite"))
    with terminal.serving(serve):
        assert "model.layers.0." in terminal.python(example("README.md", "put_weights"))
        text = terminal.python(example("README.md", "from_pretrained"))
        metrics = terminal.run(example("README.md", "curl"))
    assert text.startswith("The sky is blue because ")
    counts = dict(re.findall(r'requests_total\{operation="(\w+)",status="OK"\} (\d+)', metrics))
    assert (counts["grouped_gemm"], counts["moe"]) == ("1", "32")  # 16 steps of 2 layers


def _with_tokenizer(folder):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = ["The", "sky", "is", "blue", "because", *map(str, range(123))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)})
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    transformers.GenerationConfig(min_new_tokens=16).save_pretrained(folder)
    return folder
