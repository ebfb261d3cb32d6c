import pytest
import torch

from trl_adpo.attacks import apgd, noise, pgd, square
from trl_adpo.attacks.searches import checkpoints

SHAPES = [(3, 5, 4), (3, 2, 9), (3, 6, 6)]
searches = pytest.mark.parametrize("search", [pgd, apgd])


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    pictures = [torch.randint(256, shape, generator=generator, dtype=torch.uint8) for shape in SHAPES]
    for picture in pictures:
        picture[:, 0, :2] = torch.tensor([0, 255])
    return pictures, [torch.randn(shape, generator=generator) for shape in SHAPES]


def each(function, parameters):
    return lambda pictures, rows: torch.stack(
        [function(picture, parameters[row]) for picture, row in zip(pictures, rows, strict=True)]
    )


def linear(picture, weight):
    return (picture * weight).sum()


def rugged(picture, weight):
    return (picture * weight).sin().sum()


@searches
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("levels", [1, 4, 16])
def test_a_linear_objective_reaches_its_known_optimum(search, seed, levels):
    pictures, weights = draw(seed)
    found = search(each(linear, weights), pictures, levels / 255, 10, seeds=[seed] * 3)
    for picture, weight, attacked, value in zip(pictures, weights, found.pictures, found.values, strict=True):
        optimum = (picture + levels * weight.sign()).clamp(0, 255)
        assert torch.equal(attacked, optimum.byte())
        assert value == pytest.approx(linear(optimum, weight).item(), rel=1e-5)
    assert not found.faulty.any()


def test_apgd_finds_an_optimum_inside_the_box():
    pictures, weights = draw(0)
    goals = [
        (picture + (4 * weight).round().clamp(-12, 12)).clamp(0, 255)
        for picture, weight in zip(pictures, weights, strict=True)
    ]
    found = apgd(
        each(lambda picture, goal: -(picture - goal).square().sum(), goals), pictures, 16 / 255, 100, seeds=[0, 1, 2]
    )
    assert all((attacked - goal).abs().max() <= 1 for attacked, goal in zip(found.pictures, goals, strict=True))


def test_apgd_checkpoints_are_the_papers():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("values", "stride"), [([0, 1, 2, 3, 4], 8), ([0, 1, 2, 1, 4], 4)])
def test_apgd_halves_its_step_unless_over_three_quarters_of_the_steps_rose(values, stride):
    visited, values = [], iter([*values, *range(5, 21)])

    def scripted(pictures, rows):
        visited.append(pictures[0].item())
        return pictures[0].flatten() - visited[-1] + next(values)

    apgd(scripted, [torch.zeros(1, 1, 1, dtype=torch.uint8)], 0.9, 20, 8 / 255, start="clean")
    assert visited[5] - visited[4] == 0.75 * stride + 0.25 * 8  # the rest is momentum


@searches
@pytest.mark.parametrize("seed", range(5))
def test_a_batch_gives_what_its_pictures_give_alone(search, seed):
    pictures, weights = draw(seed)
    together = search(each(rugged, weights), pictures, 8 / 255, 30, seeds=[7, 8, 9])
    for row in range(3):
        alone = search(each(rugged, [weights[row]]), [pictures[row]], 8 / 255, 30, seeds=[7 + row])
        assert torch.equal(alone.pictures[0], together.pictures[row])


@searches
@pytest.mark.parametrize("epsilon", [0, 1 / 255, 2.9 / 255, 8 / 255, 0.5])
def test_the_budget_holds_and_the_best_point_is_returned(search, epsilon):
    pictures, weights = draw(0)
    seen = []

    def objective(attacked, rows):
        for picture, clean in zip(attacked, pictures, strict=True):
            assert (picture - clean).abs().max() <= epsilon * 255 + 1e-6
            assert torch.equal(picture, picture.round().clamp(0, 255))
        seen.append(each(rugged, weights)(attacked, rows))
        return seen[-1]

    found = search(objective, pictures, epsilon, 12, seeds=[0, 1, 2])
    if epsilon:
        best = torch.stack(seen).max(0).values
        assert torch.equal(objective([picture.float() for picture in found.pictures], [0, 1, 2]), best)
    else:
        assert all(map(torch.equal, found.pictures, pictures))


@searches
def test_broken_pictures_leave_the_batch(search):
    pictures, weights = draw(0)
    batches = []

    def objective(attacked, rows):
        batches.append(list(rows))
        return each(rugged, weights)(attacked, rows)

    found = search(
        objective, pictures, 8 / 255, 15, seeds=[0, 1, 2], is_broken=lambda _, rows: [row == 1 for row in rows]
    )
    assert (batches[0], batches[-1]) == ([0, 1, 2], [0, 2])
    undisturbed = search(each(rugged, weights), pictures, 8 / 255, 15, seeds=[0, 1, 2])
    assert torch.equal(found.pictures[2], undisturbed.pictures[2])


@searches
def test_dead_and_nan_gradients_are_reported(search):
    pictures, weights = draw(0)
    found = search(each(linear, [weights[0] * 0, weights[1] * torch.nan, weights[2]]), pictures, 4 / 255, 3)
    assert found.faulty.tolist() == [True, True, False]
    assert all(
        (attacked.int() - clean).abs().max() <= 4 for attacked, clean in zip(found.pictures, pictures, strict=True)
    )
    assert search(lambda attacked, rows: torch.zeros(len(rows)), pictures, 4 / 255, 3).faulty.all()


@pytest.mark.parametrize("search", [pgd, apgd, square])
def test_a_broken_picture_stops_at_the_point_that_broke_it(search):
    pictures, weights = draw(0)
    shown = []

    def third_point(attacked, rows):
        shown.append(attacked[0])
        return [len(shown) == 3]

    found = search(each(rugged, weights), pictures[:1], 8 / 255, 50, seeds=[0], is_broken=third_point)
    assert len(shown) == 3
    assert torch.equal(found.pictures[0], shown[-1].byte())


@searches
def test_averaging_draws_sees_through_a_noisy_gradient(search):
    pictures, weights = draw(0)
    generator = torch.Generator().manual_seed(0)
    noisy = each(
        lambda picture, weight: linear(picture, weight + 3 * torch.randn(weight.shape, generator=generator)), weights
    )
    gains = [
        linear(
            search(noisy, pictures[:1], 8 / 255, 3, seeds=[0], draws=draws).pictures[0].float() - pictures[0],
            weights[0],
        )
        for draws in (1, 100)
    ]
    assert gains[1] > 1.5 * gains[0] > 0


def test_square_reaches_a_linear_optimum_without_a_gradient_in_any_batch():
    pictures, weights = draw(0)
    objective = each(lambda picture, weight: linear(picture.detach(), weight), weights)
    found = square(objective, pictures, 4 / 255, 2500, seeds=[0, 1, 2])
    for picture, weight, attacked in zip(pictures, weights, found.pictures, strict=True):
        assert torch.equal(attacked, (picture + 4 * weight.sign()).clamp(0, 255).byte())
    assert not found.faulty.any()
    short = [square(objective, pictures[:count], 4 / 255, 20, seeds=[0, 1, 2]).pictures[0] for count in (1, 3)]
    assert torch.equal(*short)


def test_noise_spends_the_whole_budget():
    grey = torch.full((3, 8, 8), 100, dtype=torch.uint8)
    assert noise([grey], 4 / 255, [0]).pictures[0].unique().tolist() == [96, 104]
