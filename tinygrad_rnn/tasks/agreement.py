"""A task that needs a long memory: a subject, a long clause, and then "was" or "were"?

    the cats which saw the dog near the farmer and ... chased the bird    ->    were

The clause is full of other nouns, and only the first one counts. The loss comes at the last word,
so its gradient has to cross the whole clause to train the cell.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .. import nn, optim
from ..core.gradients import grad
from ..core.random import manual_seed
from ..core.tensor import Tensor
from .training import History, fit

SINGULAR = ["cat", "dog", "bird", "farmer"]
NOUNS = SINGULAR + [noun + "s" for noun in SINGULAR]
VERBS = ["saw", "chased", "fed", "followed"]
PREPOSITIONS = ["near", "behind", "beside"]
WORDS = ["the", "which", "and", *NOUNS, *VERBS, *PREPOSITIONS]
ANSWERS = ["was", "were"]

# The candidate words for each index of a sentence.
_PREDICATE = [VERBS, ["the"], NOUNS, PREPOSITIONS, ["the"], NOUNS]
SLOTS = [["the"], NOUNS, ["which"], *_PREDICATE, *[["and"], *_PREDICATE] * 4]
SUBJECT_INDEX = 1

EMBEDDING_SIZE, HIDDEN_SIZE = 8, 24
BATCH_SIZE, STEPS, LEARNING_RATE = 32, 300, 0.01
TEST_SIZE = 1000

Ids = NDArray[np.int64]


def generate_sentences(count: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
    """Random sentences as indices into `WORDS`, (T, count), and their `ANSWERS`, (count,)."""
    choices = [np.array([WORDS.index(word) for word in slot]) for slot in SLOTS]
    ids = np.stack([slot[rng.integers(len(slot), size=count)] for slot in choices])
    is_plural = ~np.isin(ids[SUBJECT_INDEX], [WORDS.index(noun) for noun in SINGULAR])
    return ids, is_plural.astype(np.int64)


class AgreementModel(nn.Module):
    """Maps word ids, (T, batch), to logits for the `ANSWERS`, (batch, 2)."""

    def __init__(self, cell_type: Callable[..., nn.Cell]) -> None:
        self.embedding = nn.Embedding(len(WORDS), EMBEDDING_SIZE)
        self.rnn = nn.Recurrent(cell_type, EMBEDDING_SIZE, HIDDEN_SIZE)
        self.output = nn.Linear(HIDDEN_SIZE, len(ANSWERS))

    def forward(self, ids: Ids) -> Tensor:
        return self._classify(self.embedding(ids))

    def _classify(self, embeddings: Tensor) -> Tensor:
        ys, _ = self.rnn(embeddings)
        return self.output.forward(ys[-1])

    def loss(self, ids: Ids, answers: Ids) -> Tensor:
        """The mean cross-entropy of the correct answers."""
        return nn.cross_entropy(self(ids), answers)

    def compute_accuracy(self, ids: Ids, answers: Ids) -> float:
        """The fraction of sentences classified correctly."""
        return float(np.mean(self(ids).numpy().argmax(-1) == answers))

    def compute_gradient_ratio(self, ids: Ids, answers: Ids) -> float:
        """The norm of the loss's gradient at the subject, divided by that at the last word."""
        embeddings = self.embedding(ids)
        (gradient,) = grad(nn.cross_entropy(self._classify(embeddings), answers), [embeddings])
        norms = np.linalg.norm(gradient.numpy().astype(np.float64), axis=(1, 2))
        return float(norms[SUBJECT_INDEX] / norms[-1])


def generate_test_set(count: int, seed: int) -> tuple[Ids, Ids]:
    """Sentences from a random stream independent of the training stream."""
    return generate_sentences(count, np.random.default_rng([seed, 1]))


def create_model(cell_type: Callable[..., nn.Cell], seed: int = 0) -> AgreementModel:
    """An untrained model. For a given `seed`, every cell type gets the same embeddings."""
    manual_seed(seed)
    return AgreementModel(cell_type)


def train_model(
    model: AgreementModel, seed: int = 0, steps: int = STEPS, label: str = "training"
) -> History:
    """Train `model`, and evaluate it after the last step. `seed` determines the sentences."""
    rng = np.random.default_rng([seed, 0])
    return fit(
        model,
        optim.Adam(model.parameters(), lr=LEARNING_RATE),
        lambda _: model.loss(*generate_sentences(BATCH_SIZE, rng)),
        steps,
        evaluate=lambda _: {
            "accuracy": model.compute_accuracy(*generate_test_set(TEST_SIZE, seed))
        },
        every=steps,
        label=label,
    )
