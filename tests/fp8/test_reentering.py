"""Intel's engine needs re-entrant checkpoints, which must lose no gradient."""

import pytest
import torch
import transformers as hf

from optimum_gaudi import GaudiTrainer

from ..planning.runs import assert_identical, run
from ..support.models import DECODER
from ..support.runs import leaving_no_state

pytestmark = pytest.mark.hpu
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
SHARING |= {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8}


class AskingForRouters(GaudiTrainer):
    def compute_loss(self, model, inputs, *_, **__):
        return model(**inputs, output_router_logits=True).loss


def sharing_keys():
    torch.manual_seed(0)
    return {"model": hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model("gemma4_text", **DECODER | SHARING))}


CASES = {
    "the config asks for routers": ({"output_router_logits": True}, dict),
    "the loss asks for routers": ({}, lambda: {"trainer_class": AskingForRouters}),
    "shared keys and values": ({}, sharing_keys),
}


@pytest.mark.parametrize("compiled", [False, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_checkpointing_changes_no_gradient(job, name, compiled):
    config, keywords = CASES[name]
    plain = job("mixtral", config=config | {"router_aux_loss_coef": 1.0}, fp8=True, max_steps=2, torch_compile=compiled)
    with leaving_no_state():
        expected = run(plain, **keywords())
    result = run(plain.but(activation_checkpointing=True), **keywords())
    assert sum("keep their activations" in line for line in result[2]) == 1
    if compiled is False:
        assert_identical(result, expected)
    torch.testing.assert_close(result[0][0]["grad_norm"], expected[0][0]["grad_norm"])
