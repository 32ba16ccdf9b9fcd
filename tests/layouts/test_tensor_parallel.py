import random
from dataclasses import replace

import pytest
import torch
import transformers as hf
from torch.distributed.tensor import DTensor

from optimum_gaudi.layouts.pieces import chunk_span
from optimum_gaudi.layouts.tensor_parallel import Part, SplitPiece
from optimum_gaudi.layouts.tensor_plan import Cut

from ..support.internals import padding_of_split_weights
from ..support.marks import slow
from ..support.ranks import RanksFailed, on_ranks
from ..support.runs import assert_same_files, assert_same_run, oracle, result_of, train


@pytest.mark.host
@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_a_tensor_once_and_pad_with_zeros(seed):
    draw = random.Random(seed).randint
    parts, shards, dim, unit = draw(1, 5), draw(1, 5), draw(0, 1), draw(1, 4)
    units = draw(1, 7)
    shape = [draw(1, 9), draw(1, 9)]
    shape[dim] = units * unit
    whole, cut = torch.rand(shape) + 1, Cut(dim, units * unit, -(-units // parts) * parts * unit, alone=False)
    total = torch.zeros(shape)
    for index in range(parts):
        part = Part.of(cut, dim, parts, index)
        for shard in range(shards):
            piece = SplitPiece(whole.shape, chunk_span(part.local_shape(whole.shape)[0], shards, shard), part=part)
            values, pasted = piece.cut(whole), torch.zeros(shape)
            assert not piece.padding(values).any()
            assert (values == 0).sum() == piece.padding(values).numel()
            piece.paste(pasted, values)
            total += pasted
    assert torch.equal(total, whole)


def _train_split(job, save):
    trainer = job.trainer()
    trainer.train()
    trainer.save_model(save)
    weights = dict(trainer.model.named_parameters())
    paddings = padding_of_split_weights(trainer)
    assert paddings
    for name, padding in paddings.items():
        assert isinstance(weights[name], DTensor)
        assert weights[name].device_mesh.mesh_dim_names == ("dp_shard", "tp")
        assert not padding.any()
    return result_of(trainer, 1)


def check(on_layout, run, count, parts, folder):
    expected = oracle(run, save=folder / "stock")
    split = run.but(tensor_parallel_size=parts)
    for result in on_layout("tp", _train_split, split, folder / "ours", count=count, deadline=600):
        assert_same_run(result, expected, 1e-4)
    assert_same_files(folder / "ours", folder / "stock", run.weights_file)


@pytest.mark.parametrize(
    ("seed", "count", "parts"), [(0, 2, 2), slow(1, 3, 3), slow(2, 4, 2), slow(3, 4, 4), (4, 2, 2)]
)
def test_random_shapes_on_random_meshes(job, on_layout, tmp_path, seed, count, parts):
    rng = random.Random(seed)
    kv_heads, group = rng.choice([1, 3, 5]), rng.randint(1, 3)
    config = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * group,
        "hidden_size": kv_heads * group * rng.choice([3, 5]),
        "head_dim": 4,
        "vocab_size": rng.randint(101, 140),
        "intermediate_size": rng.randrange(5, 40, 6),
        "attention_bias": seed % 2 == 0,
        "mlp_bias": seed % 2 == 0,
        "hidden_act": ["silu", "sigmoid"][seed % 2],  # sigmoid(0) is not 0
    }
    check(on_layout, job(lora=seed > 1 and seed % 2 == 0, config=config), count, parts, tmp_path)


@pytest.mark.parametrize(("kind", "lora"), [("qwen3", False), ("phi3", True), ("neox", False), ("mixtral", False)])
def test_other_plans(job, on_layout, tmp_path, kind, lora):
    check(on_layout, job(kind, lora), 3, 3, tmp_path)


def test_adapters_that_cannot_be_cut(job):
    with pytest.raises(RanksFailed, match="only plain LoRA"):
        on_ranks(2, train, job(lora={"use_dora": True}, fsdp=True, tensor_parallel_size=2))


@pytest.mark.slow
@pytest.mark.host
def test_smollm2_with_nine_heads_on_two_ranks(job, on_layout, tmp_path):
    check(on_layout, replace(job(max_steps=3, learning_rate=2e-5), folder="HuggingFaceTB/SmolLM2-135M"), 2, 2, tmp_path)
    model, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
