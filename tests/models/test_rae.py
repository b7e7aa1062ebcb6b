"""The representation autoencoder: its encoders, its loss, and its use by agents."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import last_state, metrics, train_tiny
from pictures import train_images, write_encoder

from dreamloom import UserError
from dreamloom.config.schema import AugmentConfig, GanConfig
from dreamloom.core.devices import Distributed
from dreamloom.core.spec import Field, Spec
from dreamloom.models.rae.autoencoder import RepresentationAutoencoder, Tokenizer
from dreamloom.models.rae.decoder import VitDecoder
from dreamloom.models.rae.losses import AUGMENT_DRAWS, DecoderBatch, Discriminator, augment, decoder_loss
from dreamloom.nn.pretrained.features import EncoderDistance
from dreamloom.nn.pretrained.vision import VisionEncoder, as_floats


def random_pictures(count, height, width, channels=3):
    return torch.randint(256, (count, height, width, channels), dtype=torch.uint8)


@pytest.mark.slow
def test_dinov2_small_gives_the_mean_of_its_normed_blocks():
    pictures, encoder = random_pictures(2, 28, 42), VisionEncoder("facebook/dinov2-small", "encoder")
    pixels = (as_floats(pictures) - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor(
        [0.229, 0.224, 0.225]
    ).view(3, 1, 1)
    states = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(
        pixels, output_hidden_states=True
    ).hidden_states
    normed = F.layer_norm(torch.stack(states[1:])[:, :, 1:], (384,), eps=1e-6)
    for layers, expected in ((None, normed.mean(0)), ([-1], normed[11]), ([0, 5], normed[[0, 5]].mean(0))):
        torch.testing.assert_close(Tokenizer(encoder, layers)(pictures, (2, 3)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family",
    [
        "Dinov2WithRegistersConfig",
        "DINOv3ViTConfig",
        "SiglipVisionConfig",
        "Siglip2VisionConfig",
        "ViTMAEConfig",
        "ViTConfig",
    ],
)
def test_each_family_gives_patch_tokens_in_reading_order(tmp_path, family):
    encoder = VisionEncoder(write_encoder(tmp_path, family), "encoder")
    pictures = random_pictures(1, 16, 24).repeat(7, 1, 1, 1)
    for token in range(6):
        patch = pictures[token + 1, token // 3 * 8 :, token % 3 * 8 :][:8, :8]
        patch.copy_(255 - patch)
    first, last = encoder.tokens(as_floats(pictures), [0, 1])
    assert (first[1:] - first[0]).norm(dim=2).argmax(1).tolist() == list(range(6))
    broadcast = 0 if "Dinov2" in family else last.mean(1, keepdim=True)
    torch.testing.assert_close(Tokenizer(encoder, None)(pictures, (2, 3)), (first + last) / 2 + broadcast)


def test_a_whole_siglip_gives_its_vision_tower_with_its_own_normalisation(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": 4}, vision_config=sizes | {"patch_size": 8, "image_size": 16}
    )
    model, pictures = transformers.SiglipModel(config).eval(), torch.rand(1, 3, 16, 16)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [1, 1, 1], "image_std": [2, 2, 2]}')
    expected = model.vision_model((pictures - 1) / 2).last_hidden_state
    torch.testing.assert_close(VisionEncoder(str(tmp_path), "encoder").tokens(pictures, [0])[0], expected)


def test_several_cameras_and_other_fields_share_a_standardised_latent(tiny):
    fields = {
        "a": Field("image", (30, 50, 1)),
        "b": Field("image", (16, 16, 4)),
        "v": Field("vector", (17,)),
        "d": Field("discrete", (1,), (3,)),
    }
    model = RepresentationAutoencoder(
        Spec(fields, fields["v"]), 24, tiny["stage_1.params.encoder_name"], decoder_width=8
    )
    observation = {
        "a": random_pictures(70, 30, 50, 1),
        "b": random_pictures(70, 16, 16, 4),
        "v": 9 * torch.randn(70, 17),
        "d": torch.randint(3, (70, 1)),
    }
    model.calibrate(observation)
    latents = model.encode(observation)
    assert latents.shape[1:] == model.latent_shape == (2 * 3 + 2 * 2 + 2, 16)
    assert latents[:, :10].mean(0).abs().max() < 1e-3 and (latents[:, :10].std(0, correction=0) - 1).abs().max() < 0.01
    decoded = model.decode(latents)
    torch.testing.assert_close([decoded["v"], decoded["d"]], [observation["v"], observation["d"]])
    assert all((decoded[key].shape, decoded[key].dtype) == (observation[key].shape, torch.uint8) for key in "ab")


@pytest.mark.parametrize(("heads", "blocks"), [(None, [0, 1]), (1, [11]), (4, [2, 5, 8, 11]), (99, list(range(12)))])
def test_the_discriminators_heads_spread_up_to_the_last_block(heads, blocks):
    config = GanConfig()
    config.arch.heads = heads
    assert Discriminator(SimpleNamespace(depth=12, width=4), 2, config).blocks == blocks


def test_the_gradient_is_that_of_the_plain_formula(tiny):
    encoder, config = VisionEncoder(tiny["stage_1.params.encoder_name"], "encoder"), GanConfig()
    decoder, judge = VitDecoder(16, (2, 3), 8, (16, 24, 3), 8, 1, 2, 8), Discriminator(encoder, 2, config).eval()
    torch.nn.init.normal_(decoder.output.weight, std=0.1)
    batch = DecoderBatch(torch.rand(4, 3, 16, 24), torch.randn(4, 6, 16), torch.rand(4, AUGMENT_DRAWS), epoch=8)
    perceptual, painted = EncoderDistance(encoder, 2), decoder(batch.tokens)
    own, theirs = (
        F.l1_loss(painted, batch.images) + perceptual(painted, batch.images).mean(),
        -judge(painted, batch.draws).mean(),
    )
    norms = [torch.autograd.grad(term, decoder.output.weight, retain_graph=True)[0].norm() for term in (own, theirs)]
    for epoch, expected in ((8, own + 0.75 * norms[0] / (norms[1] + 1e-6) * theirs), (7.9, own)):
        total = decoder_loss(decoder, batch._replace(epoch=epoch), config.loss, perceptual, judge, Distributed())[0]
        torch.testing.assert_close(total, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, list(decoder.parameters()), retain_graph=True) for loss in (total, expected))
        )


def test_the_augmentation_by_hand():
    pictures, draws = torch.rand(1, 3, 16, 16), torch.full((1, AUGMENT_DRAWS), 0.5)
    assert torch.equal(augment(pictures, torch.rand(1, AUGMENT_DRAWS), AugmentConfig(prob=0, cutout=0.5)), pictures)
    draws[0, 3], draws[0, 5] = 1.0, 0.7  # Two rows up, and brighter by 0.1.
    expected = F.pad(pictures[:, :, 2:], (0, 0, 0, 2), value=0.5) + 0.1
    expected[..., 7:10, 7:10] = 0.5
    torch.testing.assert_close(augment(pictures, draws, AugmentConfig(cutout=0.25)), expected)


def test_each_loss_starts_at_its_epoch_and_the_encoder_is_not_stored(tmp_path, tiny):
    run = train_images(tmp_path, tiny, {"training.log_interval": 1}, "rae")
    rows = metrics(tmp_path, "autoencoder")
    assert [bool(row["perceptual"]) for row in rows] == [False] * 2 + [True] * 4
    assert [bool(row["adaptive_weight"]) for row in rows] == [False] * 3 + [True] * 3
    assert len(metrics(tmp_path, "discriminator")) == 5
    assert {name.split(".")[1] for name in last_state(tmp_path)["autoencoder"]["ema"] if "." in name} == {
        "decoder",
        "mean",
        "variance",
    }
    for method in (run.make_env, run.bench, run.sample):
        with pytest.raises(UserError, match="recipe 'rae', which has no"):
            method()


def test_an_agent_can_use_it_and_a_refit_keeps_the_latents(tmp_path, tiny):
    params = {"encoder_name": tiny["stage_1.params.encoder_name"], "decoder_width": 8, "resolution": 16}
    run = train_tiny(tmp_path, {"stage_1.target": "rae", "stage_1.params": params})
    (cache,) = (tmp_path / "episodes" / "latents").glob("*.f32")
    assert cache.stem == run.autoencoder.latent_key[:16] and len(metrics(tmp_path, "autoencoder")) == 2
    env = run.make_env()
    env.reset(seed=0)
    assert np.asarray(env.step(env.action_space.sample())[0]) in env.observation_space
