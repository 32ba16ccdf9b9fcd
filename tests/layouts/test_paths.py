"""Ranks whose batches take different paths through the model."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi import GaudiTrainer, get_fsdp_training_args
from optimum_gaudi.layouts.paths import forks, optional_weights

from ..support.marks import slow
from ..support.models import DECODER, IMAGE_TOKEN, PATCHES, TOWER
from ..support.observe import messages
from ..support.ranks import rank
from ..support.runs import assert_same_files, assert_same_run, oracle, result_of, train

SHARING = ["ddp", "fsdp1", "fsdp2"]
CHECKPOINTED = {"activation_checkpointing": True, "ddp_find_unused_parameters": False}
REENTRANT = CHECKPOINTED | {"activation_checkpointing_kwargs": {"use_reentrant": True}}


def _optional(model):
    return {".".join(name.split(".")[:depth]) for name in optional_weights(model) for depth in (2, 3, 4)}


@pytest.mark.host
@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5", "whisper", "bert", "vit"])
def test_most_models_have_one_path(job, kind):
    model = job(kind, lora=True).model()
    assert optional_weights(model) == {} and forks(model) == []


@pytest.mark.host
def test_towers_odd_blocks_and_dropped_layers_are_optional(job):
    llava = job("llava").model()
    assert {"model.vision_tower", "model.multi_modal_projector"} < _optional(llava)
    assert not {"model.language_model.layers", "model.language_model.embed_tokens", "lm_head.weight"} & _optional(llava)
    assert get_fsdp_training_args(llava)["fsdp_config"]["transformer_layer_cls_to_wrap"] == ["LlamaDecoderLayer"]

    text = DECODER | {"num_hidden_layers": 3, "cross_attention_layers": [1]}
    tower = {key: TOWER[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")}
    with torch.device("meta"):
        config = hf.MllamaConfig(text_config=text, vision_config=tower | {"num_global_layers": 1})
        found = _optional(hf.MllamaForConditionalGeneration(config))
    assert [f"model.language_model.layers.{at}" in found for at in range(3)] == [False, True, False]

    dropping = _optional(job("whisper", config={"encoder_layerdrop": 0.5}).model())
    assert "model.encoder.layers" in dropping and "model.decoder.layers" not in dropping


def _train_part(job, prefix, save, stock=False):
    args, model = job.arguments(stock), job.model(stock)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(prefix))
    trainer = job.trainer(stock, model, args=args)
    trainer.train()
    trainer.save_model(save)
    return result_of(trainer, 1)


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize(
    ("prefix", "args"),
    [
        slow("", CHECKPOINTED),
        slow("", REENTRANT),
        slow("", {"gradient_accumulation_steps": 2}),
        slow("model.multi_modal_projector", {"max_steps": 2}),  # stock fails at a batch with no image at all
        slow("model.vision_tower", {"max_steps": 2}),
    ],
    ids=["checkpointed", "re-entrant", "accumulated", "projector only", "tower only"],
)
def test_ranks_with_and_without_images(job, on_layout, tmp_path, name, prefix, args):
    run = job("llava", **args)
    expected = _train_part(run, prefix, tmp_path / "stock", stock=True)
    for result in on_layout(name, _train_part, run, prefix, tmp_path / "ours", deadline=60):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_the_tower_is_still_sharded(job, on_layout, name):
    assert all(result.local_share < 0.55 for result in on_layout(name, train, job("llava")))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARING)
def test_ranks_that_drop_different_layers_end_with_the_same_weights(job, on_layout, name):
    first, second = on_layout(
        name, _train_with_own_seed, job("whisper", config={"encoder_layerdrop": 0.5}), deadline=60
    )
    assert first == second and len(first.norms) == 4


def _train_with_own_seed(job):
    trainer = job.trainer()
    torch.manual_seed(rank())
    trainer.train()
    return result_of(trainer, float("inf"))


def _two_layers():
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = _two_layers()

    def forward(self, values):
        return self.inner(values)


class Router(nn.Module):
    """Calls only the members that the batch's rows ask for."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.add_module(name, nn.ModuleList(Branch() for _ in range(3)))

    def forward(self, values, group):
        members = self.get_submodule(self.name)
        return values + sum(members[at](values) * (group == at)[:, None] for at in group.unique().tolist())


class Routed(nn.Module):
    def __init__(self, name, in_blocks):
        super().__init__()
        self.blocks = nn.ModuleList(Router(name) for _ in range(2)) if in_blocks else None
        self.router = None if in_blocks else Router(name)
        self.head = nn.Linear(5, 1)

    def forward(self, features, group, labels):
        for router in self.blocks or [self.router]:
            features = router(features, group)
        return {"loss": (self.head(features)[:, 0] - labels).square().mean()}


def _train_routed(job, name, in_blocks, save=None, stock=False):
    """Each half of a batch uses one member, and the third member rests in every step but the second."""
    args = job.but(train_sampling_strategy="sequential").arguments(stock)
    torch.manual_seed(0)
    groups = [group for group in (0, 1, 2, 0, 1, 1, 0, 1) for _ in range(3)]
    rows = [{"features": torch.randn(5), "group": group, "labels": float(at % 3)} for at, group in enumerate(groups)]
    trainer = job.trainer(stock, Routed(name, in_blocks), args=args, train_dataset=rows)
    try:
        trainer.train()
    except ValueError as error:
        return trainer.state.global_step, str(error)
    trainer.save_model(save)
    return result_of(trainer, 1)


@pytest.mark.parametrize(
    ("name", "members", "in_blocks"),
    [
        ("fsdp2", "heads", True),
        ("fsdp1", "experts", False),
        slow("fsdp1", "heads", True),
        slow("fsdp2", "experts", False),
        slow("ddp", "heads", False),
        slow("ddp", "experts", True),
    ],
)
def test_each_rank_uses_other_experts(job, on_layout, tmp_path, name, members, in_blocks):
    run = job("module")
    expected = _train_routed(run, members, in_blocks, tmp_path / "stock", stock=True)
    for result in on_layout(name, _train_routed, run, members, in_blocks, tmp_path / "ours", deadline=60):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.parametrize("name", ["fsdp2", slow("fsdp1"), slow("zero1"), slow("zero2"), slow("zero3")])
def test_paths_that_a_layout_cannot_follow_stop_every_rank_before_the_update(job, on_layout, name):
    for step, message in on_layout(name, _train_routed, job("module"), "heads", False, deadline=60):
        assert step == 0 and "'router.heads.0" in message and "'router.heads.1" in message and "DDP" in message


def _refusal(job):
    with pytest.raises(ValueError, match="different paths") as error:
        train(job)
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_tower_that_the_user_wraps_must_run_on_every_rank(job, on_layout, version):
    config = {"version": version, "transformer_layer_cls_to_wrap": ["CLIPEncoderLayer", "LlamaDecoderLayer"]}
    for message in on_layout(f"fsdp{version}", _refusal, job("llava", fsdp_config=config), deadline=60):
        assert "'model.vision_tower'" in message and "transformer_layer_cls_to_wrap" in message


@pytest.mark.slow
def test_a_frozen_tower_may_be_skipped_under_zero_2(job, on_layout):
    run = job("llava", lora={"target_modules": ".*language_model.*q_proj"})
    for result in on_layout("zero2", train, run, deadline=60):
        assert_same_run(result, oracle(run))


def _train_with_an_idle_weight(job, save=None, stock=False):
    args, model = job.arguments(stock), job.model(stock)
    model.idle, model.model.layers[0].idle = nn.Linear(2, 2), nn.Linear(2, 2)
    return train(job, stock, save=save, model=model, args=args)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SHARING, "tp", "2x2"])
def test_weights_that_no_rank_uses_do_not_decay(job, on_layout, tmp_path, name):
    run = job(weight_decay=5.0)
    _train_with_an_idle_weight(run, tmp_path / "stock", stock=True)
    on_layout(name, _train_with_an_idle_weight, run, tmp_path / "ours", deadline=90)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_deepspeed_stops_at_experts_inside_a_block(job, on_layout, name):
    for step, message in on_layout(name, _train_routed, job("module"), "experts", True, deadline=60):
        assert step == 0 and "'blocks.0.experts.1" in message and "FSDP2" in message


def _warnings_of_a_run_with_an_idle_weight(job):
    with messages() as said:
        _train_with_an_idle_weight(job)
    return [text for text in said if "got no gradient" in text]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_deepspeed_says_that_it_decays_unused_weights(job, on_layout, name):
    (warning,), _ = on_layout(name, _warnings_of_a_run_with_an_idle_weight, job())
    assert "idle.weight' and 3 more" in warning


def _train_calling_the_model_itself(job, save):
    class Direct(GaudiTrainer):
        def compute_loss(self, model, inputs, **keywords):
            return super().compute_loss(self.model, inputs, **keywords)

    return train(job, save=save, trainer_class=Direct)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARING)
def test_a_subclass_may_bypass_the_wrapper(job, on_layout, tmp_path, name):
    run = replace(job(), args={"gradient_accumulation_steps": 2})
    expected = oracle(run, save=tmp_path / "stock")
    for result in on_layout(name, _train_calling_the_model_itself, run, tmp_path / "ours"):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


class Unfreezes(hf.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.requires_grad_(True)


def _train_unfreezing(job, save, stock=False):
    args = job.but(max_grad_norm=0.0).arguments(stock)
    model = job.model(stock).to(args.device)
    model.model.layers[0].requires_grad_(False)
    optimizers = torch.optim.SGD(model.parameters(), lr=0.1), None
    return train(job, stock, save=save, model=model, args=args, callbacks=[Unfreezes()], optimizers=optimizers)


@pytest.mark.slow
def test_ddp_averages_weights_that_are_unfrozen_after_it_wrapped_the_model(job, on_layout, tmp_path):
    _train_unfreezing(job(), tmp_path / "stock", stock=True)
    on_layout("ddp", _train_unfreezing, job(), tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


def _warnings_of_batch_norms(job):
    args, model = job.arguments(), job.model()
    model.body.insert(1, nn.BatchNorm1d(7))
    with messages() as said:
        train(job, model=model, args=args)
    return [text for text in said if "batch norms" in text]


@pytest.mark.slow
def test_batch_norms_on_several_ranks_get_a_warning(job, on_layout):
    assert len(on_layout("ddp", _warnings_of_batch_norms, job("module"))[0]) == 1
    assert _warnings_of_batch_norms(job("module")) == []


def _train_in_two_stages(job, save, stock=False):
    args, model = job.but(max_steps=2).arguments(stock), job.model(stock)
    model.requires_grad_(False).model.multi_modal_projector.requires_grad_(True)
    train(job, stock, model=model, args=args)
    return train(job, stock, save=save, model=model.requires_grad_(True))


class OwnProjector(hf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.projector, self.separator = nn.Linear(48, 32), nn.Parameter(torch.ones(32))

    def forward(self, input_ids, attention_mask, labels, pixel_values=None, **keywords):
        embedded = self.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            patches = self.projector(pixel_values.reshape(-1, PATCHES, 48)) + self.separator
            embedded = embedded.masked_scatter((input_ids == IMAGE_TOKEN)[..., None], patches)
        return super().forward(inputs_embeds=embedded, attention_mask=attention_mask, labels=labels, **keywords)


def _train_own_projector(job, save, stock=False):
    args = job.but(activation_checkpointing=True).arguments(stock)
    torch.manual_seed(0)
    model = OwnProjector(hf.LlamaConfig(**DECODER | {"vocab_size": IMAGE_TOKEN + 1}))
    return train(job, stock, save=save, model=model, args=args)


def _train_dropping_every_layer(job, save, stock=False):
    args = job.arguments(stock)
    torch.manual_seed(0)
    sizes = {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (3,), "num_conv_pos_embedding_groups": 2}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = hf.Wav2Vec2Config(layerdrop=1.0, hidden_dropout=0.0, mask_time_prob=0.0, **sizes)
    rows = [{"input_values": torch.randn(40), "labels": at % 2} for at in range(24)]
    return train(
        job, stock, save=save, model=hf.Wav2Vec2ForSequenceClassification(config), args=args, train_dataset=rows
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("ddp", _train_in_two_stages),
        *((name, _train_own_projector) for name in SHARING),
        *((name, _train_dropping_every_layer) for name in SHARING),
    ],
)
def test_scripts_that_skip_weights_in_other_ways(job, on_layout, tmp_path, name, script):
    expected = script(job("llava"), tmp_path / "stock", stock=True)
    for result in on_layout(name, script, job("llava"), tmp_path / "ours", deadline=60):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.slow
def test_zero_1_needs_the_same_weights_only_over_a_whole_step(job, on_layout, tmp_path):
    """Each rank has images in one of the first step's two micro-batches."""
    run = job("llava", gradient_accumulation_steps=2, max_steps=1, weight_decay=0.0)
    oracle(run, save=tmp_path / "stock")
    on_layout("zero1", train, run, save=tmp_path / "ours", deadline=60)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")
