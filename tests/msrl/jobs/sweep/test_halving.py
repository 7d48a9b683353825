import random

from msrl.jobs.sweep.halving import Job, Plan, SuccessiveHalving


def race_of(count, rounds=3, keep=0.5, score="last"):
    configurations = [{"varied": {}, "settings": {"total_steps": 1600}}] * count
    return SuccessiveHalving(Plan("PPO", "CartPole-v1", [0, 1], rounds, keep, score, configurations))


def finish(halving, value, pick=lambda jobs: jobs[0]):
    """`value(configuration, seed, k)` is a run's k-th evaluation, from 1; None fails the run."""
    while jobs := halving.due():
        index, seed, length = pick(jobs)
        returns = [value(index, seed, k) for k in range(1, length + 1)]
        if None in returns:
            halving.failures[index] = "diverged"
        else:
            halving.returns[index, seed] = returns
    return [tuple(each) for each in halving.standings()]


def test_each_round_halves_the_field_and_doubles_the_steps():
    halving = race_of(4)
    assert finish(halving, lambda index, seed, k: index) == [
        (3, 16, "finished"),
        (2, 8, "stopped"),
        (1, 4, "stopped"),
        (0, 4, "stopped"),
    ]
    assert [halving.plan.marks[length - 1] for length in (4, 8, 16)] == [400, 800, 1600]


def test_a_configuration_is_judged_on_all_its_seeds():
    scores = [(100, 0), (60, 60)]
    assert finish(race_of(2), lambda index, seed, k: scores[index][seed])[0] == (1, 16, "finished")


def test_a_round_waits_for_its_last_run():
    halving = race_of(2)
    halving.returns = {(0, 0): [1] * 4, (0, 1): [1] * 4, (1, 0): [0] * 4}
    assert halving.due() == [Job(1, 1, 4)]


def test_a_tie_goes_to_the_faster_learner_and_a_full_tie_stops_neither():
    assert finish(race_of(2), lambda index, seed, k: min(k * (index + 1), 4))[0] == (1, 16, "finished")
    assert {status for *_, status in finish(race_of(3), lambda *_: -200)} == {"finished"}


def test_the_score_can_be_the_mean_of_all_evaluations():
    def value(index, seed, k):
        return [k, 12][index]

    assert finish(race_of(2, rounds=1), value)[0][0] == 0
    assert finish(race_of(2, rounds=1, score="mean"), value)[0][0] == 1


def test_a_round_that_can_stop_nothing_is_left_out():
    assert {job.length for job in race_of(1).due() + race_of(4, keep=1).due()} == {16}


def test_one_failed_seed_fails_the_configuration_and_ranks_it_last():
    def value(index, seed, k):
        return None if (index, seed) == (3, 1) and k > 4 else index

    assert finish(race_of(4), value) == [
        (2, 16, "finished"),
        (1, 4, "stopped"),
        (0, 4, "stopped"),
        (3, 8, "failed"),
    ]


def test_the_order_of_arrival_changes_nothing():
    def value(index, seed, k):
        rng = random.Random(f"{index} {seed} {k}")
        return None if rng.random() < 0.02 else rng.random()

    expected = finish(race_of(12), value)
    assert {status for *_, status in expected} == {"finished", "stopped", "failed"}
    for order in range(5):
        assert finish(race_of(12), value, random.Random(order).choice) == expected
