"""Texts, the character model, and truncated backpropagation."""

import math

import numpy as np
import pytest

import tinygrad_rnn as tr
from tinygrad_rnn import nn
from tinygrad_rnn.tasks import text as texts
from tinygrad_rnn.tasks.char_model import CharModel
from tinygrad_rnn.tasks.char_settings import Settings
from tinygrad_rnn.tasks.char_trainer import Trainer
from tinygrad_rnn.tasks.text import Corpus, Vocabulary, read_text, stretches

TEXT = "“Кошка”, 猫 and 🐈\nwas here.\n" * 8


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_endings_do_not_reach_the_model(tmp_path, bom, ending):
    (tmp_path / "a.txt").write_bytes((bom + TEXT.replace("\n", ending)).encode())
    assert read_text(tmp_path / "a.txt") == TEXT


def test_gutenberg_text_is_normalized(data):
    symbols = Corpus(read_text(data / "alice-gutenberg-11-0.txt")).vocabulary.symbols
    assert "“" in symbols and "\r" not in symbols and "\ufeff" not in symbols


@pytest.mark.parametrize(
    ("encoding", "text"), [("utf-16", TEXT), ("utf-16-le", "plain"), ("cp1252", "café")]
)
def test_non_utf8_text_requires_encoding(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        read_text(tmp_path / "a.txt")
    assert read_text(tmp_path / "a.txt", encoding) == text


def test_text_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 10)
    (tmp_path / "a.txt").write_text("eleven long")
    with pytest.raises(ValueError, match="limit is 10"):
        read_text(tmp_path / "a.txt")
    with pytest.raises(ValueError, match="limit is 20,000"):
        Corpus("".join(map(chr, range(0x4E00, 0x4E00 + 20_001))))


@pytest.mark.parametrize("symbols", [2, 255, 256, 257])
def test_tail_split_holds_out_the_last_tenth(symbols):
    text = "".join(chr(0x1F300 + i % symbols) for i in range(1000))
    corpus = Corpus(text, split="tail")
    symbol_array = np.array(list(corpus.vocabulary.symbols))
    assert "".join(symbol_array[corpus.training]) == text[:900]
    assert "".join(symbol_array[corpus.validation]) == text[900:]


@pytest.mark.parametrize("word_count", [300, 5000])
def test_interleaved_split_partitions_a_sorted_list_into_whole_lines(word_count):
    words = [f"{index:04}" for index in range(word_count)]
    corpus = Corpus("\n".join(words) + "\n")
    symbols = np.array(list(corpus.vocabulary.symbols))
    training, validation = (
        "".join(symbols[x]).split() for x in (corpus.training, corpus.validation)
    )
    assert sorted(training + validation) == words
    counts, _ = np.histogram([int(word) for word in validation], 5, (0, word_count))
    assert counts == pytest.approx([word_count / 50] * 5, abs=2)
    assert len({word[-1] for word in validation}) == 10


def test_a_text_longer_than_one_chunk():
    text = "ab" * 2**19 + "ca"
    assert Vocabulary.of(text).encode(text)[-4:].tolist() == [0, 1, 2, 0]


def test_stretches_are_evenly_spaced_and_wrap_around():
    assert stretches(np.arange(10), 2, 3, 4).T.tolist() == [[3, 4, 5, 6], [8, 9, 0, 1]]


def create_model(**options):
    return CharModel(Vocabulary.of(TEXT), embedding=4, hidden=8, layers=2, **options)


def test_unseen_prompt_characters_are_named():
    with pytest.raises(ValueError, match="lacks 'Z', 'é'"):
        create_model().sample("was é Z")


def test_the_score_carries_the_state_across_windows(device):
    model = create_model(dropout=0.5)
    ids = model.vocabulary.encode(TEXT)
    score = model.score(ids, window=7)
    assert score == pytest.approx(model.eval().loss(ids[:, None])[0].item(), rel=1e-6)
    model.output.weight.assign(0), model.output.bias.assign(0)
    assert model.score(np.tile(ids, 20), 500) == pytest.approx(math.log(len(model.vocabulary)))


def test_state_is_carried_and_gradient_is_truncated(device):
    corpus = Corpus(TEXT)
    trainer = Trainer(Settings(embedding=4, hidden=8, window=5, batch=3), corpus.vocabulary)
    model, ids = trainer.model, stretches(corpus.training, 3, 0, 11)
    trainer.loss_at(0, corpus.training)
    truncated = trainer.loss_at(1, corpus.training)
    untruncated = nn.cross_entropy(model(ids[:-1])[0][5:], ids[6:])
    assert truncated.item() == pytest.approx(untruncated.item(), rel=1e-6)

    only_earlier = sorted(set(ids[:5].flat) - set(ids[5:-1].flat))
    truncated_grad, full_grad = [
        tr.grad(y, [model.embedding.weight])[0].numpy() for y in (truncated, untruncated)
    ]
    assert not truncated_grad[only_earlier].any() and full_grad[only_earlier].any()
