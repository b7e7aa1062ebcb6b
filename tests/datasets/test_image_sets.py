"""Reading pictures in each format, and the order in which they are drawn."""

import io
import os
import re
from collections import Counter

import datasets
import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from pictures import numbered, write
from PIL import Image, ImageOps

from dreamloom import UserError
from dreamloom.config.schema import DatasetConfig, EvalDatasetConfig
from dreamloom.config.typed import structure
from dreamloom.datasets.images.decode import CorruptError, decode_picture
from dreamloom.datasets.images.sets import ImageSet, Shuffle, SkippedFiles
from dreamloom.datasets.images.splits import ImageSplits


def open_set(data_dir=None, **settings):
    config = structure(DatasetConfig, {"data_dir": data_dir and str(data_dir), **settings})
    return ImageSet.open(config, "dataset", SkippedFiles())


def open_splits(data_dir=None, state=None, parents=(), evaluated=None, **settings):
    config = structure(DatasetConfig, {"data_dir": data_dir and str(data_dir), **settings})
    named = {"named": EvalDatasetConfig(data_dir=str(evaluated))} if evaluated else {}
    return ImageSplits(config, named, state, parents)


def divided(data_dir=None, **settings):
    splits = open_splits(data_dir, **settings)
    return splits.training, splits.eval_sets["heldout"][0]


def contents(images, picks=None):
    samples = (images.read(pick, (4, 4)) for pick in picks or images.subset(len(images)))
    return [(int(sample.picture[0, 0, 0]), sample.label, sample.text) for sample in samples if sample]


def numbers(images, picks=None):
    return [number for number, *_ in contents(images, picks)]


def write_shard(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, webdataset.TarWriter(file) as tar:
        for value in values:
            tar.write({"__key__": f"v1.0/{value}", "png": numbered(value), "cls": value % 2, "txt": f"né {value}"})


def table(values):
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["even", "odd"]),
        "text": datasets.Value("string"),
    }
    rows = [
        {"image": {"bytes": numbered(value), "path": None}, "label": value % 2, "text": f"né {value}"}
        for value in values
    ]
    return datasets.Dataset.from_list(rows, datasets.Features(features))


def saved(picture, format, **options):
    content = io.BytesIO()
    picture.save(content, format, **options)
    return content.getvalue()


class TestDecoding:
    @pytest.mark.parametrize(("mode", "format"), [("CMYK", "jpeg"), ("P", "png"), ("P", "gif"), ("RGB", "webp")])
    def test_colour_modes(self, mode, format):
        picture = Image.new("RGB", (8, 8), (204, 51, 0)).convert(mode)
        np.testing.assert_allclose(decode_picture(saved(picture, format))[4, 4], (204, 51, 0), atol=4)

    @pytest.mark.parametrize("format", ["png", "tiff"])
    def test_sixteen_bits_are_scaled_and_not_clipped(self, format):
        picture = Image.fromarray(np.array([[0, 200, 100 * 257, 65535]], np.uint16))
        assert decode_picture(saved(picture, format))[0, :, 0].tolist() == [0, 1, 100, 255]

    def test_what_is_transparent_shows_white(self):
        picture = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8))
        assert decode_picture(saved(picture, "png"))[0, :, 0].tolist() == [255, 0]

    def test_a_rotated_photo_is_upright(self):
        stored, exif = np.zeros((16, 32), np.uint8), Image.Exif()
        stored[:, :16], exif[0x0112] = 255, 6  # Turn clockwise to view, so the left becomes the top.
        upright = decode_picture(saved(Image.fromarray(stored), "jpeg", exif=exif))
        assert upright.shape == (32, 16, 3) and upright[:14].min() > 245 and upright[18:].max() < 10

    @pytest.mark.parametrize("format", ["jpeg", "webp", "png"])
    def test_a_file_with_a_hole_or_without_its_second_half_is_corrupt(self, format):
        noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
        whole = saved(Image.fromarray(noise).resize((256, 256)), format)
        start, end = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        assert decode_picture(whole + bytes(100)).shape == (256, 256, 3)
        for rest in (bytes(len(end)), end[-2:], bytes(2048) + end[2048:], end[2048:]):
            with pytest.raises(CorruptError):
                decode_picture(start + rest, (8, 8))

    def test_flat_padded_and_unusual_files_are_not_corrupt(self):
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
        padded = ImageOps.expand(noise, 800)
        files = [saved(padded, "webp"), saved(noise, "webp") + bytes(4096), saved(padded, "jpeg", progressive=True)]
        files.append(saved(noise.convert("L"), "jpeg").replace(b"\xff\xc0", b"\xff\xc9", 1))  # arithmetic coding
        assert [decode_picture(content, (8, 8)).shape for content in files] == [(8, 8, 3)] * 4

    def test_another_shape_is_cropped_at_the_centre_and_not_squeezed(self):
        stripes = np.repeat(np.array([[0, 200, 0]], np.uint8), 8, 1).repeat(8, 0)
        assert (decode_picture(saved(Image.fromarray(stripes), "png"), (8, 8)) == 200).all()


class TestFolders:
    def test_numeric_order_any_case_and_no_hidden_files(self, tmp_path):
        for name, value in (("10/1.png", 4), ("2/10.jpg", 3), ("2/2.JPG", 2), ("2/1.png", 1), ("2/._1.png", 9)):
            write(tmp_path / "é 1" / name, numbered(value))
        write(tmp_path / "é 1" / ".DS_Store", b"x")
        (tmp_path / "é 1" / "2" / "loop").symlink_to(tmp_path / "é 1")
        images = open_set(tmp_path / "é 1")
        assert contents(images) == [(1, "2", None), (2, "2", None), (3, "2", None), (4, "10", None)]
        assert images.parts[0].source.labels == ("2", "10")

    @pytest.mark.parametrize(
        ("name", "encoding"), [("a.txt", "utf-8"), ("A.TXT", "utf-8-sig"), ("a.png.txt", "utf-16")]
    )
    def test_captions(self, tmp_path, name, encoding):
        write(tmp_path / "a.png", numbered(1))
        write(tmp_path / name, "un café\r\nnoir\r\n".encode(encoding))
        assert contents(open_set(tmp_path)) == [(1, None, "un café noir")]

    def test_splits_are_told_from_a_class_called_train(self, tmp_path):
        for name, value in (("a/train/cat", 1), ("a/validation/cat", 2), ("b/train", 3), ("b/truck", 4)):
            write(tmp_path / name / "0.png", numbered(value))
        training, heldout = divided(tmp_path / "a")
        assert (contents(training), contents(heldout)) == ([(1, "cat", None)], [(2, "cat", None)])
        assert contents(open_set(tmp_path / "b")) == [(3, "train", None), (4, "truck", None)]
        with pytest.raises(UserError, match=r"no split 'test'\. It has: train, val"):
            open_set(tmp_path / "a", split="test")

    @pytest.mark.parametrize(
        ("training", "heldout", "labels"),
        [
            (["images/train", "images/train"], ["images/val"], ()),
            (["set/train/cat", "set/train/test"], ["set/val/train"], ("cat", "test")),
            (["cat/train", "dog/train"], ["cat/valid", "dog/valid"], ("cat", "dog")),
            (["trainA", "trainB"], ["valA", "valB"], ()),
            (["TrainSet/cat", "TrainSet/dog"], ["ValSet/cat"], ("cat", "dog")),
            (["trainset", "trainset"], ["valset"], ()),
            (["train2017"], ["val2017"], ()),
            (["seg_train/seg_train/cat", "seg_train/seg_train/dog"], ["seg_val/seg_val/cat"], ("cat", "dog")),
            (["cat", "test_tube"], ["val/cat"], ("cat", "test_tube")),
        ],
    )
    def test_splits_at_any_depth_are_no_classes(self, tmp_path, training, heldout, labels):
        for value, folder in enumerate([*training, *heldout]):
            write(tmp_path / folder / f"{value}.png", numbered(value))
        found = divided(tmp_path)
        assert [len(each) for each in found] == [len(training), len(heldout)]
        assert numbers(found[0]) == list(range(len(training))) and found[0].parts[0].source.labels == labels
        assert len(open_set(tmp_path, split="all")) == len(training) + len(heldout)

    @pytest.mark.parametrize(
        "tables",
        [
            {"metadata.csv": "file_name,Split\n0.png,train\n1.png,Validation\n2.png,test\n"},
            {"train.txt": "images/0.png\n", "val.csv": '"./images/1.png";\n', "sets/test.txt": "2 1\n"},
            {"train.csv": "id,label\n0.png,a\n1.png,a\n", "val.csv": "id,label\n1.png,a\n", "test.csv": "id\n2.png\n"},
        ],
    )
    def test_tables_that_assign_splits(self, tmp_path, tables):
        for value in range(4):
            write(tmp_path / "images" / f"{value}.png", numbered(value))
        for name, text in tables.items():
            write(tmp_path / name, text.encode())
        assert list(map(numbers, divided(tmp_path))) == [[0, 3], [1]]

    def test_a_folder_that_may_be_a_class_or_a_split_is_refused(self, tmp_path):
        for value, name in enumerate(("valid", "invalid")):
            write(tmp_path / name / "0.png", numbered(value))
        with pytest.raises(UserError, match=r"valid may be a class or a split.*dataset\.split=all"):
            open_set(tmp_path)
        assert open_set(tmp_path, split="all").parts[0].source.labels == ("invalid", "valid")

    def test_an_unpacked_archive_with_its_own_folder(self, tmp_path):
        for value in range(30):
            write(tmp_path / "pets" / ("cat", "cow")[value % 2] / f"{value}.png", numbered(value))
        write(tmp_path / "pets.tar", b"")
        assert open_set(tmp_path).parts[0].source.labels == ("cat", "cow")

    def test_held_out_pictures_are_never_drawn(self, tmp_path):
        for value in range(40):
            write(tmp_path / f"{value}.png", numbered(value))
        training, heldout = divided(tmp_path)
        drawn = numbers(training, training.next_picks([0], 72))
        assert len(heldout) == 4 and Counter(drawn) == dict.fromkeys(set(range(40)) - set(numbers(heldout)), 2)


class TestShardsAndTables:
    def test_shards_with_subsets(self, tmp_path):
        for name, values in (("10.tar", [2]), ("9.tar", [0, 1]), ("a/0.tar", [3]), ("b/0.tar", [4])):
            write_shard(tmp_path / name, values)
        for _ in ("scanned", "from the stored index"):
            assert contents(open_set(tmp_path)) == [(value, str(value % 2), f"né {value}") for value in range(5)]
        assert numbers(open_set(tmp_path, subsets=["root", "b"])) == [0, 1, 2, 4]
        assert numbers(open_set(tmp_path, splits=["a"])) == [3]

    def test_a_samples_further_members_do_not_stand_in_for_its_own(self, tmp_path):
        with (tmp_path / "0.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
            tar.write({"__key__": "a", "depth.png": numbered(9), "png": numbered(1), "txt": "own", "url.txt": "other"})
            tar.write({"__key__": "b", "left.png": numbered(2), "en.txt": "only"})
        assert contents(open_set(tmp_path)) == [(1, None, "own"), (2, None, "only")]

    def test_a_saved_set_with_other_splits_an_unlabelled_row_and_a_missing_shard(self, tmp_path):
        train = table(range(4)).map(lambda row, index: {"label": row["label"] if index else -1}, with_indices=True)
        splits = datasets.DatasetDict(train=train, dev=table([20]), extra=table([30]))
        splits.save_to_disk(tmp_path, num_shards={"train": 2})
        training, heldout = divided(tmp_path)
        assert [label for _, label, _ in contents(training)] == [None, "odd", "even", "odd"] and numbers(heldout) == [
            20
        ]
        next(tmp_path.glob("train/data-00001*")).unlink()
        with pytest.raises(UserError, match=r"data-00001-of-00002\.arrow cannot be read"):
            open_set(tmp_path, strict=True)

    @pytest.mark.parametrize("form", ["arrow", "parquet", "hub"])
    def test_tables_with_splits(self, tmp_path, form, monkeypatch):
        splits, where = datasets.DatasetDict(train=table(range(7)), validation=table([20, 21])), {"data_dir": tmp_path}
        if form == "parquet":
            (tmp_path / "data").mkdir()
            for name, split in splits.items():
                split.to_parquet(tmp_path / "data" / f"{name}-00000-of-00001.parquet", batch_size=2)
        else:
            splits.save_to_disk(tmp_path, num_shards={"train": 2})
            datasets.load_from_disk(tmp_path)["train"].filter(lambda row: True)  # Leaves a cache file there.
        if form == "hub":
            monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: datasets.load_from_disk(tmp_path))
            where = {"data_dir": "someone/digits", "type": "hf"}
        training, heldout = divided(**where, shuffle_buffer=1)
        assert contents(training) == [(value, ["even", "odd"][value % 2], f"né {value}") for value in range(7)]
        assert numbers(heldout) == [20, 21]

    def test_other_column_names(self, tmp_path):
        table([5]).rename_columns({"image": "photo", "text": "title"}).to_parquet(tmp_path / "a.parquet")
        with pytest.raises(UserError, match=r"columns are photo, label, title.*image_column"):
            open_set(tmp_path)
        assert contents(open_set(tmp_path, params={"image_column": "photo", "text_column": "title"})) == [
            (5, "odd", "né 5")
        ]


class TestDamage:
    def test_pictures_and_shards_are_named_counted_and_skipped(self, tmp_path, caplog):
        write(tmp_path / "f" / "1.png", numbered(1))
        write(tmp_path / "f" / "cut.png", numbered(2)[:45])
        write(tmp_path / "f" / "text.jpg", b"<html>")
        write_shard(tmp_path / "w" / "cut.tar", range(10, 20))
        os.truncate(tmp_path / "w" / "cut.tar", (tmp_path / "w" / "cut.tar").stat().st_size // 2 // 512 * 512)
        write(tmp_path / "w" / "noise.tar", b"no tar" * 200)
        with (tmp_path / "w" / "one.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
            tar.write({"__key__": "inner", "png": b"nothing"})
        write(tmp_path / "t" / "cut.parquet", b"PAR1")
        table([30]).to_parquet(tmp_path / "t" / "whole.parquet")
        mix = [{"data_dir": str(tmp_path / name)} for name in "fwt"]
        images = open_set(mix=mix)
        found = numbers(images)
        assert found == [1, *range(10, found[-2] + 1), 30] == numbers(images) and 10 < found[-2] < 19
        names = ["cut.png", "text.jpg", "cut.tar", "noise.tar", "inner.png in", "cut.parquet"]
        assert len(images.skipped.reasons) == len(caplog.records) == 6 and all(name in caplog.text for name in names)
        for part, name in zip(mix, ("cut.png", "cut.tar", "cut.parquet"), strict=True):
            with pytest.raises(UserError, match=f"{name} cannot be read"):
                numbers(open_set(mix=[part], strict=True))

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({}, "dataset.data_dir is not set"),
            ({"data_dir": "empty"}, "holds no files to read"),
            ({"data_dir": "nowhere"}, "there is no folder nowhere"),
            ({"data_dir": "packed"}, "gunzip"),
            ({"data_dir": ".", "subsets": ["emtpy"]}, "Did you mean 'empty'?"),
            ({"data_dir": ".", "split": "val", "splits": ["empty"]}, "are both set"),
            ({"mix": [{"data_dir": "."}], "split": "val"}, "Set those for each set"),
            ({"mix": [{"mix": [{"data_dir": "empty"}]}]}, "dataset.mix[0].mix[0].data_dir"),
        ],
    )
    def test_a_set_that_is_not_there(self, tmp_path, monkeypatch, settings, message):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "empty").mkdir()
        write(tmp_path / "packed" / "0.tar.gz", b"")
        with pytest.raises(UserError, match=re.escape(message)):
            open_set(**settings)


class TestOrder:
    @given(st.lists(st.integers(0, 9), max_size=6), st.sets(st.integers(1, 30)), st.integers(0, 12))
    def test_each_epoch_has_every_sample_once(self, sizes, excluded, buffer):
        bounds = np.cumsum([0, 1, *sizes])
        kept = [index for index in range(bounds[-1]) if index not in excluded]
        shuffle = Shuffle(bounds, np.setdiff1d(np.arange(bounds[-1]), kept), buffer, seed=1)
        for epoch in (2, 0):
            assert sorted(shuffle[epoch * len(kept) + place] for place in range(len(kept))) == kept

    def test_the_buffer_mixes_a_few_shards_and_epochs_differ(self):
        shuffle = Shuffle(np.arange(0, 1001, 50), np.zeros(0, int), 100, seed=0)
        first, second = ([shuffle[start + place] for place in range(100)] for start in (0, 1000))
        assert len({index // 50 for index in first}) == len({index // 50 for index in first[:20]}) == 2
        assert set(first) != set(second)

    @pytest.mark.parametrize("form", ["save_to_disk", "to_parquet"])
    def test_a_table_sorted_by_class_is_shuffled_over_all_rows(self, tmp_path, form):
        rows = datasets.Dataset.from_dict({"image": [b""] * 30_000, "label": np.arange(30_000) // 30})
        getattr(rows, form)(tmp_path / "set.parquet")
        picks = open_set(tmp_path).next_picks([0], 1024)
        assert len({index // 30 for _, index in picks}) == pytest.approx(650, abs=30)

    def test_an_epoch_of_a_mix_is_the_weighted_mean_of_its_sets(self, tmp_path):
        for name, count in (("a", 10), ("b", 30)):
            write_shard(tmp_path / name / "0.tar", range(count))
        a, b = ({"data_dir": str(tmp_path / name)} for name in "ab")
        mixes = ([a], [a, b], [a | {"weight": 3}, b], [a, {"mix": [a, b]}])
        assert [open_set(mix=mix).epoch_size for mix in mixes] == [10, 20, 15, 25]

    def test_a_nested_mix_keeps_its_weights(self, tmp_path):
        for value in range(3):
            write(tmp_path / str(value) / "0.png", numbered(value))
        a, b, c = ({"data_dir": str(tmp_path / str(value))} for value in range(3))
        images = open_set(mix=[a | {"weight": 3}, {"mix": [b, {"weight": 4, "mix": [c]}]}])
        assert Counter(numbers(images, images.next_picks([0, 0, 0], 100))) == {0: 75, 1: 5, 2: 20}
