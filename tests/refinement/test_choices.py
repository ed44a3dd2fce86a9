import numpy as np
import pytest

from flowjax import RepairSettings
from flowjax.refinement.nonanswers import is_non_answer
from flowjax.refinement.strategies import Branch, plan_branches
from flowjax.refinement.tuning import Trial, choose_rules

EVENTS = np.array([[0, 1, 0], [0, 0, 2], [5, 9, 7], [0, 0, 0]])


def plan(seed=0, **settings):
    return plan_branches(EVENTS, RepairSettings(**settings), 10, np.random.default_rng(seed))


def test_each_strategy_branches_where_it_should():
    assert plan(strategy="paper") == [Branch(2, blocks=(1,))]
    assert plan(strategy="paper", sites=2) == [Branch(2, blocks=(1, 2))]
    assert plan(strategy="regenerate") == [Branch(2)]
    drawn = {branch for seed in range(20) for branch in plan(seed, strategy="random_block")}
    assert drawn == {Branch(2, blocks=(block,)) for block in range(3)}
    assert {Branch(0, 1), Branch(2, 1), Branch(2, blocks=(1,))} <= set(plan())


@pytest.mark.parametrize("budget", [0, 8, 10, 25])
def test_branches_fit_the_token_budget(budget):
    assert budget - 8 < sum(10 - branch.token for branch in plan(token_budget=budget)) <= budget


@pytest.mark.parametrize(
    "text",
    ["", " . ", "I don't know.", "I'm sorry, but no.", "The context does not say.", "no " * 9],
)
def test_non_answers(text):
    assert is_non_answer(text)


@pytest.mark.parametrize("text", ["No", "1,000,000,000", "I know: Paris.", "The Unknown Soldier"])
def test_real_answers(text):
    assert not is_non_answer(text)


def test_a_rule_takes_the_fixes_and_leaves_the_breaks():
    fixes = [Trial("qa", 0.7, 2.0, True, False, 10, 10)] * 20
    breaks = [Trial("qa", 0.7, 0.6, False, True, 10, 10), Trial("qa", 0.3, 3, False, True, 10, 10)]
    rule = choose_rules(fixes + 10 * breaks)["qa"]
    assert 0.3 < rule.threshold <= 0.7 and 0.6 < rule.margin <= 2
    assert not choose_rules(20 * breaks)
    assert not choose_rules([trial._replace(characters_after=20) for trial in 2 * fixes])
