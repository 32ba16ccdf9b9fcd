import torch

from .base import TransformerEngineBaseModule, forward_dtype, from_fp8, rounded, rounded_gradient, to_fp8
from .fp8 import settings


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inp, weight, bias, scales, limit, ticket, dtype, casts, minimize_memory):
        with torch.autocast("hpu", enabled=False):
            output = rounded(inp, scales[0], dtype, limit) @ from_fp8(casts[0], scales[1]).T
        ctx.minimize_memory = minimize_memory
        kept_weight = weight if minimize_memory else casts[1]
        kept_input = to_fp8(inp, scales[2]) if weight.requires_grad else None
        ctx.save_for_backward(kept_input, kept_weight, scales, ticket)
        return (output if bias is None else output + bias).to(inp.dtype)

    @staticmethod
    def backward(ctx, gradient):
        inp, weight, scales, ticket = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        fp8_rows = rounded_gradient(rows, ticket, "te.Linear.backward")
        for_input = for_weight = None
        with torch.autocast("hpu", enabled=False):
            if ctx.needs_input_grad[0]:
                weight = to_fp8(weight, scales[3]) if ctx.minimize_memory else weight
                for_input = (fp8_rows @ from_fp8(weight, scales[3])).to(gradient.dtype)
                for_input = for_input.reshape(*gradient.shape[:-1], -1)
            if ctx.needs_input_grad[1]:
                for_weight = (fp8_rows.T @ from_fp8(inp, scales[2]).reshape(len(rows), -1)).to(gradient.dtype)
        for_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return for_input, for_weight, for_bias, None, None, None, None, None, None


class Linear(TransformerEngineBaseModule):
    def __init__(
        self,
        in_features,
        out_features,
        sequence_parallel=False,
        tp_group=None,
        tp_size=1,
        get_rng_state_tracker=None,
        init_method=None,
        bias=True,
        return_bias=False,
        params_dtype=None,
        parallel_mode=None,
        skip_weight_param_allocation=False,
        device="hpu",
        minimize_memory=False,
    ):
        super().__init__()
        if sequence_parallel or tp_group or tp_size != 1 or get_rng_state_tracker or parallel_mode or return_bias:
            raise NotImplementedError("Tensor parallelism, sequence parallelism and return_bias are not simulated.")
        self.in_features, self.out_features = in_features, out_features
        self.use_bias, self.minimize_memory = bias, minimize_memory
        if not skip_weight_param_allocation:
            self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, dtype=params_dtype, device=device))
            (init_method or (lambda weight: torch.nn.init.normal_(weight, std=0.023)))(self.weight)
            self.bias = torch.nn.Parameter(self.weight.new_zeros(out_features)) if bias else self.weight.new_empty(0)

    def forward(self, inp, weight=None, bias=None, is_first_microbatch=None):
        weight = self.weight if weight is None else weight
        bias = (self.bias if bias is None else bias) if self.use_bias else None
        assert inp.device.type == "hpu" and weight.device.type == "hpu", "The input and the weight must be on hpu"
        assert inp.shape[-1] == weight.shape[-1], "The input's last dimension does not fit the weight"
        if torch.is_autocast_enabled("hpu"):
            inp = inp.to(torch.get_autocast_dtype("hpu"))
            bias = None if bias is None else bias.to(inp.dtype)
        else:
            assert inp.dtype == weight.dtype, f"Without autocast, dtypes must match: {inp.dtype} and {weight.dtype}"
        if not settings.enabled:
            return torch.nn.functional.linear(inp, weight, bias)
        scales, limit, ticket = self.begin_forward(
            [inp, weight], "te.Linear", minimize_memory=self.minimize_memory, is_first_microbatch=is_first_microbatch
        )
        casts = torch.ops.hpusim.te_weight(ticket, weight.detach(), scales, limit, is_first_microbatch)
        return _Fp8Linear.apply(inp, weight, bias, scales, limit, ticket, forward_dtype(), casts, self.minimize_memory)
