"""Made-up files in the layouts that LEAF's scripts write for its six sets."""

import gzip
import json

import numpy as np
import pytest
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import datasets


def save(path, **users):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }
    path.write_text(json.dumps(content))
    return path


def words(source, tokens):
    return [" ".join(source.class_names[token] for token in row).strip() for row in tokens]


@pytest.mark.parametrize("last", [[], ["training"], ["test"]])
def test_sent140s_input_is_the_tweet(tmp_path, last):
    rows = [["1467", "Mon Apr 06 2009", "NO_QUERY", "ann", tweet, *last] for tweet in ("so good", "so so good", "42")]
    source = datasets.from_path(save(tmp_path / "a.json", ann=(rows, [1, 0, 1])))
    assert source.encoding.inputs["words"] == ["so", "good"]
    assert source.train["x"][:, :3].tolist() == [[2, 3, 0], [2, 2, 3], [1, 0, 0]]
    with pytest.warns(UserWarning, match="knows none of these words"):
        source.encoding.transform(["quite another language"])


@pytest.mark.parametrize("row", [["a", "fine", "day"], ["a", "fine", "day", "for", "it"], ["1", "2", "3", "4", "NA"]])
def test_no_field_is_picked_from_other_lists(tmp_path, row):
    with pytest.raises(fj.UsageError, match="neither numbers, nor one text"):
        datasets.from_path(save(tmp_path / "a.json", ann=([row, row], [0, 1])))


def test_a_small_sample_of_femnist_has_classes(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(80, 784)) / 255
    path = save(tmp_path / "a.json", f0000_14=(x.tolist(), [index % 62 for index in range(80)]))
    source = datasets.from_path(path, shape=(28, 28, 1))
    assert source.train["y"].tolist() == [index % 62 for index in range(80)]
    np.testing.assert_allclose(source.train["x"].reshape(80, -1), x, rtol=1e-6)


def test_synthetic_gzipped(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 60))
    plain = save(tmp_path / "data.json", **{"0": (x.tolist(), [0, 4, 4, 0])})
    (tmp_path / "data.json.gz").write_bytes(gzip.compress(plain.read_bytes()))
    source = datasets.from_path(tmp_path / "data.json.gz")
    np.testing.assert_allclose(source.train["x"], x, rtol=1e-6)
    assert source.class_names == ("0", "4")


def test_shakespeares_windows_are_told_from_labelled_sequences(tmp_path):
    text = "what a piece of work"
    windows = [text[start : start + 8] for start in range(12)]
    source = datasets.from_path(save(tmp_path / "a.json", HAMLET=(windows, list(text[8:]))))
    assert "".join(source.class_names[token] for token in source.train["y"][:, -1]) == text[8:]
    assert datasets.from_path(save(tmp_path / "b.json", lab=(["ac gt", "gt ac"], ["0", "1"]))).class_names == ("0", "1")


def test_one_odd_window_does_not_change_the_task(tmp_path):
    with pytest.raises(fj.UsageError, match="' to b ' of 6 characters"):
        datasets.from_path(save(tmp_path / "a.json", HAMLET=([" to b ", "o be", " be "], ["e", " ", "o"])))
    source = datasets.from_path(save(tmp_path / "a.json", HAMLET=(["to\xa0b", "o be\u0301"], ["e", " "])))
    assert source.class_names == ("", " ", "b", "e", "o", "t", "\xe9")


def test_shakespeares_test_windows_do_not_overlap_those_that_are_trained_on(tmp_path):
    texts = ["".join(map(chr, range(start, start + 28))) for start in range(200, 500, 30)]
    users = {text[0]: ([text[at : at + 8] for at in range(20)], list(text[8:])) for text in texts}
    data = datasets.federate(datasets.from_path(save(tmp_path / "a.json", **users)), datasets.natural(), test=0.2)
    assert data.test.num_examples == 40
    assert not np.intersect1d(data.train.examples["y"], data.test.examples["y"]).size


def test_celebas_pictures_are_found_beside_its_splits(tmp_path):
    save(tmp_path / "train/a.json", **{"2880": (["000001.jpg", "000002.jpg"], [1.0, 0.0])})
    save(tmp_path / "test/a.json", **{"2880": (["000003.jpg"], [1.0])})
    with pytest.raises(fj.UsageError, match=f"Put those in {tmp_path}/raw/img_align_celeba"):
        datasets.from_path(tmp_path)
    (folder := tmp_path / "raw/img_align_celeba").mkdir(parents=True)
    for index in (1, 2, 3):
        Image.new("RGB", (178, 218), (50 * index,) * 3).save(folder / f"00000{index}.jpg")
    source = datasets.from_path(tmp_path)
    assert source.train["x"].shape == (2, 84, 84, 3)
    assert (source.train["x"][:, 0, 0, 0].tolist(), source.test["x"].max()) == ([50, 100], 150)
    assert (source.train["y"].tolist(), source.client_names) == ([1, 0], ("2880",))


def comment(*tokens):
    padded = ["<BOS>", *tokens, "<EOS>", *["<PAD>"] * 8]
    starts = range(0, len(tokens) + 1, 3)
    targets = [padded[start + 1 : start + 4] for start in starts]
    counts = [[int(token != "<PAD>") for token in row] for row in targets]
    return [padded[start : start + 3] for start in starts], {"target_tokens": targets, "count_tokens": counts}


def test_reddits_next_words_train_and_predict(tmp_path):
    both = list(zip(comment("a", "b", "c", "d"), comment("a"), strict=True))
    save(tmp_path / "reddit/train/a.json", ann=both, bob=both)
    save(tmp_path / "reddit/test/a.json", bob=list(zip(comment("a", "new"), strict=True)))
    source = datasets.from_path(tmp_path / "reddit")
    assert words(source, source.train["x"][:3]) == ["<BOS> a b", "c d <EOS>", "<BOS> a <EOS>"]
    assert words(source, source.train["y"][:3]) == ["a b c", "d <EOS>", "a <EOS>"]
    assert (words(source, source.test["y"]), source.test_clients.tolist()) == (["a <UNK> <EOS>"], [1])
    assert source.undeclared.words
    settings = "model.hidden=8", "algorithm.learning_rate=1", "rounds=30", "execution.devices=1"
    run = fj.run(f"data.path={tmp_path / 'reddit'}", *settings, out=tmp_path / "run")
    assert run.predict(["<BOS> a b"])[0, 0] == "a"


def test_reddits_plain_comments(tmp_path):
    about = {"subreddit": "news", "created_utc": 1, "score": 2}
    source = datasets.from_path(save(tmp_path / "a.json", ann=(["so it goes"], [about])))
    assert words(source, source.train["y"]) == ["so it goes <EOS>"]


def test_a_user_who_is_written_twice_is_not_lost(tmp_path):
    own = '"ann": {"x": [[1], [2]], "y": [0, 1]}'
    (tmp_path / "a.json").write_text(f'{{"user_data": {{{own}, {own}}}}}')
    with pytest.raises(fj.UsageError, match="two entries named 'ann'"):
        datasets.from_path(tmp_path / "a.json")
