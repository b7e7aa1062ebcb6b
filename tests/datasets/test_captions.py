"""Each picture gets its own caption or label, and every file, row and column is accounted for."""

import contextlib
import csv
import io
import json
import random
import tarfile
import unicodedata

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import webdataset
from pictures import numbered, png, square, write
from PIL import Image
from test_image_sets import contents, divided, open_set, saved, table, write_shard

import dreamloom
from dreamloom import UserError
from dreamloom.cli.datasets import inspect
from dreamloom.datasets.images.decode import CorruptError, decode_picture
from dreamloom.report.formatting import render

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
STEMS = ["0", "10", "a", "a b", "é", "my.photo.1", "my.photo.2", "sub/0", "sub/deep/x", "IMG_1", "null", "1e3"]
WORDS = ["a", "café", '"quoted"', "x,y", "p;q", "<b>", "NA", "猫", "it's", "#1"]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def write_files(root, members):
    for name, content in members:
        write(root / name, content)


def invent(seed):
    """Rows of a picture's number, name, label and caption."""
    rng = random.Random(seed)
    stems = rng.sample(STEMS, rng.randint(3, len(STEMS)))
    return [
        (number, f"{stem}.png", rng.choice(["cat", "dog", "sea lion"]), " ".join(rng.choices(WORDS, k=3)))
        for number, stem in enumerate(stems)
    ]


def expected(rows):
    return [(number, label, text) for number, _, label, text in rows]


def groups(images, unit, status):
    account = images.parts[0].source.account.to_json()
    return {group["reason"]: group["count"] for group in account.get(unit, {status: []})[status]}


def assert_all_files_are_counted(images, count):
    source = images.parts[0].source
    units = [each.to_json().get("files", {}) for each in (source.account, source.unselected)]
    assert sum(group["count"] for unit in units for each in unit.values() for group in each) == count


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("container", ["tar", "folder"])
def test_sidecars_in_any_order_and_under_any_name(tmp_path, container, seed):
    rows, rng, members = invent(seed), random.Random(seed), []
    for number, name, label, text in rows:
        stem = rng.choice([name, name.removesuffix(".png")])
        members.append((name, numbered(number)))
        if seed % 2:
            members.append((f"{stem}.json", json.dumps({"Caption": text, "label": label, "url": "x"}).encode()))
        else:
            members += [(stem + rng.choice([".txt", ".TXT", ".caption"]), text.encode())]
            members += [(f"{stem}.cls", label.encode())]
    rng.shuffle(members)
    write_tar(tmp_path / "0.tar", members) if container == "tar" else write_files(tmp_path, members)
    for _ in ("scanned", "from the stored index"):
        images = open_set(tmp_path)
        assert sorted(contents(images)) == expected(rows)
        assert groups(images, "samples", "used") == {"with a caption and a label": len(rows)}
        assert_all_files_are_counted(images, len(members) + (container == "tar"))


@pytest.mark.parametrize("seed", range(3))
def test_shards_read_as_webdataset_reads_them(tmp_path, seed):
    rng = random.Random(seed)
    with (tmp_path / "0.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
        for number in range(20):  # Keys repeat, as in shards that were joined.
            parts = {"png": numbered(number), "cls": rng.randrange(5), "json": {"caption": rng.choice(WORDS)}}
            tar.write({"__key__": f"part/{number % 7}"} | dict(rng.sample(list(parts.items()), 3)))
    theirs = webdataset.WebDataset(f"file:{tmp_path / '0.tar'}", shardshuffle=False).decode("rgb8")
    assert contents(open_set(tmp_path)) == [(s["png"][0, 0, 0], str(s["cls"]), s["json"]["caption"]) for s in theirs]


def test_the_listing_of_a_set_that_was_read_correctly_is_as_released(tmp_path):
    write_shard(tmp_path / "w" / "0.tar", range(3))
    write_files(tmp_path / "f", [("a.png", numbered(1)), ("a.txt", b"one"), ("b.heic", b"x")])
    table([5]).to_parquet(tmp_path / "t" / "a.parquet")
    assert [open_set(tmp_path / name).listing[0][0] for name in "wft"] == [
        "08e025fa0cc79f1a5932449a115b382d",
        "9eeab22bc9309a72a068aac2b5dee29d",
        "e586f7dd9327cc5f84e998098d654fb0696d616765",
    ]


def test_sidecars_in_another_case_form_or_folder(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é")
    pictures = ["images/a.png", "images/a.jpg", "images/b.png", f"images/{decomposed}.png", "images/c.png"]
    texts = {"images/a.txt": "jpg", "images/a.png.txt": "png", "captions/b.txt": "b", "images/É.txt": "e"}
    write_files(tmp_path, [(name, numbered(number)) for number, name in enumerate(pictures)])
    write_files(tmp_path, [(name, text.encode()) for name, text in (texts | {"labels/c.txt": "0 0.5 0.5"}).items()])
    assert [text for *_, text in sorted(contents(open_set(tmp_path)))] == ["png", "jpg", "b", "e", None]


def write_table(path, rows):
    if path.suffix in (".csv", ".tsv", ".txt"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, rows[0], delimiter={".csv": ";", ".tsv": "\t", ".txt": ","}[path.suffix])
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet", "a.tsv", "b.json", "c.txt"])
def test_a_table_in_any_order_and_with_any_spelling_of_paths(tmp_path, name, seed):
    rows = invent(seed)
    write_files(tmp_path, [(path, numbered(number)) for number, path, *_ in rows])
    spell = [str, "./{}".format, "/home/me/set/{}".format, lambda path: path.replace("/", "\\").upper()][seed]
    column = ["file_name", "Image_Path", "path", "where"][seed]
    listed = [{"width": 4, column: spell(path), "text": text, "label": label} for _, path, label, text in rows]
    listed.append(listed[0] | {column: "missing.png"})
    write_table(tmp_path / name, random.Random(seed).sample(listed, len(listed)))
    images = open_set(tmp_path)
    assert sorted(contents(images)) == expected(rows)
    assert groups(images, "rows", "used") == {"captions and labels": len(rows)}
    assert groups(images, "rows", "skipped") == {"naming no picture, or several": 1}
    assert "(width)" in images.parts[0].source.account.describe_skipped()
    assert_all_files_are_counted(images, len(rows) + 1)


def test_an_image_folder_reads_as_datasets_reads_it(tmp_path):
    for split, rows in (("train", invent(1)), ("validation", invent(2))):
        first = 0 if split == "train" else 100
        write_files(tmp_path / "set" / split, [(path, numbered(first + number)) for number, path, *_ in rows])
        write_table(tmp_path / "set" / split / "metadata.jsonl", [{"file_name": r[1], "text": r[3]} for r in rows])
    theirs = datasets.load_dataset("imagefolder", data_dir=str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    for ours, split in zip(divided(tmp_path / "set"), ("train", "validation"), strict=True):
        found = sorted((number, text) for number, _, text in contents(ours))
        assert found == sorted((row["image"].getpixel((0, 0))[0], row["text"]) for row in theirs[split])


COCO = {
    "images": [{"id": 7, "file_name": "1.png"}, {"id": 8, "file_name": "2.png"}],
    "annotations": [
        {"image_id": 8, "caption": "b b"},
        {"image_id": 7, "caption": "a a"},
        {"image_id": 7, "caption": "-"},
    ],
}


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("annotations/captions.json", json.dumps(COCO), False),
        ("captions.json", '{"2.png": ["b b", "-"], "1.png": "a a"}', False),
        ("meta.json", '{"2": {"caption": "b b"}, "1": {"caption": "a a"}}', False),
        ("tokens.txt", "1.png#0\ta a\n1.png#1\t-\n2.png#0\tb b\n", False),
        ("list.csv", "My pictures\n\nFile,Caption\n1.png,a a\n\n2.png,b b\n", False),
        ("labels.csv", "id,label\n2,5.0\n1,3.0\n", True),
        ("labels.csv", "1.png,3\n2.png,5\n", True),
        ("labels.json", '{"1.png": 3, "2.png": 5}', True),
    ],
)
def test_other_usual_lists(tmp_path, name, content, labels):
    write_files(tmp_path, [("1.png", numbered(1)), ("2.png", numbered(2)), (name, content.encode())])
    assert contents(open_set(tmp_path)) == (
        [(1, "3", None), (2, "5", None)] if labels else [(1, None, "a a"), (2, None, "b b")]
    )


def test_a_row_never_lands_on_another_picture_of_the_same_name(tmp_path):
    names = ["train/cat/0.png", "train/dog/0.png", "train/dog/1.png", "val/cat/0.png"]
    write_files(tmp_path, [(name, numbered(number)) for number, name in enumerate(names)])
    write(tmp_path / "val.csv", b"file,text\n0.png,held out\n")
    write(tmp_path / "train.csv", b"file,text\n0.png,ambiguous\ncat/1.png,missing\ndog/0.png,own\n")
    training, heldout = divided(tmp_path)
    assert [text for *_, text in contents(training) + contents(heldout)] == [None, "own", None, "held out"]


def test_stated_labels_and_class_folders(tmp_path):
    write_files(tmp_path, [(f"{'ab'[number // 3]}/{number}.png", numbered(number)) for number in range(6)])

    def source_with(labels):
        write_table(tmp_path / "labels.csv", [{"file": f"{n}.png", "label": each} for n, each in enumerate(labels)])
        return open_set(tmp_path).parts[0].source

    assert source_with("xxxyyy").labels == source_with("xy").labels == ("a", "b")
    source = source_with("xyxyxy")
    assert source.labels == ("x", "y")
    source.keep_classes(["a", "b"])  # as for a run that was trained on the folders
    assert source.label_and_text(4) == ("b", None)


def test_a_selected_column_must_exist_and_a_broken_metadata_file_stops_the_run(tmp_path):
    write_files(tmp_path, [("a.png", numbered(1)), ("metadata.csv", b"file_name,blip,text\na.png,chosen,usual\n")])
    assert contents(open_set(tmp_path, params={"text_column": "BLIP"})) == [(1, None, "chosen")]
    with pytest.raises(UserError, match=r"no column 'blib'\. Its columns are .*blip"):
        open_set(tmp_path, params={"text_column": "blib"})
    write(tmp_path / "metadata.csv", b"file_name,text\na.png,one, two\n")
    with pytest.raises(UserError, match=r"metadata\.csv cannot be read: line 2 has 3 cells"):
        open_set(tmp_path)


def test_shards_beside_their_tables_of_metadata(tmp_path):
    write_shard(tmp_path / "00000.tar", [1])
    write_table(tmp_path / "00000.parquet", [{"url": "x", "caption": "y"}])
    images = open_set(tmp_path)
    assert contents(images) == [(1, "1", "né 1")] and groups(images, "files", "skipped") == {".parquet, not read": 1}


def test_table_cells_of_other_types_and_classes_that_disagree(tmp_path):
    kinds = datasets.ClassLabel(names=["p", "q"])
    columns = {"image": [numbered(1)], "kind": [1], "json": [{"caption": "inner"}], "width": [4]}
    datasets.Dataset.from_dict(columns).cast_column("kind", kinds).to_parquet(tmp_path / "a" / "0.parquet")
    images = open_set(tmp_path / "a")
    assert contents(images) == [(1, "q", "inner")] and "(width)" in images.parts[0].source.account.describe_skipped()
    swapped = datasets.Dataset.from_dict(columns).cast_column("kind", datasets.ClassLabel(names=["q", "p"]))
    swapped.to_parquet(tmp_path / "a" / "1.parquet")
    with pytest.raises(UserError, match="other class names"):
        open_set(tmp_path / "a")
    write_table(tmp_path / "b.parquet", [{"jpg": numbered(2), "txt": "né".encode()}])
    assert contents(open_set(tmp_path / "b.parquet")) == [(2, None, "né")]


def test_what_is_passed_over_is_counted_by_kind_and_logged(tmp_path, caplog):
    photos = [("1.HEIC", b"x"), ("2.heic", b"x")]
    write_files(tmp_path / "only", photos)
    with pytest.raises(UserError, match=r"2 file\(s\): \.heic, not read; convert to JPEG"):
        open_set(tmp_path / "only")
    members = [*photos, ("a.png", numbered(1)), ("b.png", b"\0\0\0\x18ftypheic")]
    write_files(tmp_path / "f", members)
    write_tar(tmp_path / "w" / "0.tar", members)
    images = open_set(mix=[{"data_dir": str(tmp_path / name)} for name in "fw"])
    images.log_inventory()
    assert len(contents(images)) == 2 == caplog.text.count("2 file(s): .heic") == caplog.text.count("is a HEIC")


@pytest.mark.parametrize("name", ["a.png", "0.tar", "a.parquet", "a.arrow", "metadata.jsonl", "metadata.parquet"])
def test_lfs_pointers_are_named(tmp_path, name):
    write_files(tmp_path, [(name, LFS), *[("a.png", numbered(1))] * name.startswith("metadata")])
    with pytest.raises(UserError, match="git lfs pull"):
        open_set(tmp_path)


def test_lfs_pointers_among_fetched_files_are_named(tmp_path):
    write_files(tmp_path, [("a.png", numbered(1)), ("b.png", LFS), ("c.png", numbered(3)), ("c.txt", LFS)])
    images = open_set(tmp_path)
    assert contents(images) == [(1, None, None)]
    assert ["git lfs pull" in reason for reason in images.skipped.reasons.values()] == [True, True]


def tiff(values, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, values, **options)
    return content.getvalue()


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *((dtype, 0, 1) for dtype in ("f2", "f4", ">f4", "f8")),
        *((dtype, 0, 255) for dtype in ("u1", "f4", "i4")),
        *((dtype, 0, 65535) for dtype in ("u2", ">u2", "f4")),
        ("f4", -1, 1),
        ("f4", 1000, 1010),
        ("i2", -1000, 3000),
        ("u4", 0, 4e9),
    ],
)
def test_a_tiff_of_any_sample_type_shows_its_picture(dtype, black, white, colour):
    shown = np.random.default_rng(0).integers(0, 256, (6, 5, 3) if colour else (6, 5))
    shown.flat[:2] = 0, 255
    content = tiff((black + shown / 255 * (white - black) + 1e-9).astype(dtype), photometric=2 if colour else 1)
    np.testing.assert_allclose(decode_picture(content), np.broadcast_to(shown.reshape(6, 5, -1), (6, 5, 3)), atol=1)


def test_tiff_tags_and_special_values():
    ramp = np.float32([[0.2, 0.4, np.nan]])
    assert decode_picture(saved(Image.fromarray(ramp), "tiff"))[0, :, 0].tolist() == [51, 102, 0]
    assert decode_picture(tiff(np.uint16([[0, 65535]]), photometric="miniswhite"))[0, :, 0].tolist() == [255, 0]
    planes = np.float32([0.2, 0.4, 1]).reshape(3, 1, 1) * np.ones((3, 2, 5), np.float32)
    turned = decode_picture(tiff(planes, photometric="rgb", planarconfig="separate", extratags=[(274, "H", 1, 6)]))
    assert turned.shape == (5, 2, 3) and turned[0, 0].tolist() == [51, 102, 255]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        replacement = rng.choice([b"", rng.randbytes(2), b"[", b"{}", b'"', b"\n", b",", b"null", b"-1", b"\\ud800"])
        content[start : start + rng.choice([0, 1, len(replacement), 30])] = replacement
    return bytes(content[: rng.choice([None, None, rng.randrange(len(content) + 1)])])


def nonsense(rng, depth=3):
    keys = ["file_name", "text", "label", "images", "annotations", "id", "image_id", "a.png", "path", ""]
    if depth and rng.random() < 0.7:
        values = [nonsense(rng, depth - 1) for _ in range(rng.randrange(4))]
        return values if rng.random() < 0.4 else {rng.choice(keys): value for value in values}
    return rng.choice([None, True, 1, 2.5, float("nan"), "", "a.png", "a", "../\0", "²", "\ud800"])


@pytest.mark.parametrize("name", ["a.json", "a.cls", "metadata.jsonl", "metadata.csv", "captions.json", "0.tar"])
def test_damaged_files_give_samples_or_a_user_error(tmp_path, name):
    rng, row = random.Random(name), json.dumps({"file_name": "a.png", "text": "x y", "label": 1}).encode()
    if name == "0.tar":
        write_tar(tmp_path / name, [("a.png", numbered(1)), ("a.json", row), ("a.cls", b"1"), ("b.png", numbered(2))])
        whole = (tmp_path / name).read_bytes()[:5120]
    else:
        write(tmp_path / "a.png", numbered(1))
        whole = {"a.cls": b"12", "metadata.csv": b"file_name,text,label\na.png,x y,1\n"}.get(name, row)
    opened = 0
    for attempt in range(150):
        invented = "json" in name and attempt % 2
        write(tmp_path / name, json.dumps(nonsense(rng)).encode() if invented else mutated(whole, rng))
        with contextlib.suppress(UserError):
            for _, label, text in contents(open_set(tmp_path, shared_tmpdir=str(tmp_path / f".{attempt}"))):
                opened += bool(f"{label} {text}".encode())
    assert opened


def test_damaged_pictures_decode_or_are_corrupt():
    rng, corrupt = random.Random(0), 0
    for whole in (numbered(1), tiff(np.ones((4, 4, 3), np.float32), photometric="rgb"), tiff(np.ones((4, 4), "u2"))):
        for _ in range(100):
            try:
                assert decode_picture(mutated(whole, rng), (4, 4)).shape == (4, 4, 3)
            except CorruptError:
                corrupt += 1
    assert 0 < corrupt < 300


def test_inspect_shows_the_account_of_a_set_of_pictures(tmp_path):
    pictures = [("train/a.png", numbered(1)), ("train/b.png", b"cut"), ("val/c.png", numbered(3))]
    write_files(tmp_path / "f", [*pictures, ("train/d.heic", b"x")])
    write(tmp_path / "f" / "train" / "metadata.csv", b"file_name,text,author\na.png,a cat,me\nz.png,gone,me\n")
    summary = inspect(tmp_path / "f", None)
    assert [summary[key] for key in ("format", "pictures", "heldout", "unreadable")] == ["folder", 3, 1, 1]
    shown = render("dataset.txt", json.loads(json.dumps(summary)))
    for part in ("1 file(s): .heic", "1 row(s): naming no picture", "(author)", "'a cat'", "b.png: it is not a pic"):
        assert part in shown
    assert inspect(tmp_path / "f", ["dataset.params.text_column=author"])["captions"] == ["me"]
    write_shard(tmp_path / "w" / "0.tar", range(3))
    table(range(2)).to_parquet(tmp_path / "t" / "a.parquet")
    for path, count in (("w", 3), ("w/0.tar", 3), ("t", 2), ("t/a.parquet", 2)):
        assert inspect(tmp_path / path, None)["pictures"] == count


def test_training_takes_its_labels_from_a_table_and_logs_the_account(tmp_path, tiny, caplog):
    write_files(tmp_path / "set", [(f"{number}.png", png(square("red", number))) for number in range(12)])
    write_table(tmp_path / "set" / "metadata.jsonl", [{"file_name": f"{n}.png", "label": n % 2} for n in range(12)])
    write(tmp_path / "set" / "12.heic", b"x")
    with caplog.at_level("INFO"):
        settings = tiny | {"dataset.data_dir": str(tmp_path / "set")}
        run = dreamloom.train("generate", settings, tmp_path / "run", progress=False)
    assert "12 sample(s): with a label" in caplog.text and "1 file(s): .heic" in caplog.text
    assert run.sample(1, label=1).shape[0] == 1
