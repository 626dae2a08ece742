"""Compares engines of each shape with stock transformers on dequantised weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integrations.models import PROMPT
from tests.integrations.vllm.drafts import deepseek, qwen
from tests.integrations.vllm.driver import MARKS, TOKENS, EngineError, is_older_than
from tests.support.fleet import calls_to
from tests.support.server import Scrape, serving

pytest.importorskip("transformers")
pytestmark = MARKS

TP = {"tensor_parallel_size": 2}
EP = {"enable_expert_parallel": True}
PP = {"pipeline_parallel_size": 2}
PROMPTS = PROMPT[0], torch.arange(120, 20, -9)
TOP_K = 2
MOE_LAYERS = {qwen: 2, deepseek: 1}
SPLITS_ONE_TOKEN = pytest.mark.skipif(
    is_older_than(36), reason="vLLM's DeepSeek does not gather a split batch of one token"
)


def rows_of(*prompts):
    """The last token that is generated never goes through the model."""
    return sum(len(prompt) + TOKENS - 1 for prompt in prompts)


def slots_at(server):
    return Scrape(server).total("layer_slots_total")


def generate_together(ranks, prompts):
    """A rank whose prompt is None runs dummy batches, and gets None."""

    def generate(rank, prompt):
        return rank.next_token() if prompt is None else rank.generate(prompt)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(generate, ranks, prompts))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(qwen, {}, id="qwen-one-rank"),
        pytest.param(qwen, TP, id="qwen-tp"),
        pytest.param(qwen, TP | EP, id="qwen-ep"),
        pytest.param(qwen, PP, id="qwen-pp"),
        pytest.param(deepseek, {}, id="deepseek-one-rank", marks=pytest.mark.smoke),
        pytest.param(deepseek, TP, id="deepseek-tp"),
        pytest.param(deepseek, TP | EP, id="deepseek-ep"),
        pytest.param(deepseek, PP, id="deepseek-pp"),
    ],
)
def test_served_experts_get_each_token_once(model, options, start, check, device, tmp_path):
    folder = model().save(tmp_path / "model")
    with serving(device, "--model", folder) as server:
        engine = start(folder, server.address, **options)
        calls, slots = calls_to(server), slots_at(server)
        result = engine.generate()
        assert calls_to(server) - calls == MOE_LAYERS[model] * TOKENS
        assert slots_at(server) - slots == MOE_LAYERS[model] * rows_of(PROMPT[0]) * TOP_K
    assert not any(engine.probe("layers_in_vllm") + engine.probe("experts_on_our_kernels"))
    assert result["tokens"] == check(result, model())


@pytest.mark.parametrize(
    ("model", "options", "shares"),
    [
        pytest.param(qwen, {}, [[[0, 1, 2, 3]] * 2], id="qwen-one-rank"),
        pytest.param(qwen, TP, [[[0, 1]] * 2, [[2, 3]] * 2], id="qwen-tp"),
        pytest.param(qwen, PP, [[[0, 1, 2, 3]]] * 2, id="qwen-pp"),
        pytest.param(deepseek, {}, [[[*range(8)]]], id="deepseek-one-rank"),
        pytest.param(deepseek, TP | EP, [[[0, 1, 2, 3]], [[4, 5, 6, 7]]], id="deepseek-ep"),
    ],
)
def test_local_ranks_each_hold_a_share(model, options, shares, start, check, tmp_path):
    engine = start(model().save(tmp_path / "model"), "local", **options)
    result = engine.generate()
    assert engine.probe("experts_on_our_kernels") == shares
    assert not any(engine.probe("layers_in_vllm"))
    assert result["tokens"] == check(result, model())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(qwen, {}, id="qwen-dp"),
        pytest.param(deepseek, EP, id="deepseek-dp-ep"),
        pytest.param(qwen, TP, id="qwen-dp-tp"),
        pytest.param(qwen, TP | EP, id="qwen-dp-tp-ep"),
        pytest.param(deepseek, TP | EP, id="deepseek-dp-tp-ep", marks=SPLITS_ONE_TOKEN),
    ],
)
def test_data_parallel_ranks_send_their_own_tokens_and_mask_padding(
    model, options, start_data_parallel, check, device, tmp_path
):
    folder = model().save(tmp_path / "model")
    with serving(device, "--model", folder) as server:
        ranks = start_data_parallel(folder, server.address, **options)
        for prompts in (PROMPTS, (None, PROMPTS[0])):
            before = Scrape(server)
            results = generate_together(ranks, prompts)
            after = Scrape(server)
            for prompt, result in zip(prompts, results, strict=True):
                if prompt is not None:
                    assert result["tokens"] == check(result, model(), prompt)
    rows, slots = (
        after.total(name) - before.total(name) for name in ("batch_rows_sum", "layer_slots_total")
    )
    real = MOE_LAYERS[model] * rows_of(PROMPTS[0])
    assert rows > real  # The idle rank's dummy batches have arrived too.
    assert slots == real * TOP_K


@pytest.mark.parametrize(
    ("model", "options", "shares"),
    [
        pytest.param(qwen, {}, [[[0, 1]] * 2, [[2, 3]] * 2], id="qwen-dp"),
        pytest.param(
            deepseek,
            TP | EP,
            [[[n, n + 1]] for n in (0, 2, 4, 6)],
            id="deepseek-dp-tp-ep",
            marks=SPLITS_ONE_TOKEN,
        ),
    ],
)
def test_local_data_parallel_ranks_each_hold_a_share(
    model, options, shares, start_data_parallel, check, tmp_path
):
    ranks = start_data_parallel(model().save(tmp_path / "model"), "local", **options)
    assert [it for rank in ranks for it in rank.probe("experts_on_our_kernels")] == shares
    for prompts in (PROMPTS, (None, PROMPTS[0])):
        for prompt, result in zip(prompts, generate_together(ranks, prompts), strict=True):
            if prompt is not None:
                assert result["tokens"] == check(result, model(), prompt)


@pytest.mark.skipif(not is_older_than(36), reason="this vLLM's DeepSeek can be split")
def test_a_deepseek_that_vllm_would_split_wrongly_is_refused(start_data_parallel, tmp_path):
    with pytest.raises(EngineError):
        start_data_parallel(deepseek().save(tmp_path / "model"), "local", **TP | EP)
    assert "upgrade to 0.36, or drop one" in (tmp_path / "0.log").read_text()
