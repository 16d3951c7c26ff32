"""Every op, dtype and word that a graph may name. A name in a file is only ever a key into these tables.

Entries may be added but never removed, since saved artifacts depend on them.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import torch

from qcompile.formats.artifact.records import Malformed, shown
from qcompile.ir.ops import aten, qc
from qcompile.system.torch_private import OpOverload, has_dispatch_kernel, schema_of

T = TypeVar("T")

# ATen ops that compute their result from their arguments, or draw it at random, and do nothing else. Overloads that
# write are left out below.
_ATEN = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh ceil clamp clamp_max clamp_min clip complex conj conj_physical copysign cos cosh deg2rad digamma
    div divide erf erfc erfinv exp exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp heaviside
    hypot i0 imag ldexp lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logit maximum minimum mul multiply
    nan_to_num neg negative polar positive pow rad2deg real reciprocal remainder resolve_conj resolve_neg round rsqrt
    rsub sgn sigmoid sign signbit sin sinc sinh special_erf special_erfc special_expit special_expm1 special_log1p
    special_logit special_ndtr sqrt square sub subtract tan tanh true_divide trunc xlogy

    __and__ __lshift__ __or__ __rshift__ __xor__ bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor eq ge greater greater_equal gt isclose isfinite isin isinf isnan isneginf isposinf
    le less less_equal logical_and logical_not logical_or logical_xor lt masked_fill ne not_equal where

    _log_softmax _prelu_kernel _safe_softmax _softmax alpha_dropout celu dropout elu feature_alpha_dropout
    feature_dropout gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish prelu
    relu relu6 rrelu selu silu softmax softplus softshrink threshold

    _native_batch_norm_legit_no_training _weight_norm batch_norm group_norm instance_norm layer_norm native_group_norm
    native_layer_norm renorm rms_norm

    _grouped_mm _native_multi_head_attention _transformer_encoder_layer_fwd addbmm addmm addmv addr baddbmm bilinear
    bmm cdist cosine_similarity cross dot einsum gru gru_cell inner inverse kron linalg_cholesky linalg_cross
    linalg_det linalg_inv linalg_matmul linalg_matrix_exp linalg_solve linalg_solve_triangular linalg_vecdot linear
    lstm lstm_cell matmul mm mv outer pairwise_distance rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention tensordot

    _adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d avg_pool3d
    channel_shuffle col2im constant_pad_nd conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution grid_sampler im2col max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d
    max_pool3d_with_indices pad pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d

    fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_irfft fft_irfft2 fft_irfftn
    fft_rfft fft_rfft2 fft_rfftn hamming_window hann_window istft stft

    all amax amin aminmax any argmax argmin argsort bincount bucketize count_nonzero cummax cummin cumprod cumsum diff
    histc kthvalue linalg_matrix_norm linalg_norm linalg_vector_norm logcumsumexp logsumexp max mean median min nanmean
    nansum norm prod searchsorted sort std std_mean sum topk trace var var_mean
    _unique2 unique_consecutive unique_dim

    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss huber_loss kl_div l1_loss mse_loss
    nll_loss_nd smooth_l1_loss

    _to_copy _unsafe_view alias as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk clone
    contiguous copy detach diagonal expand expand_as flatten lift_fresh_copy mT movedim moveaxis narrow numpy_T permute
    ravel reshape reshape_as select slice split split_with_sizes squeeze swapaxes swapdims t tensor_split to transpose
    type_as unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze view view_as view_as_complex view_as_real

    as_strided_scatter block_diag cat column_stack concat concatenate diag diag_embed diagonal_scatter dstack embedding
    embedding_bag flip fliplr flipud gather hstack index index_add index_copy index_fill index_put index_select
    masked_scatter masked_select meshgrid nonzero nonzero_numpy one_hot repeat repeat_interleave roll rot90 scatter
    scatter_add scatter_reduce select_scatter slice_scatter stack take take_along_dim tile tril triu vstack

    arange empty empty_like eye fill full full_like linspace logspace new_empty new_full new_ones new_zeros ones
    ones_like scalar_tensor tril_indices triu_indices zero zeros zeros_like

    bernoulli exponential multinomial native_dropout normal normal_functional poisson rand rand_like randint
    randint_like randn randn_like randperm uniform

    _is_all_true _is_any_true
    _assert_async _assert_scalar _local_scalar_dense item sym_numel sym_size sym_storage_offset sym_stride
"""
_QCOMPILE = """
    activation attention causal_conv embedding experts float_experts grouped_mm hadamard linear norm permute_channels
    patches rope round_activations round_cache scan top_keys
"""
_PACKETS = {"aten": (aten, frozenset(_ATEN.split())), "qcompile": (qc, frozenset(_QCOMPILE.split()))}

_UNARY = {"neg": operator.neg, "pos": operator.pos, "abs": operator.abs, "not": operator.not_, "round": round}
_UNARY |= {"ceil": math.ceil, "floor": math.floor, "trunc": math.trunc, "sqrt": torch.sym_sqrt}
_UNARY |= {"int": torch.sym_int, "float": torch.sym_float, "is_false": torch.sym_not}
_BINARY = {name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}
_BINARY |= {name: getattr(operator, name) for name in ("lshift", "rshift", "eq", "ne", "lt", "le", "gt", "ge")}
_BINARY |= {"and": operator.and_, "or": operator.or_, "min": torch.sym_min, "max": torch.sym_max}

ARITHMETIC: dict[str, tuple[Any, int]] = {
    f"scalar.{name}": (function, arity)
    for arity, functions in ((1, _UNARY), (2, _BINARY), (3, {"if": torch.sym_ite}))
    for name, function in functions.items()
}
"""Functions of sizes and other plain numbers, each with how many it takes."""

_ARITHMETIC_NAMES = {function: name for name, (function, _) in ARITHMETIC.items()}

_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32"
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in (*_DTYPES.split(), "float64", "complex64", "complex128")
}
LAYOUTS = {"strided": torch.strided}
MEMORY_FORMATS = {
    "contiguous": torch.contiguous_format,
    "preserve": torch.preserve_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}
NON_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}

_WORDS = """
    none tanh  silu gelu gelu_tanh relu  floor trunc  same valid  constant reflect replicate circular  ij xy  left right
    add multiply sum prod mean amax amin  forward backward ortho  fro nuc
"""
WORDS = frozenset(_WORDS.split())
"""The strings that ops take as modes."""


def lookup(table: Mapping[str, T], name: object, what: str) -> T:
    if not isinstance(name, str) or name not in table:
        raise Malformed(f"the {what} {shown(name)} is not one that the format knows")
    return table[name]


def name_in(table: Mapping[str, T], value: T) -> str:
    """The inverse of `lookup`."""
    for name, entry in table.items():
        if entry == value:
            return name
    raise Malformed(f"the format has no name for {value}")


@cache
def op_named(name: str) -> OpOverload:
    """Look up the op `namespace.name.overload`."""
    namespace, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    library, known = _PACKETS.get(namespace, (None, frozenset()))
    if base in known and hasattr(library, base) and overload in (packet := getattr(library, base)).overloads():
        op = getattr(packet, overload)
        # TorchScript's builtins on lists and strings share these names, and are not dispatched.
        if not schema_of(op).is_mutable and has_dispatch_kernel(op.name()):
            return op
    raise Malformed(f"the op {shown(name)} is not one that the format knows")


def name_of(target: Callable[..., Any]) -> str:
    """The name in a file of an op or a function of sizes."""
    if target in _ARITHMETIC_NAMES:
        return _ARITHMETIC_NAMES[target]
    return str(op_named(str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", "?")))
