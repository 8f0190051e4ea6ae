"""The parts that families share, claimed under their usual names."""

from collections.abc import Sequence

from leadout.backends.interface import AttentionSettings, Rotary
from leadout.checkpoints.catalog import Catalog
from leadout.checkpoints.config import MAX_LAYERS, Config
from leadout.checkpoints.stored import StoredMatrix
from leadout.models.layout import (
    AttentionLayout,
    ExpertsLayout,
    LayerLayout,
    MixerLayout,
    MlpLayout,
    ModelLayout,
    NormLayout,
)
from leadout.models.rotary import flat_rotary

MAX_HEAD_DIM = 4096


class Parts:
    def __init__(self, config: Config, catalog: Catalog, root: str = "model.") -> None:
        config.expect("hidden_act", "silu")
        self.config = config
        self.catalog = catalog
        self.hidden_size = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.head_dim = config.count("head_dim", self.hidden_size // self.heads, most=MAX_HEAD_DIM)
        count = config.count("num_hidden_layers", most=MAX_LAYERS)
        # What the norms add to their stored weights.
        self.norm_offset = 0.0
        self.layer_names = [f"{root}layers.{index}" for index in range(count)]

    def windows(self, default: Sequence[bool] | None = None) -> list[int | None]:
        """Each layer's window. `default` says which layers slide if `layer_types` is absent."""
        names = ("full_attention", "sliding_attention")
        slides = default or [False] * len(self.layer_names)
        kinds = self.config.per_layer("layer_types", [names[slide] for slide in slides])
        if unknown := set(kinds) - set(names):
            raise self.config.fault(f"the layer type {min(unknown)!r} is not supported")
        return [self.config.count("sliding_window") if kind == names[1] else None for kind in kinds]

    def settings(
        self, window: int | None = None, rotary: Rotary | None = None
    ) -> AttentionSettings:
        return AttentionSettings(
            head_dim=self.head_dim,
            rotary=rotary or flat_rotary(self.config, self.head_dim),
            score_scale=self.head_dim**-0.5,
            window=window,
        )

    def norm(self, module: str, width: int | None = None) -> NormLayout:
        weight = self.catalog.tensor(f"{module}.weight", width or self.hidden_size)
        return NormLayout(weight, self.config.number("rms_norm_eps", 1e-6), self.norm_offset)

    def attention(
        self,
        layer: str,
        settings: AttentionSettings,
        *,
        heads: int | None = None,
        head_norms: bool = False,
        gated: bool = False,
        query_holds_gates: bool = False,
    ) -> AttentionLayout:
        catalog, module, hidden = self.catalog, f"{layer}.self_attn", self.hidden_size
        heads = self.heads if heads is None else heads
        kv_heads = self.config.count("num_key_value_heads", self.heads)
        if heads < 1 or heads % kv_heads:
            raise self.config.fault(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
        width, kv_width = heads * self.head_dim, kv_heads * self.head_dim
        queries = 2 * width if query_holds_gates else width
        if catalog.has_matrix(f"{module}.qkv_proj"):
            fused = catalog.matrix(f"{module}.qkv_proj", queries + 2 * kv_width, hidden)
            query, key = fused.rows(0, queries), fused.rows(queries, queries + kv_width)
            value = fused.rows(queries + kv_width, queries + 2 * kv_width)
        else:
            query = catalog.matrix(f"{module}.q_proj", queries, hidden)
            key = catalog.matrix(f"{module}.k_proj", kv_width, hidden)
            value = catalog.matrix(f"{module}.v_proj", kv_width, hidden)
        # ModelOpt keeps the cache's scales under the projections.
        names = (f"{module}.k_scale", f"{module}.v_scale")
        if not any(name in catalog for name in names):
            names = (f"{module}.k_proj.k_scale", f"{module}.v_proj.v_scale")
        scaled = any(name in catalog for name in names)
        catalog.discard(f"{module}.rotary_emb.inv_freq")
        return AttentionLayout(
            settings=settings,
            input_norm=self.norm(f"{layer}.input_layernorm"),
            query=query,
            key=key,
            value=value,
            output=catalog.matrix(f"{module}.o_proj", hidden, width),
            query_norm=self.norm(f"{module}.q_norm", self.head_dim) if head_norms else None,
            key_norm=self.norm(f"{module}.k_norm", self.head_dim) if head_norms else None,
            gate=self._gate(f"{module}.g_proj", heads, width) if gated else None,
            cache_scales=(catalog.tensor(names[0]), catalog.tensor(names[1])) if scaled else None,
            query_holds_gates=query_holds_gates,
        )

    def _gate(self, module: str, heads: int, width: int) -> StoredMatrix:
        # Engines disagree on what `gating: true` means, so the tensor decides.
        per_channel = self.catalog.has_matrix(module) and self.catalog.outputs(module) == width
        return self.catalog.matrix(module, width if per_channel else heads, self.hidden_size)

    def mlp(self, module: str, width_key: str = "intermediate_size") -> MlpLayout:
        width = self.config.count(width_key)
        return MlpLayout(
            self.catalog.matrix(f"{module}.gate_proj", width, self.hidden_size),
            self.catalog.matrix(f"{module}.up_proj", width, self.hidden_size),
            self.catalog.matrix(f"{module}.down_proj", self.hidden_size, width),
        )

    def experts(self, module: str, count: int, width_key: str) -> list[MlpLayout]:
        """One by one, or stacked."""
        catalog, hidden, stack = self.catalog, self.hidden_size, f"{module}.switch_mlp"
        if not catalog.has_matrix(f"{stack}.down_proj"):
            return [self.mlp(f"{module}.experts.{e}", width_key) for e in range(count)]
        width = self.config.count(width_key)
        down = catalog.matrix(f"{stack}.down_proj", count, hidden, width)
        if catalog.has_matrix(f"{stack}.gate_up_proj"):
            return unstacked(
                catalog.matrix(f"{stack}.gate_up_proj", count, 2 * width, hidden), down, count
            )
        gate, up = (
            catalog.matrix(f"{stack}.{name}_proj", count, width, hidden) for name in ("gate", "up")
        )
        return list(map(MlpLayout, *(_pieces(each, count) for each in (gate, up, down))))

    def top_k(self, experts: int) -> int:
        return self.config.count("num_experts_per_tok", most=experts)

    def layer(
        self,
        name: str,
        mixer: MixerLayout,
        *,
        experts: ExpertsLayout | None = None,
        shared: MlpLayout | None = None,
    ) -> LayerLayout:
        """Without experts, it has the usual dense MLP."""
        norm = self.norm(f"{name}.post_attention_layernorm")
        return LayerLayout(mixer, norm, experts, shared if experts else self.mlp(f"{name}.mlp"))

    def model(self, layers: Sequence[LayerLayout]) -> ModelLayout:
        shape = self.config.count("vocab_size"), self.hidden_size
        embedding = self.catalog.embedding("model.embed_tokens", *shape)
        tied = self.config.flag("tie_word_embeddings", False)
        own_head = self.catalog.has_matrix("lm_head") or not tied
        head = self.catalog.matrix("lm_head" if own_head else "model.embed_tokens", *shape)
        return ModelLayout(
            model_type=self.config.text("model_type"),
            max_positions=self.config.count("max_position_embeddings"),
            embedding=embedding,
            layers=layers,
            final_norm=self.norm("model.norm"),
            head=head,
        )


def unstacked(gate_up: StoredMatrix, down: StoredMatrix, count: int) -> list[MlpLayout]:
    """In `gate_up`, each expert's gate comes before its up projection."""
    halves = _pieces(gate_up, 2 * count)
    return list(map(MlpLayout, halves[0::2], halves[1::2], _pieces(down, count)))


def _pieces(matrix: StoredMatrix, count: int) -> list[StoredMatrix]:
    height = matrix.shape[0] // count
    return [matrix.rows(index * height, (index + 1) * height) for index in range(count)]
