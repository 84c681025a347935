"""The `train` command: from a text file to a checkpoint."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

from .char_settings import LIMITS, SAVE_EVERY, Settings
from .char_trainer import Trainer
from .checks import require_between, require_distinct, require_writable
from .text import ENCODING, Corpus, read_text
from .training import History, Scores, Terminated, fit


def train_text(
    file: Path,
    output: Path | None = None,
    *,
    encoding: str = ENCODING,
    resume: bool = False,
    overwrite: bool = False,
    save_every: int = SAVE_EVERY,
    compiled: bool = True,
    **options: Any,
) -> History:
    """Train a character model on `file`, saving periodically. `options` are `Settings` fields."""
    output = output or Path(f"{file.stem}.safetensors")
    settings = Settings(**options)
    require_between("--save-every", save_every, *LIMITS["steps"])
    require_distinct(output, file)
    require_writable(output)
    if resume and overwrite:
        raise ValueError("pass --resume or --overwrite, not both")
    with _lock_checkpoint(output):
        if resume:
            if not output.exists():
                raise ValueError(
                    f"there is no checkpoint {output} to resume: pass its path with -o"
                )
            trainer = Trainer.load(output, options.pop("cell", None))
            corpus = Corpus(read_text(file, encoding), trainer.settings.split)
            if trainer.fingerprint != corpus.fingerprint:
                raise ValueError(f"{output} was trained on a different text than {file}")
            trainer.update_settings(**options)
        else:
            if not overwrite:
                _require_absent(output)
            corpus = Corpus(read_text(file, encoding), settings.split)
            trainer = Trainer(settings, corpus.vocabulary, corpus.fingerprint)
        trainer.model.rnn.compiled = compiled
        if trainer.step >= trainer.settings.steps:
            print(f"{output} is at step {trainer.step:,}. To continue, pass a larger --steps.")
            return History(trainer.step)
        weight_count = sum(parameter.size for parameter in trainer.model.parameters())
        # In float32: the weights, Adam's two moments, and the carried state.
        require_writable(output, 4 * (3 * weight_count + sum(x.size for x in trainer.carried)))
        print(
            f"{file}: {len(corpus.training):,} characters for training, "
            f"{len(corpus.validation):,} for validation, {len(corpus.vocabulary):,} symbols"
        )
        resume_note = f", resuming after step {trainer.step:,}" if resume else ""
        print(f"{trainer.settings.cell}: {weight_count:,} weights{resume_note}", flush=True)
        return _run_training(trainer, corpus, output, save_every, may_replace=resume or overwrite)


def _run_training(
    trainer: Trainer, corpus: Corpus, output: Path, save_every: int, may_replace: bool
) -> History:
    settings = trainer.settings

    def save_and_validate(step: int) -> Scores:
        nonlocal may_replace
        if not may_replace:  # a program that does not take the lock may have created it since
            _require_absent(output)
        trainer.save(output)
        may_replace = True
        loss = trainer.model.score(corpus.validation, settings.window)
        with tqdm.external_write_mode():
            print(f"step {step:>6,}: validation loss {loss:.4f}", flush=True)
        return {"validation": loss}

    try:
        history = fit(
            trainer.model,
            trainer.optimizer,
            lambda step: trainer.loss_at(step, corpus.training),
            settings.steps,
            start=trainer.step,
            schedule=settings.get_learning_rate,
            evaluate=save_and_validate,
            every=save_every,
        )
    except Terminated as termination:
        _print_summary(termination.history, output, settings, len(corpus.training))
        raise
    _print_summary(history, output, settings, len(corpus.training))
    return history


@contextlib.contextmanager
def _lock_checkpoint(output: Path) -> Iterator[None]:
    """Exclude other `train` runs from `output`. The lock is released if the process dies."""
    target = output.resolve()
    lock_path = target.with_name(f".{target.name}.lock")
    try:
        lock = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"another train process is writing {output}: stop it, or pass another path with -o"
        ) from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()


def _require_absent(output: Path) -> None:
    if output.exists():
        raise ValueError(
            f"{output} exists: continue with --resume, replace it with --overwrite, "
            "or pass another path with -o"
        )


def _print_summary(history: History, output: Path, settings: Settings, text_length: int) -> None:
    if history.step < settings.steps:
        print(f"Saved {output} after step {history.step:,}. To continue, rerun with --resume.")
        return
    losses = {step: scores["validation"] for step, scores in history.scores.items()}
    best = min(losses, key=lambda step: losses[step] if math.isfinite(losses[step]) else math.inf)
    if losses[history.step] > 1.02 * losses[best]:
        epochs = history.step * settings.batch * settings.window / text_length
        # Overfitting requires that the model has seen the training text repeatedly.
        advice = (
            f"the model may be overfitting. Try --steps {best}, or a higher --dropout"
            if epochs >= 2
            else "try a lower --lr"
        )
        print(f"Validation loss was lowest at step {best:,}: {advice}.")
    cell_option = ["--cell", settings.cell] if ":" in settings.cell else []
    print(f"Saved {output}. Next: tinygrad-rnn sample {shlex.join([str(output), *cell_option])}")
