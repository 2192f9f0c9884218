"""Each function gives an attention layer of transformers a `forward` with posenc's scheme in place of its own."""

import torch

import posenc


def split(x, head_dim):
    return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def merge(x):
    return x.transpose(1, 2).flatten(2)


def deepseek_v3(layer):
    rope = layer.config.rope_parameters
    rule = posenc.scaling.YaRN(rope["factor"], rope["original_max_position_embeddings"])
    layout = "interleaved" if layer.config.rope_interleave else "half"
    pe = posenc.Rotary(
        layer.qk_head_dim, rotary_dim=layer.qk_rope_head_dim, channels="last", layout=layout,
        base=rope["rope_theta"], scaling=rule, attention_factor=1.0,
    )  # fmt: skip

    def forward(hidden_states, **_):
        q = split(layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden_states))), layer.qk_head_dim)
        latent, shared = layer.kv_a_proj_with_mqa(hidden_states)[:, None].split([layer.kv_lora_rank, pe.rotary_dim], -1)
        k, v = layer.expand_kv(layer.kv_a_layernorm(latent), shared)
        return layer.o_proj(merge(pe.attend(*pe.rotate(q, k), v, causal=True, scale=layer.scaling))), None

    layer.forward = forward


def llama4(layer):
    pe = posenc.QueryTemperature(layer.attn_scale, layer.floor_scale, start=1)
    if layer.use_rope:
        pe = posenc.Rotary(layer.head_dim, base=layer.config.rope_parameters["rope_theta"], layout="interleaved")

    def forward(hidden_states, **_):
        q, k, v = (split(f(hidden_states), layer.head_dim) for f in (layer.q_proj, layer.k_proj, layer.v_proj))
        q, k = map(getattr(layer, "qk_norm", torch.nn.Identity()), pe.rotate(q, k))
        return layer.o_proj(merge(pe.attend(q, k, v, causal=True))), None

    layer.forward = forward


def _with_grid_bias(layer, pe):
    def forward(hidden_states, attention_mask=None, **_):
        q, k, v = (split(f(hidden_states), layer.head_dim) for f in (layer.q_proj, layer.k_proj, layer.v_proj))
        shifted = (
            None if attention_mask is None else attention_mask.repeat(len(q) // len(attention_mask), 1, 1)[:, None]
        )
        return layer.o_proj(merge(pe.attend(q, k, v, bias=shifted))), None

    layer.forward = forward


def swin(layer):
    theirs = layer.relative_position_bias
    _with_grid_bias(layer, posenc.GridBias.from_weight(theirs.relative_position_bias_table, theirs.window_size))


def beit(block):
    theirs, block.relative_position_bias = block.relative_position_bias, None
    pe = posenc.GridBias.from_weight(theirs.relative_position_bias_table, theirs.window_size)
    _with_grid_bias(block.attention, pe)


def swinv2(layer, trained_shape=(0, 0)):
    pe = posenc.ContinuousGridBias(layer.window_size, layer.num_attention_heads, trained_shape=trained_shape)
    pe.mlp.load_state_dict(layer.continuous_position_bias_mlp.state_dict())

    def forward(hidden_states):
        q, k, v = (split(f(hidden_states), layer.attention_head_size) for f in (layer.query, layer.key, layer.value))
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        return (merge(pe.attend(q * layer.logit_scale.exp().clamp(max=100), k, v, scale=1.0)),)

    layer.forward = forward


def sam(layer, shape=None):
    pe = posenc.DecomposedBias.from_weight(layer.rel_pos_h, layer.rel_pos_w)
    pe = pe.resized(shape) if shape else pe

    def forward(hidden_states, **_):
        q, k, v = split(layer.qkv(hidden_states.flatten(1, 2)), pe.head_dim).chunk(3, 1)
        return layer.proj(merge(pe.attend(q, k, v))).view_as(hidden_states), None

    layer.forward = forward


def wav2vec2_bert(layer):
    if layer.position_embeddings_type == "relative":
        pe = posenc.TransformerXL.from_weight(layer.linear_pos.weight, layer.pos_bias_u, layer.pos_bias_v)
    else:
        reach = {"left": layer.left_max_position_embeddings, "right": layer.right_max_position_embeddings}
        pe = posenc.ShawBias.from_weight(layer.distance_embedding.weight, **reach)

    def forward(hidden_states, attention_mask=None, **_):
        q, k, v = (split(f(hidden_states), layer.head_size) for f in (layer.linear_q, layer.linear_k, layer.linear_v))
        is_boolean = attention_mask is not None and attention_mask.dtype == torch.bool
        return layer.linear_out(merge(pe.attend(q, k, v, **{"mask" if is_boolean else "bias": attention_mask}))), None

    layer.forward = forward


def deberta_v2(layer, encoder):
    prefix = "" if layer.share_att_key else "pos_"
    pe = posenc.Disentangled.from_modules(
        encoder.rel_embeddings,
        layer.num_attention_heads,
        key_proj=getattr(layer, f"{prefix}key_proj") if "c2p" in layer.pos_att_type else None,
        query_proj=getattr(layer, f"{prefix}query_proj") if "p2c" in layer.pos_att_type else None,
        norm=getattr(encoder, "LayerNorm", None),
        max_distance=layer.max_relative_positions if layer.position_buckets > 0 else None,
    )

    def forward(hidden_states, attention_mask, *_, **__):
        q, k, v = (split(f(hidden_states), pe.head_dim) for f in (layer.query_proj, layer.key_proj, layer.value_proj))
        return merge(pe.attend(q, k, v, mask=attention_mask[:, 0, 0].bool())), None

    layer.forward = forward


def mpnet(layer, encoder):
    pe = posenc.T5Bias(layer.num_attention_heads)
    pe.load_state_dict(encoder.relative_attention_bias.state_dict())

    def forward(hidden_states, attention_mask=None, *_, **__):
        q, k, v = (split(f(hidden_states), layer.attention_head_size) for f in (layer.q, layer.k, layer.v))
        return (layer.o(merge(pe.attend(q, k, v, bias=attention_mask))),)

    layer.forward = forward
