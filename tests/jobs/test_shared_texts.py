"""Lists of text from covey.share, which must behave as the lists did."""

import bisect
import copy
import heapq
import io
import json
import operator
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map
from torch.utils.data import DataLoader, Dataset

import covey

ODD = ["", "\0", "a\0b\0", "\ud800", "\ud83d\ude00", "\U0001f600", "caf\xe9", "\udcff\n"]
TEXTS = [*ODD, *(f"text {i}" for i in range(1000))]
ROWS = [(f"{i}.png", i % 3) for i in range(1000)] + [(b"\0\xff", None, 0.5, True), Path("a"), 2**70]


def extended_in_place(values):
    mine = same = [1]
    mine += values
    return mine is same, mine


def grown_in_a_loop(values):
    for index, value in enumerate(values):
        if index < 2:
            values.append(value)
    return index


USES = [
    *(len, bool, list, tuple, set, sorted, repr, max, hash, json.dumps, "".join, extended_in_place),
    *(copy.copy, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v)), lambda v: [*reversed(v)]),
    *map(operator.itemgetter, (0, -1, 5000, -5000, "a", 1.0, np.int64(3), torch.tensor(4), True)),
    *map(operator.itemgetter, (slice(2, 9), slice(None, None, -7), slice(9, 2))),
    lambda v: (isinstance(v, list), isinstance(v, tuple), "\0" in v, "no" in v, v.count("")),
    lambda v: (v == TEXTS, operator.eq(TEXTS, v), v != TEXTS, v == tuple(TEXTS), v == v),
    lambda v: (v < v[:3], v[:3] < v, v + v[:1], v[:1] + v, v + v, v * 2, 2 * v),
    lambda v: (v.index("text 5"), v.index("text 5", -1000, 99), bisect.bisect(v, "text 7")),
    lambda v: v.index("no"),
    lambda v: (random.Random(0).sample(v, 3), np.array(v, dtype=object).tolist()),
    lambda v: (random.Random(0).shuffle(v), np.random.default_rng(0).shuffle(v)),
    lambda v: (v.sort(key=len, reverse=True), v.pop(), v.copy()),
    lambda v: (v.extend(v), v.remove("\0")),
    lambda v: operator.iadd(v, v[:2]) is v,
    lambda v: operator.delitem(v, slice(5)),
    lambda v: type(v)(v[:2]),
    lambda v: (get := v.__getitem__, v.reverse(), get(0))[2],
    lambda v: (tree_map(str, v), tree_flatten_with_path(v)[0]),
    grown_in_a_loop,
]


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("items", [TEXTS, ROWS])
def test_a_shared_list_behaves_as_the_list_did(kind, items):
    def outcome(use, values):
        try:
            result = use(values)
        except (TypeError, IndexError, ValueError, AttributeError) as error:
            return type(error)
        return type(result), repr(result), list(values)

    for use in USES:
        shared = covey.share(kind(items))
        assert type(shared) is not kind
        assert outcome(use, shared) == outcome(use, kind(items)), USES.index(use)


def test_c_code_that_skips_the_methods_fails_with_the_way_out():
    with pytest.raises(TypeError, match=r"give it list\(...\)"):
        heapq.heapify(covey.share(list(TEXTS)))


def test_jobs_read_one_copy_and_keep_their_changes_to_themselves():
    texts = covey.share([f"{i:06}" * 100 for i in range(50_000)])

    def read(index):
        def private_megabytes():
            lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
            return next(int(line.split()[1]) for line in lines if "Anonymous" in line) / 1000

        before = private_megabytes()
        total = sum(map(len, texts))
        is_shared = type(texts) is not list and private_megabytes() - before < 5
        first, texts[0] = texts[0], index
        return total, is_shared, first, texts[:2]

    for index, found in enumerate(covey.map(read, range(2), max_jobs=1)):
        assert found == (30_000_000, True, "0" * 600, [index, "000001" * 100])


def test_a_data_sets_lists_reach_its_workers_and_return_as_lists():
    class Folder(Dataset):
        def __init__(self):
            self.samples = self.imgs = ROWS[:1000]
            self.parts = {"texts": (list(TEXTS), 1)}

        def __len__(self):
            return len(self.samples)

        def __getitem__(self, index):
            return self.samples[index]

    def load(folder):
        names, labels = next(iter(DataLoader(folder, 4, num_workers=1)))
        texts = folder.parts["texts"][0]
        return folder.samples is folder.imgs, type(texts) is list, [*names], labels.tolist(), texts

    folder = covey.share(Folder())
    assert type(folder.samples) is not list
    (found,) = covey.map(load, [folder])
    assert found == (True, False, ["0.png", "1.png", "2.png", "3.png"], [0, 1, 2, 0], TEXTS)
    assert type(found[-1]) is list
    torch.save(folder.samples, file := io.BytesIO())
    assert b"covey" not in file.getvalue()


def test_a_run_resumes_whether_or_not_its_texts_are_shared():
    def run(texts):
        return covey.map(lambda rows: (len(texts), random.random()), [tuple(texts)], dir="d")

    first = run(list(TEXTS))
    assert run(covey.share(list(TEXTS))) == first
    with pytest.raises(ValueError, match="texts"):
        run(covey.share([*TEXTS[:-1], "other"]))


def test_share_names_what_it_cannot_share(caplog):
    class Corpus:
        def __init__(self):
            self.rows = [{"text": f"{i:06}" * 100} for i in range(5000)]
            self.more = {"whole": "x" * 2_000_000, "array": np.array(self.rows[:9])}
            self.fine = [row["text"] for row in self.rows], np.ones(1_000_000), [{}]

    corpus = covey.share(Corpus())
    assert type(corpus.rows) is list
    (message,) = caplog.messages
    size = 4 if sys.version_info >= (3, 11) else 5  # since dicts were larger
    assert f"obj.rows (list, about {size} MB), obj.more['whole'] (str, about 2 MB). " in message
    caplog.clear()
    covey.share(corpus.fine)
    assert not caplog.messages


@pytest.mark.slow
def test_a_tokenizer_takes_a_shared_list():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "text", "7"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    texts = TEXTS[len(ODD) :]
    for plain in (texts, list(zip(texts, texts, strict=True))):
        assert tokenizer(covey.share(plain))["input_ids"] == tokenizer(plain)["input_ids"]
