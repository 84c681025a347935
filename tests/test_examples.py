"""Each example runs at a tiny size, and reports correct metrics."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.image import imread

import tinygrad_rnn as tr
from tinygrad_rnn import nn

EXAMPLES = Path(__file__).parents[1] / "examples"
SERIES = np.round(10 + 5 * np.sin(np.arange(60) / 2), 2)


@pytest.fixture
def import_example(tmp_path, monkeypatch):
    """Import an example by name, to be run in an empty directory."""
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run_example(import_example, device):
    """Run an example, check that it drew something, and return its result."""

    def run_example(name, options):
        result = import_example(name).main(f"--device {device} --hidden 8 {options}".split())
        assert imread(f"{name}.png")[..., :3].std() > 0.05
        return result

    return run_example


def write_series(values):
    pytest.importorskip("pandas")
    rows = [f"{1900 + t},{value}" for t, value in enumerate(values)]
    Path("s.csv").write_text("\n".join(["year,rain", *rows]))


def test_adding_problems_mark_one_number_in_each_half(import_example):
    xs, sums = import_example("adding").generate_batch(10, 4000, np.random.default_rng(0))
    assert (xs[:5, :, 1].sum(0) == 1).all() and (xs[5:, :, 1].sum(0) == 1).all()
    assert sums[0, 0] == pytest.approx(xs[xs[:, 0, 1] == 1, 0, 0].sum())
    assert np.mean((sums - 1) ** 2) == pytest.approx(
        import_example("adding").BASELINE_MSE, rel=0.05
    )


def test_adding_is_learned(run_example):
    assert run_example("adding", "--cell rnn --length 2 --steps 150") < 0.05


def test_copying_is_learned(run_example):
    assert run_example("copying", "--cell rnn --digits 1 --delay 1 --steps 60") > 0.6


def test_the_digits_to_copy_are_hidden_after_the_start(import_example):
    copying = import_example("copying")
    ids, targets = copying.generate_batch(3, 4, 5, np.random.default_rng(0))
    for column, digits in zip(ids.T, targets.T, strict=True):
        assert [copying.SYMBOLS[i] for i in column] == [*map(str, digits + 1), *"···!···"]


def test_characters_skips_absent_features(run_example):
    Path("t.txt").write_text('say "hi" $x$\n' * 80)
    results = run_example("characters", "t.txt --cell rnn --steps 2")
    assert list(results) == ["inside quotes", "position in the line"]


def test_text_features(import_example):
    results = import_example("characters").extract_features('a"b"(c)\n“d\n\ne')
    assert ["".join(str(int(x)) for x in feature) for feature in results.values()] == [
        "0110000011100",
        "0000110000000",
        "1234567012001",
    ]
    assert (
        import_example("characters").extract_features("‘I’m!’ a")["inside quotes"].tolist()
        == [1] * 5 + [0] * 3
    )


def test_unit_is_scored_on_held_out_half(import_example):
    feature, noise = np.random.default_rng(0).normal(size=(2, 2000))
    spurious = np.concatenate([feature[:1000], noise[1000:]])
    unit, r = import_example("characters").select_unit(
        feature, np.stack([0 * noise, spurious], axis=1)
    )
    assert unit == 1 and abs(r) < 0.1


def test_forecast_does_not_leak_future_values(run_example):
    options = "s.csv --cell rnn --window 4 --steps 30"
    write_series(SERIES)
    forecast, errors = run_example("forecast", options)
    assert errors["naive"] == pytest.approx(np.sqrt(np.mean(np.diff(SERIES)[-12:] ** 2)))
    assert errors["rnn"] < errors["naive"]

    write_series([*SERIES[:48], *SERIES[48:] + 100])  # the whole test period
    changed, _ = run_example("forecast", options)
    assert changed[0] == forecast[0] and (changed[1:] != forecast[1:]).all()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("forecast", "v\n1\n2\n3", "at least --window"),
        ("classify", "name,kind\na,b", "--text one of ['name', 'kind']"),
        ("classify", "text,label\na,", "line 2 needs a label"),
        ("classify", "text,label\na,x\nb,x", "1 different labels"),
        ("characters", "short", "has 5 characters"),
        ("chorales", "[1,", "is not JSON"),
        ("chorales", '{"train": [[[60], [60]]]}', '"valid"'),
        ("chorales", '{"train": [[[60], [20]]], "valid": [0], "test": [0]}', "train[0][1]"),
    ],
)
def test_invalid_files_are_rejected(import_example, name, content, message):
    if name in ("forecast", "classify"):
        pytest.importorskip("pandas")
    Path("data").write_text(content)
    with pytest.raises(ValueError, match=re.escape(message)):
        import_example(name).main(["data"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "--steps must be"),
        ("--cell nope", "no cell 'nope'"),
        ("-o missing/a.png", "cannot write"),
        ("-o a.txt", "--output must end in"),
    ],
)
def test_invalid_options_are_rejected_before_training(import_example, options, message):
    with pytest.raises(ValueError, match=message):
        import_example("adding").main(options.split())


def test_read_only_figure_is_rejected_before_training(import_example):
    Path("adding.png").touch(0o444)
    with pytest.raises(ValueError, match="read-only"):
        import_example("adding").main(["--length=2", "--steps=1"])


def test_a_script_reports_an_error_in_one_line(tmp_path):
    command = [sys.executable, EXAMPLES / "characters.py", "absent.txt"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1 and re.fullmatch(r"error: .*absent\.txt.*\n", process.stderr)


def test_no_text_is_on_both_sides_of_the_split(import_example):
    classify, rng = import_example("classify"), np.random.default_rng(0)
    examples = [(f"name{i % 50}", f"label{i % 3}") for i in range(200)]
    train, test = classify.split_examples(examples, rng)
    assert sorted(train + test) == sorted(examples) and len(test) == 40
    assert not {text for text, _ in train} & {text for text, _ in test}


def test_classify_learns_from_a_file(run_example):
    pytest.importorskip("pandas")
    rows = [f'"{"é" * (i % 3)}{i},{"ab"[i % 2]}",${i % 2}$' for i in range(100)]
    Path("c.csv").write_text("\n".join(["Text,Label", *rows]), encoding="utf-8")
    accuracy, baseline = run_example("classify", "c.csv --cell rnn --steps 30")
    assert accuracy == 1 and baseline <= 0.5


def test_padding_does_not_change_logits(import_example, device):
    model = import_example("classify").Classifier(nn.RNNCell, 8, ["abc"], 2)
    with tr.no_grad():
        alone, padded = model(["ab"]).numpy()[0], model(["ab", "abcabc"]).numpy()[0]
    np.testing.assert_allclose(padded, alone, atol=1e-6)


def test_chorale_nll_is_the_mean_over_predicted_steps(import_example, device):
    chorales = import_example("chorales")
    rolls = [chorales.make_piano_roll(p, "") for p in ([[21], [60, 64], []], [[108], [30]] * 4)]
    model = chorales.Model(nn.RNNCell, 8, 0.5, rolls).eval()
    with tr.no_grad():
        probabilities = np.concatenate([tr.sigmoid(model(roll[:-1])).numpy() for roll in rolls])
        targets = np.concatenate([roll[1:] for roll in rolls])
        expected = (
            -np.log(np.where(targets, probabilities, 1 - probabilities.astype(float))).sum() / 9
        )
        assert model.compute_nll(rolls) == pytest.approx(expected, rel=1e-4)


def test_test_split_does_not_affect_model_selection(run_example):
    pieces, results = [[[60, 64], [62]] * 3] * 2, []
    for test in pieces, [[[70], [71]]]:
        Path("c.json").write_text(json.dumps({"train": pieces, "valid": pieces, "test": test}))
        results.append(run_example("chorales", "c.json --cell rnn --steps 3"))
    assert results[0]["test"] == results[0]["valid"] == results[1]["valid"] < results[1]["test"]


def test_padding_does_not_change_the_logits_of_a_matrix_state_cell(import_example):
    model = import_example("classify").Classifier(nn.MLSTMCell, 8, ["abc"], 2)
    model.rnn.compiled = False
    expected = model.compute_probabilities("ab")[-1]
    np.testing.assert_allclose(tr.softmax(model(["ab", "abcabc"])).numpy()[0], expected, atol=1e-6)


def test_generated_dates_are_correct_and_held_out(import_example):
    attention, rng = import_example("attention"), np.random.default_rng(0)
    sources, targets = attention.generate_dates(2000, rng)
    assert not set(targets) & set(attention.generate_dates(2000, rng, held_out=True)[1])
    assert max(map(len, sources)) <= attention.SOURCE_LENGTH
    for source, target in zip(sources, targets, strict=True):
        year, _, day = map(int, target.split("-"))
        assert {year, day} <= set(map(int, re.findall(r"\d+", source)))


@pytest.mark.filterwarnings("error::tinygrad_rnn.PlainLoopWarning")
def test_attention_learns_two_dates_and_ignores_padding(import_example):
    attention = import_example("attention")
    sources, targets = ["3 May 1996", "12/25/2047"], ["1996-05-03", "2047-12-25"]
    model = attention.Translator(nn.RNNCell, 16)
    optimizer = tr.optim.Adam(model.parameters(), lr=0.03)
    attention.fit(model, optimizer, lambda _: model.compute_loss(sources, targets), 60)
    assert model.translate_sources(sources) == targets
    target, weights = model.compute_alignment(sources[0])
    assert target == targets[0]
    np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-5)  # so padding has no weight
    attention.save_figure(attention.plot_alignments(model, sources), Path("attention.png"))
    assert imread("attention.png")[..., :3].std() > 0.05


def test_a_custom_cell_is_checked_and_trained(run_example, capsys):
    errors = run_example("custom_cells", "--length 2 --steps 40")
    assert errors["peephole"] < 0.12 and errors["peephole"] != errors["built-in LSTM"]
    assert "p_o" in capsys.readouterr().out


def test_the_custom_cells_name_their_gates(import_example):
    for cell_type in import_example("custom_cells").CUSTOM_CELLS.values():
        with tr.record() as runs:
            tr.scan(cell_type(2, 3), tr.randn(2, 1, 2), compiled=False)
        assert set(runs[0].names) == {"x", "f", "i", "c_tilde", "o", "c", "h"}


def test_a_layer_trained_in_pytorch_is_the_same_here(run_example):
    pytest.importorskip("torch")
    assert max(run_example("torch_lstm", "--length 4 --steps 5").values()) < 1e-5
