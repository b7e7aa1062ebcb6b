"""Small image sets in every format, and tiny encoders."""

import io

import numpy as np
import torch
from PIL import Image

import dreamloom

COLOURS = {"red": 0, "green": 1, "blue": 2}


def square(colour, number, size=(16, 24)):
    """A square on black, at a place that depends on its number."""
    picture, (top, left) = np.zeros((*size, 3), np.uint8), np.random.default_rng(number).integers(0, 5, 2)
    picture[top : top + 12, left : left + 18, COLOURS[colour]] = 255
    return picture


def png(picture):
    content = io.BytesIO()
    Image.fromarray(picture).save(content, "png")
    return content.getvalue()


def numbered(number):
    """A picture that shows its number."""
    return png(np.full((4, 4, 3), number, np.uint8))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_squares(folder, each=10, captions=False):
    for colour in COLOURS:
        for number in range(each):
            path = folder / (f"{colour}{number}.png" if captions else f"{colour}/{number}.png")
            write(path, png(square(colour, number)))
            if captions:
                write(path.with_suffix(".txt"), (f"a {colour} square" if number % 2 else colour).encode())
    return folder


def write_encoder(folder, family="Dinov2Config", seed=0, **sizes):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32} | sizes
    torch.manual_seed(seed)
    config = getattr(transformers, family)(patch_size=8, image_size=32, initializer_range=0.1, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def write_text_encoder(folder):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "square", *COLOURS]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return str(folder)


def tiny_overrides(folder):
    return {
        "dataset.data_dir": str(write_squares(folder / "squares")),
        "stage_1.params.encoder_name": write_encoder(folder / "encoder"),
        "stage_1.params.decoder_width": 16,
        "stage_1.params.decoder_depth": 1,
        "stage_1.params.noise_tau": 0.1,
        "training.image_size": 24,
        "training.epochs": 2,
        "training.virtual_epoch_steps": 3,
        "training.global_batch_size": 8,
        "training.device": "cpu",
        "gan.arch.width": 4,
        "gan.loss": {"disc_weight": 0.5, "lpips_start": 0.5, "disc_upd_start": 0.5, "disc_start": 1},
    }


GENERATOR = {"stage_2.params.hidden_size": [16, 32], "stage_2.params.depth": [2, 1], "sampler.num_steps": 2}


def train_images(out, tiny, overrides=None, recipe="generate"):
    overrides = tiny | (GENERATOR if recipe == "generate" else {}) | (overrides or {})
    return dreamloom.train(recipe, overrides, out, progress=False)


def main_colours(pictures):
    return [list(COLOURS)[index] for index in pictures.astype(int).sum((1, 2)).argmax(1)]
