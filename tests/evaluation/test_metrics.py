import random

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from trl_adpo.evaluation import cider, vqa_accuracy
from trl_adpo.evaluation.results.intervals import estimate, estimate_share
from trl_adpo.evaluation.samples import Sample
from trl_adpo.evaluation.tasks import TASKS
from trl_adpo.evaluation.tasks.cider import tokenize
from trl_adpo.evaluation.tasks.vqa import normalize_vqa


@pytest.mark.parametrize("seed", range(5))
def test_cider_matches_pycocoevalcap(seed):
    chance = random.Random(seed)

    def sentence(shortest=1):
        return " ".join(chance.choices(["a", "cat", "dog", "on", "red", "mat", "runs"], k=chance.randint(shortest, 12)))

    answers, references = (
        [sentence(0) for _ in range(20)],
        [[sentence() for _ in range(chance.randint(1, 5))] for _ in range(20)],
    )
    _, expected = Cider().compute_score(
        dict(enumerate(references)), {at: [answer] for at, answer in enumerate(answers)}
    )
    assert cider(answers, references) == pytest.approx(100 * expected)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A man's black-and-white dog, sitting.", "a man 's black-and-white dog sitting"),
        ('The sign says "STOP" - it isn\'t 3.5 (or 1,000)!', "the sign says stop it is n't 3.5 -lrb- or 1,000 -rrb-"),
        ("The dogs' bowl cannot hold 5% & $4; it's 12:30", "the dogs bowl can not hold 5 % & $ 4 it 's 12:30"),
    ],
)
def test_treebank_tokens(text, tokens):
    assert " ".join(tokenize(text)) == tokens


@pytest.mark.parametrize(("matches", "expected"), [(0, 0), (1, 30), (2, 60), (3, 90), (4, 100), (10, 100)])
def test_vqa_accuracy_leaves_one_answer_out(matches, expected):
    assert vqa_accuracy("Two.", ["2"] * matches + ["3"] * (10 - matches)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The  Dog!", "dog"),
        ("t-shirt", "t shirt"),
        ("1,000", "1000"),
        ("3.5.", "3.5"),
        ("dont", "don't"),
        ("None", "0"),
        ("10:30", "10:30"),
        ("its", "its"),
    ],
)
def test_vqa_normalisation(text, expected):
    assert normalize_vqa(text) == expected


def test_pope_f1_matches_scikit_learn():
    chance, task = random.Random(0), TASKS["pope"]()
    labels, answers = (chance.choices(["yes", "no"], k=50) for _ in range(2))
    pairs = enumerate(zip((Sample("", None, (label,)) for label in labels), answers, strict=True))
    ratios = {at: task.ratio(sample, task.score(answer, sample)) for at, (sample, answer) in pairs}
    assert estimate_share(ratios)[0] == pytest.approx(100 * f1_score(labels, answers, pos_label="yes"))


def shares(outcomes, questions=1):
    return {at: (100 * outcome * questions, questions) for at, outcome in enumerate(outcomes)}


@pytest.mark.parametrize(("right", "count"), [(8, 8), (0, 8), (7, 8), (1, 1), (48, 200)])
@pytest.mark.parametrize("questions", [1, 6])
def test_a_share_has_wilsons_interval_over_photos(right, count, questions):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    _, interval = estimate_share(shares([1] * right + [0] * (count - right), questions))
    assert interval == pytest.approx([100 * expected.low, 100 * expected.high], abs=1e-6)


@pytest.mark.parametrize("count", [8, 60])
def test_a_paired_difference_of_shares_covers_the_truth(count):
    generator, covered = np.random.default_rng(0), 0
    for chances in generator.random((600, 2)):
        ease = generator.random(count)
        _, (lower, upper) = estimate_share(*(shares(ease < chance) for chance in chances))
        covered += lower <= 100 * (chances[0] - chances[1]) <= upper
    assert covered >= 0.93 * 600
    assert estimate_share(shares([1] * count), shares([0] * count))[1][0] < 95


def test_intervals_match_theory_and_differences_are_paired():
    values = np.random.default_rng(0).normal(50, 10, 400)
    ratios = {at: (value, 1) for at, value in enumerate(values)}
    mean, interval = estimate(ratios, 0)
    assert mean == pytest.approx(values.mean())
    assert interval == pytest.approx(mean + np.array([-1.96, 1.96]) * values.std() / 20, abs=0.1)
    difference, interval = estimate({at: (value + 2, 1) for at, value in enumerate(values)}, 0, ratios)
    assert [difference, *interval] == pytest.approx([2, 2, 2])
