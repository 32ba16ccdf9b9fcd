"""Loads the C++ half and tells it which ops to take over."""

import contextlib
import ctypes
import os
from pathlib import Path

from . import build

# Gaudi's lists, from hpu_ops/autocast_helpers.h of the bridge. Unlike CUDA's, they lower `mul` and widen `embedding`.
LOWER = """addbmm addmm baddbmm batch_norm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    dot dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear log_softmax matmul mean mm mul mv
    scaled_dot_product_attention softmax"""
FP32 = """acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp expm1
    hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh
    smooth_l1_loss soft_margin_loss softplus tan topk triplet_margin_loss true_divide"""
PROMOTE = "add addcdiv addcmul cat div exp mul pow stack sub"  # unless one of the lists above has the op
NORMS = "batch_norm group_norm instance_norm layer_norm"  # only their first argument is lowered

_library = None


def autoload():
    """Runs at the end of `import torch`."""
    import habana_frameworks.torch  # noqa: F401


def load():
    global _library
    import torch  # may come back here through `autoload`

    if _library is None:
        path = str(build.library())
        torch.ops.load_library(path)
        if torch._C._get_accelerator().type != "hpu":  # torch keeps the answer to its first accelerator query
            raise RuntimeError(
                "The simulated HPU was loaded too late: put its folder on sys.path before `import torch`."
            )
        _library = ctypes.CDLL(path)
        ops = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
        _choose_attention_like_the_cpu(torch)
        _count_integers(torch)
        _claim_cpu_kernels(torch._C, ops)
        _register_autocast(torch._C, ops)
    return _library


def _choose_attention_like_the_cpu(torch):
    """The CPU's choice depends on whether the mask needs a gradient, which the fallback's aliases do not show."""

    def choose(*arguments, **options):
        def twin(value):
            if not isinstance(value, torch.Tensor):
                return value
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, requires_grad=value.requires_grad
            )

        return torch._fused_sdp_choice(*map(twin, arguments), **options)

    torch.library.impl("aten::_fused_sdp_choice", "hpu", choose)


def _count_integers(torch):
    """transformers gives `histc` integers on every device but the CPU, whose kernel takes none."""

    def histc(values, bins=100, min=0, max=0):
        counts = torch.empty(bins, device=values.device)
        return torch.histc(values.float(), bins, min, max, out=counts).to(values.dtype)

    torch.library.impl("aten::histc", "hpu", histc)


def _claim_cpu_kernels(dispatcher, ops):
    """A composite kernel outranks a backend fallback, and would give other numerics than the CPU's own kernel."""
    has_kernel = dispatcher._dispatch_has_kernel_for_dispatch_key
    for op in ops:
        wanted = has_kernel(op, "CPU") or op in ("aten::convolution", "aten::convolution_backward")
        if wanted and not has_kernel(op, "HPU"):
            _library.sim_route(op.encode())


def _op_list(variable, default):
    return (Path(os.environ[variable]).read_text() if variable in os.environ else default).split()


def _register_autocast(dispatcher, ops):
    policies = dict.fromkeys(PROMOTE.split(), b"promote")
    policies |= dict.fromkeys(_op_list("PT_HPU_AUTOCAST_FP32_OPS_LIST", FP32), b"fp32")
    for name in _op_list("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", LOWER):
        policies[name] = b"lower_first" if name in NORMS.split() else b"lower"
    for op in ops:
        name, _, overload = op.removeprefix("aten::").partition(".")
        if name not in policies or not dispatcher._dispatch_has_kernel(op):
            continue
        if not dispatcher._get_schema(f"aten::{name}", overload).is_mutable:
            _library.sim_autocast(op.encode(), policies[name])


def set_memory_limit(size):
    """Allocations that would take the card's memory in use above `size` bytes raise OutOfMemoryError."""
    load().sim_limit(ctypes.c_int64(size))


def memory_limit():
    read = load().sim_read_limit
    read.restype = ctypes.c_int64
    return read()


def launches():
    """How many ops and compiled graphs the card has been given so far. Views and allocations launch nothing."""
    return ctypes.c_int64.in_dll(load(), "sim_launches").value


@contextlib.contextmanager
def one_launch():
    """Whatever runs inside counts as a single launch."""
    before = launches()
    try:
        yield
    finally:
        ctypes.c_int64.in_dll(load(), "sim_launches").value = before + 1
