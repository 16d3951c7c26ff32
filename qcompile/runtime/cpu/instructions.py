"""The C structures that the native library takes: a layer, and the instructions of a planned step (native/step.h)."""

from ctypes import Array, Structure, c_bool, c_float, c_int, c_int64, c_void_p
from enum import IntEnum, auto

from torch import Tensor

BLOCK = 64  # slots in a page of the KV cache
HEADER_BYTES = 5 * BLOCK  # at the start of a page: `PageHeader` in native/cache.h
CHUNK_ROWS = 264  # the most tokens that run at a time


class Code(IntEnum):
    """What an instruction does to `count` pieces, `width` long, of each token's row. Its inputs are a, b and c."""

    LINEAR = 0  # `layer` on a, with the residual b
    EXPERTS = auto()  # `layer` on each piece of a, for the expert whose number b holds
    CONVOLVE = auto()  # the causal convolution `recurrence` of a
    SCAN = auto()  # the scan `recurrence`, whose five inputs are q, k, v, steps and beta
    TOP_KEYS = auto()  # the `KeyChoice` of native/indexer.h, for the queries a and weights b, in `heads`' cache
    CROSS_ATTEND = auto()  # the queries a over the fixed keys of `heads`
    ATTEND = auto()  # the queries a over the cache of `heads`, or over the keys in it that b has chosen
    APPEND = auto()  # the keys a and the values b to that cache
    TOKEN = auto()  # the token's id
    EMBED = auto()  # the row of `layer` whose number a holds
    LOOK_UP = auto()  # the token's row of the table a, by `index`
    COPY = auto()  # `count` triples in `runs`: to, from, length
    TRANSFORM = auto()  # `layer` on a
    ROPE = auto()  # a, with the cosines b and the sines c
    SOFTMAX = auto()
    TOP_K = auto()  # the largest of the `size` values in a, and then their places
    REDUCE = auto()  # the `size` values in a, combined by `function`
    DOT = auto()  # the `size` values in a, times each row of that length in b. Those lie `b.stride` apart
    PICK = auto()  # for each index in b, that one of the `size` runs of `depth` values in a
    SCATTER = auto()  # a, where the value at each of the `size` indices in b becomes `function` of it and of one in c
    POINTWISE = auto()  # `function` of a, b and c, whose values lie `stride` apart


class Function(IntEnum):
    """The functions of native/pointwise.h. Integers and booleans are floats too, and anything but 0 is true."""

    SILU = 1  # these four are `Activation`
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    TANH = auto()
    SIGMOID = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    ABS = auto()
    FLOOR = auto()
    ROUND = auto()  # ties to even
    ADD = auto()  # from here on they take two values
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    LESS_OR_EQUAL = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    SECOND = auto()
    WHERE = auto()  # b if a, and else c


class Index(IntEnum):
    """The inputs of a step after its tokens, in order. Each can index a table."""

    MASK = 0
    POSITION = auto()
    SLOT = auto()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Adapter(Structure):
    """`LowRank` in native/low_rank.h. With no `down`, the layer has none."""

    _fields_ = (*_fields(c_void_p, "down up firsts offsets"), *_fields(c_int, "spans blocks reach in_int8"))


class Layer(Structure):
    """A kernel with one layer's tensors: `Layer` in native/linear.h."""

    _fields_ = (
        *_fields(c_void_p, "kernel weight bias gain shift order short_order"),
        *_fields(c_int, "direct_rows block_rows chunk_spans experts fan"),
        ("adapter", Adapter),
    )


class Floats(Structure):
    """A view of a float32 tensor `[B, heads, L, width]`, whose last axis is contiguous."""

    _fields_ = (("data", c_void_p), *_fields(c_int64, "sequence_stride head_stride position_stride"))


class FixedKeys(Structure):
    """Keys and values that every query sees: `FixedKeys` in native/fixed_keys.h."""

    _fields_ = (("tables", c_void_p), *_fields(c_int, "type batch length"))


class Operand(Structure):
    """Pieces of a buffer's row that start at `offset` and lie `step` apart. A `buffer` of -1 is no operand."""

    _fields_ = _fields(c_int, "buffer offset step stride")


class Heads(Structure):
    _fields_ = (
        *_fields(c_int, "queries keys key_width value_width window chunk bits bias_count"),
        *_fields(c_float, "scale softcap"),
        ("offset", c_int64),
        *_fields(c_void_p, "sinks slopes biases"),
    )


class Recurrence(Structure):
    """A scan or a causal convolution, whose state is `[depth, width]` for each head, at `offset` in `StateLayout`.

    A scan's `weight` is its rates, `[heads, weight_rows, weight_columns]`, and a token's steps are sized likewise. A
    convolution's is `[depth + 1, width]`.
    """

    _fields_ = (
        *_fields(c_int, "heads groups depth width step_rows step_columns weight_rows weight_columns"),
        ("offset", c_int64),
        *_fields(c_void_p, "weight bias"),
    )


class Instruction(Structure):
    _fields_ = (
        *_fields(c_int, "code count width"),
        ("out", Operand),
        ("inputs", Operand * 5),
        *_fields(c_int, "function index size depth"),
        ("runs", c_void_p),
        ("layer", Layer),
        ("heads", Heads),
        ("recurrence", Recurrence),
    )


class Buffer(Structure):
    """A matrix of floats. With no `data` it holds activations, `stride` wide, and a session gives it memory.

    A `tall` buffer has a row for each new token. Other activations have rows only for the last position.
    """

    _fields_ = (("data", c_void_p), ("stride", c_int64), ("tall", c_bool))


class NativePlan(Structure):
    """All that native code needs to run a step, in this process or in a package: `Plan` in native/step.h."""

    _fields_ = (
        *_fields(c_void_p, "instructions buffers"),
        *_fields(c_int, "instruction_count buffer_count"),
        ("tail", c_int),  # the first instruction that only the last position needs
        ("logits", c_int),  # the number of their buffer
        ("cache_type", c_int),
        ("ring_pages", c_int),  # that attention in a window or a chunk takes in turn, in a package
        *_fields(c_int64, "page_bytes window_bytes"),  # of a page, for the other layers and for those
        ("state_bytes", c_int64),  # of one sequence's recurrences
        *_fields(c_int64, "embedding_rows vocabulary"),  # how many tokens can go in, and how many logits come out
        *_fields(c_int64, "first_position end_position"),  # the range that the tables have rows for
    )
    tables: list[Tensor]
    held: list[Tensor | Array]  # all else that it points to, directly or not
