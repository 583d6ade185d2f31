"""Every family of the installed transformers whose experts the hook reaches."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from support import error_of
from tiny_models import TOKENS, experts_of, tiny_model

import hostmoe
from hostmoe.transformers import offload

SOURCES = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
FAMILIES = sorted({path.parent.name for path in SOURCES if re.search("^@use_experts_impl", path.read_text(), re.M)})
REFUSED = {
    "ergo": "normalizes each expert's output",
    "muse_spark": "normalizes each expert's output",
}


def results(model):
    torch.manual_seed(0)  # diffusion starts from noise
    logits = model(input_ids=TOKENS)[0]
    if not isinstance(model, transformers.GenerationMixin):
        return logits, logits.argmax(-1)
    return logits, model.generate(TOKENS, max_new_tokens=5, min_new_tokens=5, do_sample=False)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in REFUSED])
@torch.no_grad()
def test_logits_and_greedy_tokens_are_those_of_transformers(family):
    model = tiny_model(family)
    expected, tokens = results(model)
    offload(model, precise=True)
    logits, our_tokens = results(model)
    assert any(any(module._hostmoe.layer().expert_hits()) for module in experts_of(model).values())
    print(f"{family}: {error_of(logits, expected.numpy()):.1e}")
    assert error_of(logits, expected.numpy()) < 1e-4
    assert (logits - expected).abs().max() < 1e-3
    assert torch.equal(our_tokens, tokens)


@pytest.mark.parametrize("family", REFUSED)
def test_what_hostmoe_does_not_compute_is_refused(family):
    with pytest.raises(hostmoe.Error, match=REFUSED[family]):
        offload(tiny_model(family))


def test_the_families_are_found():
    assert {"mixtral", "gpt_oss", *REFUSED} < set(FAMILIES)
