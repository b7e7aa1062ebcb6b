"""Tiny configs, weights and data in RAEv2's layouts."""

import json
import math
import zlib

import torch
import yaml
from pictures import numbered

from dreamloom.config.layers import merge, parse_overrides

SIZES = {"hidden_size": [16, 24], "depth": [2, 1], "num_heads": [2, 2], "base_model_depth": 1}


def values(name, *shape):
    """Irregular values that depend only on the name, and not on a random generator."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64) + zlib.crc32(name.encode()) % 1000
    return (0.3 * steps.square().sin()).float().view(shape)


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def fourier(name, count):
    shapes = {f"{name}.W": (256,), f"{name}.learnable_tokens": (count, 16)}
    return shapes | layer(f"{name}.mlp.0", 16, 512) | layer(f"{name}.mlp.2", 16, 16)


def transformer_weights(kind="label", patch=1, channels=16):
    """The state dict of a `DiTwDDTHeadIG` of `SIZES`, with 10 classes or texts of width 16."""
    square = (channels, patch, patch)
    shapes = fourier("t_embedder", 4) | layer("s_projector", 24, 16)
    shapes |= layer("s_embedder.proj", 16, *square) | layer("x_embedder.proj", 24, *square)
    shapes |= {f"{part}_rope.freqs_{wave}": (4, 8) for part in ("enc", "dec") for wave in ("cos", "sin")}
    condition = {
        "label": {"embedding_table.weight": (11, 16), "learnable_tokens": (8, 16)},
        "text": {"norm.weight": (16,)} | layer("proj", 16, 16),
        "nwm": {"action_tokens": (4, 16)}
        | layer("context_patch_embed", 16, *square)
        | layer("action_proj", 16, 3)
        | fourier("time_emb", 1),
    }
    shapes |= {f"ctx_embedder.{name}": shape for name, shape in condition[kind].items()}
    for index, (width, hidden) in enumerate([(16, 42), (16, 42), (24, 64)]):
        block = {f"norm{n}.weight": (width,) for n in (1, 2)} | {f"attn.{n}_norm.weight": (width // 2,) for n in "qk"}
        for name in ("q", "k", "v", "proj"):
            block |= layer(f"attn.{name}", width, width)
        block |= layer("mlp.w1", hidden, width) | layer("mlp.w2", hidden, width) | layer("mlp.w3", width, hidden)
        block |= layer("adaln_modulation.1", 6 * width, width) if index == 2 else {}
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    for name, width in (("base_final_layer", 16), ("final_layer", 24)):
        shapes |= {f"{name}.norm.weight": (width,)} | layer(f"{name}.linear", math.prod(square), width)
        shapes |= layer(f"{name}.adaln_modulation.1", 2 * width, width)
    return {name: values(name, *shape) + ("norm" in name) for name, shape in shapes.items()}


def decoder_weights():
    """The state dict of a decoder with one block of width 8, from 2×2 tokens of 16 channels."""
    block = layer("intermediate.dense", 12, 8) | layer("output.dense", 8, 12) | layer("attention.output.dense", 8, 8)
    for name in ("query", "key", "value"):
        block |= layer(f"attention.attention.{name}", 8, 8)
    block |= layer("layernorm_before", 8) | layer("layernorm_after", 8)
    shapes = {f"decoder_layers.0.{name}": shape for name, shape in block.items()}
    shapes |= layer("decoder_embed", 8, 16) | layer("decoder_norm", 8) | layer("decoder_pred", 768, 8)
    shapes |= {"trainable_cls_token": (1, 1, 8), "decoder_pos_embed": (1, 5, 8)}
    return {name: values(name, *shape) + ("norm" in name) for name, shape in shapes.items()}


def dinov3_weights():
    """The state dict of a DINOv3 ViT in its original layout, with two blocks of width 16 and two heads."""
    block = layer("attn.qkv", 48, 16) | layer("attn.proj", 16, 16) | layer("mlp.fc1", 64, 16) | layer("mlp.fc2", 16, 64)
    block |= layer("norm1", 16) | layer("norm2", 16) | {"ls1.gamma": (16,), "ls2.gamma": (16,)}
    shapes = {f"blocks.{index}.{name}": shape for index in (0, 1) for name, shape in block.items()}
    shapes |= {"cls_token": (1, 1, 16), "storage_tokens": (1, 4, 16), "mask_token": (1, 16)}
    shapes |= layer("patch_embed.proj", 16, 3, 16, 16) | layer("norm", 16)
    weights = {name: values(name, *shape) + ("norm" in name) for name, shape in shapes.items()}
    masks = {f"blocks.{index}.attn.qkv.bias_mask": torch.tensor([1.0, 0, 1]).repeat_interleave(16) for index in (0, 1)}
    return weights | masks | {"rope_embed.periods": torch.tensor([1.0, 7.0])}


def write_release(folder, encoder):
    """Write a decoder, its statistics and a transformer's checkpoint. Returns a sampling config for them."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    (folder / "config.json").write_text(json.dumps({f"decoder_{key}": value for key, value in sizes.items()}))
    torch.save(decoder_weights(), folder / "decoder.pt")
    torch.save({"mean": values("mean", 16, 2, 2), "var": 1 + values("var", 16, 2, 2)}, folder / "stats.pt")
    ema = transformer_weights()
    state = {"step": 5, "ema": ema, "model": {name: 0 * value for name, value in ema.items()}, "scheduler": None}
    torch.save(state, folder / "checkpoint.pt")
    paths = {"decoder_config_path": "", "pretrained_decoder_path": "decoder.pt", "normalization_stat_path": "stats.pt"}
    params = {key: str(folder / name) for key, name in paths.items()} | {"encoder_name": encoder, "resolution": 32}
    target = "stage2.models.DDT.DiTwDDTHeadIG"
    return {
        "stage_1": {"target": "stage1.RAE", "params": params},
        "stage_2": {"target": target, "params": SIZES, "ckpt": str(folder / "checkpoint.pt")},
        "transport": {"prediction": "x"},
        "sampler": {"num_steps": 2},
        "guidance": {"ig": {"scale": 1.5}},
        "misc": {"num_classes": 10},
        "training": {"epochs": 1, "virtual_epoch_steps": 2, "batch_size": 4, "num_workers": 0, "image_size": 32},
    }


def write_config(folder, file, changes=None):
    (folder / "theirs.yaml").write_text(yaml.safe_dump(merge(file, parse_overrides(changes))))
    return folder / "theirs.yaml"


def write_walks(folder):
    """Two walks of 5 and 6 frames along y, 0.5 apart, in shuffled rows. Frame i of walk w shows 100 w + i."""
    import pyarrow
    import pyarrow.parquet

    frames = [(walk, index) for index in (3, 0, 5, 1, 4, 2) for walk in (1, 0) if (walk, index) != (0, 5)]
    rows = [
        {"image": numbered(100 * walk + index), "traj_id": walk, "frame_idx": index}
        | {"position_x": 1.0, "position_y": index / 2, "yaw": math.pi / 2}
        for walk, index in frames
    ]
    for split in ("train", "val"):
        (folder / split).mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / split / "data.parquet")
    statistics = {"min": [0, -1], "max": [8, 3], "metric_waypoint_spacing": 0.25}
    (folder / "recon_action_stats.json").write_text(json.dumps(statistics))
    return str(folder)
