"""The shape of a model. A family such as Llama or GPT-2 is a choice of these values, never a class."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid"]


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the rotary frequencies that turn fewer than `high_turns` times over the original context."""

    factor: float
    original_context: int
    low_turns: float
    high_turns: float


@dataclass(frozen=True)
class YarnScaling:
    """YaRN (Peng et al., 2023): as `Llama3Scaling`, with a ramp over dimensions and a larger amplitude."""

    factor: float
    original_context: int
    low_turns: float
    high_turns: float
    amplitude: float
    whole_dimensions: bool = True


@dataclass(frozen=True)
class FactorScaling:
    """Slows each frequency by a factor of its own. An infinite one stops it."""

    factors: tuple[float, ...]


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE (Ding et al., 2024): a sequence that outgrows the original context has `long` factors all along."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int
    amplitude: float


Scaling = Llama3Scaling | YarnScaling | FactorScaling | LongScaling


@dataclass(frozen=True)
class Growth:
    """Multiplies by 1 + rate * log(1 + position // period), which keeps attention sharp in a long text."""

    rate: float = 0.0
    period: int = 1


@dataclass(frozen=True)
class Waves:
    """The sines and cosines of a position, `width / 2` of each: rotary and sinusoidal positions are made of them."""

    width: int
    theta: float = 10_000.0
    scaling: Scaling | None = None
    growth: Growth = Growth()


@dataclass(frozen=True)
class AttentionConfig:
    """Multi-head attention, or grouped-query attention when `kv_heads < heads`."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Waves | None = None  # of a head's first numbers, if it is narrower than the head
    window: int | None = None  # how many tokens a token sees, itself included
    qk_norm: Literal["each_head", "all_heads"] | None = None  # what one norm of a token's queries or keys spans
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    query_rotary: Waves | None = None  # if it differs from the keys'
    gated: bool = False  # each head's query is followed by a gate for its output
    v_norm: bool = False
    values_from_keys: bool = False  # one matrix makes both
    source: int | None = None  # the layer whose keys and values this one reads, having none of its own

    @property
    def cached(self) -> tuple[int, int, int]:
        """What is stored of a token: the number of heads, and the widths of each one's key and value."""
        return self.kv_heads if self.source is None else 0, self.head_dim, self.head_dim


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. A head's key has `key_dim` numbers from the latent, and then the rotary ones."""

    heads: int
    rank: int  # of the latent
    query_rank: int | None
    key_dim: int
    value_dim: int
    rotary: Waves
    scale: float
    interleaved: bool = True  # whether the rotary pairs are neighbours
    bias: bool = False
    window = source = query_rotary = None

    @property
    def cached(self) -> tuple[int, int, int]:
        return 1, self.rank + self.rotary.width, 0


@dataclass(frozen=True)
class DeltaConfig:
    """Gated DeltaNet. It stores nothing of a token: a sequence has a matrix [key_dim, value_dim] for each head."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the tokens that its convolution reads
    rotary = window = source = query_rotary = None
    cached = 0, 0, 0

    @property
    def widths(self) -> list[int]:
        """Of all its queries, all its keys and all its values."""
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]


MixerConfig = AttentionConfig | LatentConfig | DeltaConfig


@dataclass(frozen=True)
class FeedForwardConfig:
    width: int
    activation: Activation
    gated: bool
    bias: bool = False


@dataclass(frozen=True)
class MixtureConfig:
    """Each token goes through the `shared` MLP, and through `active` experts from its `active_groups` best groups."""

    experts: int
    active: int
    expert: FeedForwardConfig
    shared: FeedForwardConfig | None
    groups: int = 1
    active_groups: int = 1
    normalised: bool = True  # whether a token's weights are made to add up to `scale`
    scale: float = 1.0
    softmax: bool = False  # scores are a softmax, with no bias to balance the experts; otherwise sigmoids


@dataclass(frozen=True)
class LayerConfig:
    """A mixer, which moves information between tokens, and then an MLP on each token."""

    mixer: MixerConfig
    mlp: FeedForwardConfig | MixtureConfig


@dataclass(frozen=True)
class ModelConfig:
    """Each layer has its own entry, and nothing may assume that two are alike."""

    vocab_size: int
    width: int
    context: int
    layers: tuple[LayerConfig, ...]
    positions: Literal["learned"] | None = None  # a table that is added to the embedding; rotary ones are a layer's
    norm: Literal["layer", "rms"] = "rms"
    norm_eps: float = 1e-5
    tied: bool = False  # the head is the embedding
    scalar: bool = False  # the head gives one number, as a reward model's does, and no logits
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each sublayer's output
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    input_norms: bool = True  # each sublayer starts with a norm (pre-norm)
    output_norms: bool = False  # each sublayer ends with a norm, before its output joins the residual stream
    layer_scales: bool = False  # a layer ends by multiplying the stream by a stored number
    per_layer_width: int = 0  # of the embedding that a token has for each layer

    @property
    def attentions(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def moes(self) -> list[MixtureConfig]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MixtureConfig)]

    @property
    def rotaries(self) -> list[Waves]:
        mixers = [layer.mixer for layer in self.layers]
        return list(dict.fromkeys(waves for mixer in mixers for waves in (mixer.rotary, mixer.query_rotary) if waves))

    @property
    def long_after(self) -> int | None:
        """The length past which a whole sequence has other rotary positions."""
        scalings = (rotary.scaling for rotary in self.rotaries)
        return next((each.original_context for each in scalings if isinstance(each, LongScaling)), None)

    @property
    def lenders(self) -> set[int]:
        """The layers whose keys and values others read."""
        return {layer.mixer.source for layer in self.layers if layer.mixer.source is not None}
