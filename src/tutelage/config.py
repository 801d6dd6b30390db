"""The shape of a model. One Transformer serves every family: a family only chooses these values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid"]


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's RoPE scaling, which divides low frequencies by `factor` and keeps high ones."""

    factor: float
    original_max_seq_len: int
    low_freq_factor: float  # a frequency with fewer cycles than this in the original length is scaled in full
    high_freq_factor: float  # one with more is not scaled at all


@dataclass(frozen=True)
class YarnScaling:
    """YaRN (Peng et al., 2023): like `Llama3Scaling`, but the ramp is linear in the dimension's index."""

    factor: float
    original_max_seq_len: int
    beta_slow: float
    beta_fast: float
    amplitude: float  # multiplies the sines and cosines; attention_factor in transformers
    truncate: bool = True  # the ramp starts and ends at whole dimensions


@dataclass(frozen=True)
class FactorScaling:
    """Divides each RoPE frequency by its own factor. An infinite factor leaves that pair unrotated."""

    factors: tuple[float, ...]


@dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE (Ding et al., 2024): past the original length, all of a sequence's tokens use the `long` factors."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_max_seq_len: int
    amplitude: float


Scaling = Llama3Scaling | YarnScaling | FactorScaling | LongRopeScaling


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature tuning: queries are multiplied by 1 + rate * log(1 + position // period)."""

    rate: float = 0.0
    period: int = 1


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embedding, RoPE (Su et al., 2021), of this many dimensions."""

    dim: int
    theta: float = 10_000.0
    scaling: Scaling | None = None
    growth: QueryScaling = QueryScaling()


@dataclass(frozen=True)
class AttentionConfig:
    """Multi-head attention, or grouped-query attention when `kv_heads < heads`."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig | None = None  # rotates a head's first dimensions, or all of them
    window: int | None = None  # sliding window: how many tokens a token attends to, itself included
    qk_norm: Literal["each_head", "all_heads"] | None = None  # what one norm of a token's queries or keys spans
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = None  # multiplies the scores, if not 1 / sqrt(head_dim)
    query_rope: RopeConfig | None = None  # the queries' RoPE, if it differs from the keys'
    gated: bool = False  # the Q matrix also gives a sigmoid gate for each head's output
    v_norm: bool = False
    k_eq_v: bool = False  # the K matrix also gives the values
    source: int | None = None  # KV sharing: the earlier layer whose keys and values this one reads

    @property
    def cached(self) -> tuple[int, int, int]:
        """The KV cache's shape for one token: (heads, key size, value size)."""
        return self.kv_heads if self.source is None else 0, self.head_dim, self.head_dim


@dataclass(frozen=True)
class MLAConfig:
    """Multi-head latent attention (MLA). A key is `key_dim` dimensions made from the latent, then those with RoPE."""

    heads: int
    rank: int  # the size of the KV latent
    q_lora_rank: int | None
    key_dim: int
    value_dim: int
    rope: RopeConfig
    scale: float
    interleaved: bool = True  # RoPE pairs neighbouring dimensions, not the two halves
    bias: bool = False
    window = source = query_rope = None

    @property
    def cached(self) -> tuple[int, int, int]:
        return 1, self.rank + self.rope.dim, 0


class RecurrentConfig(ABC):
    """A mixer with no KV cache. A sequence keeps a causal convolution's last inputs, and may keep state matrices."""

    conv_kernel_size: int  # how many tokens the convolution spans
    rope = window = source = query_rope = None
    cached = 0, 0, 0

    @property
    @abstractmethod
    def conv_channels(self) -> int: ...

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, int, int]:
        """(heads, key size, value size)."""


@dataclass(frozen=True)
class ShortConvConfig(RecurrentConfig):
    """LFM2's gated short convolution."""

    channels: int
    conv_kernel_size: int

    @property
    def conv_channels(self) -> int:
        return self.channels

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return 0, 0, 0


@dataclass(frozen=True)
class Mamba2Config(RecurrentConfig):
    """Mamba-2 with one group: all heads share B and C."""

    heads: int
    state_dim: int
    head_dim: int
    conv_kernel_size: int

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * self.state_dim

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.state_dim, self.head_dim


@dataclass(frozen=True)
class GatedDeltaNetConfig(RecurrentConfig):
    """Gated DeltaNet. Neighbouring heads share queries and keys when `key_heads < heads`."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def widths(self) -> list[int]:
        """The sizes of Q, K and V over all heads."""
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]

    @property
    def conv_channels(self) -> int:
        return sum(self.widths)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_dim, self.value_dim


MixerConfig = AttentionConfig | MLAConfig | RecurrentConfig


@dataclass(frozen=True)
class MLPConfig:
    intermediate_size: int
    activation: Activation
    gated: bool
    bias: bool = False


@dataclass(frozen=True)
class MoEConfig:
    """Mixture of experts. A token takes the `shared` MLP, and `active` experts of its `active_groups` best groups."""

    experts: int
    active: int
    expert: MLPConfig
    shared: MLPConfig | None
    groups: int = 1
    active_groups: int = 1
    normalised: bool = True  # a token's routing weights are rescaled to sum to `scale`
    scale: float = 1.0
    softmax: bool = False  # scores are a softmax, with no bias to balance the experts; otherwise sigmoids


@dataclass(frozen=True)
class LayerConfig:
    """A mixer, which moves information between tokens, and then an MLP on each token."""

    mixer: MixerConfig
    mlp: MLPConfig | MoEConfig


@dataclass(frozen=True)
class ModelConfig:
    """Each layer has its own entry, and nothing may assume that two are alike."""

    vocab_size: int
    hidden_size: int
    max_seq_len: int
    layers: tuple[LayerConfig, ...]
    positions: Literal["learned"] | None = None  # absolute position embeddings; RoPE is set for each layer
    norm: Literal["layer", "rms"] = "rms"
    norm_eps: float = 1e-5
    tied: bool = False  # the head is the embedding
    scalar: bool = False  # a reward model: the head gives one score, not logits
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each sublayer's output
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    input_norms: bool = True  # each sublayer starts with a norm (pre-norm)
    output_norms: bool = False  # each sublayer ends with a norm, before its output joins the residual stream
    layer_scales: bool = False  # each layer ends by multiplying the residual stream by a stored scalar
    per_layer_size: int = 0  # the size of Gemma 4's per-layer embeddings

    @property
    def attentions(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def recurrent(self) -> list[RecurrentConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, RecurrentConfig)]

    @property
    def moes(self) -> list[MoEConfig]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoEConfig)]

    @property
    def ropes(self) -> list[RopeConfig]:
        mixers = [layer.mixer for layer in self.layers]
        return list(dict.fromkeys(rope for mixer in mixers for rope in (mixer.rope, mixer.query_rope) if rope))

    @property
    def long_rope_after(self) -> int | None:
        """Under LongRoPE, the length past which a whole sequence switches to the long factors."""
        scalings = (rope.scaling for rope in self.ropes)
        return next((each.original_max_seq_len for each in scalings if isinstance(each, LongRopeScaling)), None)

    @property
    def kv_source_layers(self) -> set[int]:
        """The layers whose keys and values others read."""
        return {layer.mixer.source for layer in self.layers if layer.mixer.source is not None}
