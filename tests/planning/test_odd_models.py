"""Every trainer takes a twin of its model and keeps an account, and neither may end a run that stock would finish."""

import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi.planning.flops import Flops
from optimum_gaudi.planning.twin import twin_of

from ..support.models import DECODER
from ..support.runs import assert_same_run, oracle, train

pytestmark = pytest.mark.host


def holding_itself(model):
    model.notes = {"list": (items := [])}
    items += [items, model.notes]


ODDITIES = {
    "a parametrization": lambda model: nn.utils.parametrizations.spectral_norm(model.body[0]),
    "a cycle": holding_itself,
    "a nested tensor": lambda model: setattr(model, "rows", torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])),
    "a sparse tensor": lambda model: setattr(model, "graph", torch.eye(3).to_sparse()),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_odd_attributes(job, name):
    def model():
        ODDITIES[name](made := run.model())
        return made

    run = job("module")
    assert Flops.of(twin_of(model())).per_token == 6 * (5 * 7 + 7 * 3 + 3)
    expected = oracle(run, model=model())
    assert_same_run(train(run, model=model()), expected)


@pytest.mark.parametrize(
    "config",
    [
        hf.SwinConfig(),  # its numbers of heads are a list
        hf.AutoConfig.for_model("gemma4_text", **DECODER),  # its heads differ in size from layer to layer
        hf.AutoConfig.for_model("deepseek_v2", num_hidden_layers=2),
    ],
    ids=lambda config: config.model_type,
)
def test_operations_are_counted_from_the_layers_and_not_from_the_config(config):
    with torch.device("meta"):
        model = hf.AutoModel.from_config(config)
    assert Flops.of(twin_of(model)).per_token > 0
