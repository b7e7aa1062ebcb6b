"""The decoder's overlapping patches, and RMSNorm's own backward pass."""

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import Crash

from dreamloom.api import _models_of_runs
from dreamloom.config.layers import parse_overrides
from dreamloom.config.resolve import ConfigLayers
from dreamloom.images.train import train_images
from dreamloom.models.rae.decoder import VitDecoder
from dreamloom.nn.transformer import rms_norm
from dreamloom.training.run_folder import RunFolder


def test_overlapping_patches_fade_into_each_other_and_stay_in_place():
    decoder = VitDecoder(4, (2, 2), 8, (16, 16, 3), 4, 1, 1, 4, overlap=0.25)
    flat = torch.tensor([0.0, 1, 0, 1])[None, :, None].expand(1, 4, 12 * 12 * 3)
    row = torch.tensor([0] * 6 + [1 / 8, 3 / 8, 5 / 8, 7 / 8] + [1] * 6)
    torch.testing.assert_close(decoder.assemble(flat), row.expand(1, 3, 16, 16))
    image = torch.rand(1, 3, 16, 16)
    patches = F.pad(image, (2, 2, 2, 2), value=9).unfold(2, 12, 8).unfold(3, 12, 8)
    torch.testing.assert_close(decoder.assemble(patches.permute(0, 2, 3, 4, 5, 1).reshape(1, 4, -1)), image)


def test_only_a_new_decoder_takes_the_recipes_overlap(tiny, tmp_path, monkeypatch):
    def overlap(changes):
        origin = _models_of_runs(layer := parse_overrides(tiny | changes), True)
        layers = ConfigLayers({"recipe": "rae"}, layer, origin=origin)
        with pytest.raises(Crash) as stop:
            train_images(layers, RunFolder(tmp_path / "run", None), None)
        return stop.value.args[0].stage_1.params["decoder_overlap"]

    def stop(config, info):
        raise Crash(config)

    monkeypatch.setattr("dreamloom.images.train.build_models", stop)
    assert overlap({}) == 0.25
    assert overlap({"stage_1.params.pretrained_decoder_path": "decoder.pt"}) == 0
    for params in ({}, {"decoder_overlap": 0.5}):
        stored = {"format_version": 1, "recipe": "rae", "stage_1": {"target": "rae", "params": params}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored | {"wandb": {"mode": "offline"}}))
        assert overlap({"stage_1.ckpt": str(tmp_path)}) == params.get("decoder_overlap", 0)


@pytest.mark.parametrize("with_gain", [False, True])
def test_rms_norm_has_torchs_values_and_gradients(with_gain):
    whole, gain = (torch.randn(2, 3, 2, 8) + 1).requires_grad_(), torch.randn(8, requires_grad=True)
    x, upstream, inputs = whole[:, :, 0], torch.randn(3, 2, 8).transpose(0, 1) + 1, [whole, gain][: 1 + with_gain]
    results = rms_norm(x, *inputs[1:]), F.rms_norm(x, (8,), *inputs[1:], eps=1e-6)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, upstream, retain_graph=True)) for y in results))
