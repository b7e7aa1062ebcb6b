"""Scores of pictures, against other libraries and closed forms."""

import csv
import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from dreamloom import UserError
from dreamloom.config.schema import ConditioningConfig, Config, FeaturesConfig
from dreamloom.images.benchmark import Reference
from dreamloom.nn.image_metrics import Moments, frechet_distance, psnr, ssim
from dreamloom.nn.pretrained.features import INCEPTION, LPIPS_BACKBONES, Features, InceptionEmbedding, Lpips
from dreamloom.nn.pretrained.vision import IMAGENET, normalise
from dreamloom.report.scores import add_rows


def test_psnr_and_ssim_equal_scikit_images():
    real = torch.rand(3, 3, 20, 31).cumsum(3).sin().abs()
    noisy = (real + 0.1 * torch.randn_like(real)).clamp(0, 1)
    options = {"data_range": 1, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = list(zip(real.double().numpy(), noisy.double().numpy(), strict=True))
    assert ssim(noisy, real).tolist() == pytest.approx([structural_similarity(*pair, **options) for pair in pairs])
    ours = psnr((noisy - real).square().mean((1, 2, 3)))
    assert ours.tolist() == pytest.approx([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs])


def test_the_frechet_distance_equals_its_definition():
    sets, gaussians = [torch.randn(50, 6).double() @ torch.randn(6, 6).double() + shift for shift in (0, 1)], []
    for features in sets:
        moments = Moments(6)
        for batch in features.split(7):
            moments.add(batch)
        gaussians.append(moments.gaussian())
    one, other = (np.cov(features.T) for features in sets)
    expected = (sets[0].mean(0) - sets[1].mean(0)).square().sum() + np.trace(
        one + other - 2 * scipy.linalg.sqrtm(one @ other).real
    )
    assert frechet_distance(*gaussians) == pytest.approx(expected.item())
    assert frechet_distance(gaussians[0], gaussians[0]) == pytest.approx(0, abs=1e-8)


def test_references_that_do_not_fit(tmp_path):
    np.savez(tmp_path / "inception.npz", mu=np.zeros(8), sigma=np.eye(8))
    np.savez(tmp_path / "floats.npz", np.zeros((2, 4, 4, 3)))
    np.savez(tmp_path / "objects.npz", mu=np.array([{}]), sigma=np.eye(1))
    for name, message in (
        ("floats", "uint8"),
        ("objects", "pickle"),
        ("no", "no such"),
    ):
        with pytest.raises(UserError, match=message):
            Reference(str(tmp_path / f"{name}.npz"), "reference_npz", 4)
    other = Reference(str(tmp_path / "inception.npz"), "reference_npz", 4)
    assert other.gaussian is None and not other.has_images


def test_other_weights_than_the_standard_ones_are_not_called_lpips(tmp_path):
    """With layers that pass their input on, each of five stages adds the squared distance of two unit colours."""
    identity = torch.nn.functional.pad(torch.eye(3)[..., None, None], (1, 1, 1, 1))
    parts = {"weight": identity, "bias": torch.zeros(3)}
    torch.save(
        {f"features.{n}.{k}": v for stage in LPIPS_BACKBONES["vgg"][0] for n in stage for k, v in parts.items()},
        tmp_path / "vgg",
    )
    torch.save({f"lin{stage}.model.1.weight": torch.ones(1, 3, 1, 1) for stage in range(5)}, tmp_path / "linear")
    distance = Lpips(str(tmp_path / "vgg"), str(tmp_path / "linear"))
    red, green, _ = torch.eye(3)[:, None, :, None, None].expand(-1, -1, -1, 16, 16)
    assert (distance.name, distance(red, green).item(), distance(red, red).item()) == (
        "perceptual_vgg",
        pytest.approx(10),
        0,
    )
    with pytest.raises(UserError, match=r"no weight 'features\.0\.weight'"):
        Lpips(str(tmp_path / "linear"), str(tmp_path / "vgg"))


def test_lpips_is_alexnet_s_in_navigation_and_vgg_s_elsewhere(tmp_path, monkeypatch):
    nn, images = torch.nn, torch.rand(2, 1, 3, 70, 90)
    stages = [[nn.Conv2d(3, 4, 11, 4, 2)], *([nn.MaxPool2d(3, 2), nn.Conv2d(4, 4, k, 1, k // 2)] for k in (5, 3))]
    stages = [nn.Sequential(*each, nn.ReLU()) for each in (*stages, *([nn.Conv2d(4, 4, 3, 1, 1)] for _ in "ab"))]
    alexnet = nn.Sequential(*(layer for stage in stages for layer in stage))
    linear = {f"lin{stage}.model.1.weight": torch.rand(1, 4, 1, 1) for stage in range(5)}
    files = [tmp_path / "alexnet", tmp_path / "linear"]
    torch.save(alexnet.state_dict(prefix="features."), files[0])
    torch.save(linear, files[1])
    x, expected = normalise(images.flatten(0, 1), IMAGENET), 0
    for stage, weight in zip(stages, linear.values(), strict=True):
        one, other = nn.functional.normalize(x := stage(x), dim=1)
        expected += ((one - other).square() * weight).sum(1).mean().item()
    distance = Lpips(*map(str, files))
    assert (distance.name, distance(*images).item()) == ("perceptual_alex", pytest.approx(expected))
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    monkeypatch.setitem(LPIPS_BACKBONES, "alex", (LPIPS_BACKBONES["alex"][0], *hashes))
    for kind, name in (("nwm", "lpips"), ("label", "lpips_alex")):
        config = Config(conditioning=ConditioningConfig(kind), features=FeaturesConfig(lpips_weights=tuple(files)))
        assert Features(config, SimpleNamespace(label="", width=1)).perceptual.name == name


def test_other_weights_than_the_standard_ones_are_not_called_fid(tmp_path):
    """With layers that average their channels, every feature of a flat picture is its scaled brightness."""
    weights, channels = {}, 3
    norm = {"running_mean": 0.0, "running_var": 0.999, "weight": 1.0, "bias": 0.0}
    for prefix, branches in INCEPTION.items():
        widths = []
        for branch in branches:
            width = channels
            for step in (step.rstrip("/-") for step in branch.split() if not step.startswith(("max", "mean"))):
                for name in step.split("|"):
                    side = 3 if f"{name}/" in branch or f"{name}-" in branch else 1
                    weights[f"{prefix}{name}.conv.weight"] = torch.ones(1, width, side, side) / (width * side**2)
                    weights |= {f"{prefix}{name}.bn.{part}": torch.tensor([value]) for part, value in norm.items()}
                width = len(step.split("|"))
            widths.append(width)
        channels = sum(widths)
    torch.save(weights, tmp_path / "inception")
    embedding = InceptionEmbedding(str(tmp_path / "inception"))
    assert embedding.name == "fd_inception"
    torch.testing.assert_close(embedding(torch.full((1, 3, 9, 7), 192 / 255)), torch.full((1, 6), 0.5))


def test_a_table_gains_columns_and_keeps_names_as_text(tmp_path):
    add_rows(
        tmp_path / "a.csv", [{"step": 1, "dataset": '=1+1,"é"', "psnr": -1.5}, {"step": 2, "dataset": "b", "psnr": 0}]
    )
    add_rows(tmp_path / "a.csv", [{"step": 2, "dataset": "b", "psnr": 2, "fd": 3}])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["step", "dataset", "psnr", "fd"],
            ["1", '\'=1+1,"é"', "-1.5", ""],
            ["2", "b", "2", "3"],
        ]
