"""These need only Hydra and pydantic, so they run in a bare environment of any Python."""

import pytest

from harness.config.composer import Composer
from harness.config.exits import as_user_errors
from harness.config.sweep import expand
from harness.errors import UserError


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--help", "strategy: baseline, dflash, draft"),
        ("--hydra-help", "--config-dir"),
        ("--cfg job -p strategy strategy.max_match=9", "max_match: 9"),
        ("--info searchpath", "pkg://conf"),
        ("--shell-completion install=bash", "complete"),
    ],
)
def test_hydra_answers_its_flags(line, shown, capsys):
    assert Composer(line.split()).answer_flags()
    assert shown in capsys.readouterr().out


def test_the_flags_are_those_of_hydra_with_help_that_python_3_14_accepts():
    ours = Composer([])._flags._actions
    assert all(isinstance(action.help, str) for action in ours)
    assert {"-m", "-cd", "--run", "--resolve", "--version"} <= {f for a in ours for f in a.option_strings}


def test_a_users_file_is_found_and_read_again_by_the_next_command(tmp_path):
    (tmp_path / "strategy").mkdir()
    for value in (1, 2):
        (tmp_path / "strategy/mine.yaml").write_text(f"_target_: a.b\nk: {value}")
        composer = Composer(["--config-dir", str(tmp_path), "strategy=mine"])
        assert composer.is_choice(composer.overrides[0])
        assert composer.preset("strategy", "mine")["k"] == value
        composer.apply(composer.parse(["strategy.k=7"]), composer.compose(composer.overrides))
        assert composer.compose(composer.overrides).strategy.k == value


def test_a_launcher_runs_each_job(tmp_path):
    composer, ran = Composer([]), []
    composer.launch(composer.compose([]), [lambda: ran.append(0), lambda: ran.append(1)], tmp_path)
    assert ran == [0, 1]


def test_the_later_of_two_overrides_wins_in_every_combination():
    composer = Composer(["a=1,2", "b='x,y'", "a=range(3,5)"])
    found = [[o.value() for o in each] for each in composer.combinations(composer.overrides)]
    assert found == [[3, "x,y"], [4, "x,y"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed=range(0,1000000)", "limit is 2,000"),
        ("strategy=shuffle(range(0,10000000000))", "limit is 2,000"),
        ("sampling.temperature=range(0,1,1e-12)", "limit is 2,000"),
        ("sampling.temperature=range(0,inf)", "limit is 2,000"),
        (f"seed=range(0,{10**400})", "limit is 2,000"),
        ("seed=range(0,900) draft_length=range(1,900)", r"seed \(900 values\), draft_length \(899"),
        ("seed=range(5,0)", "gives no values"),
        ("+strategy.x=" + "[" * 3000 + "]" * 3000, "nested too deeply"),
        ("+strategy.x='" + "${a." * 3000 + "b" + "}" * 3000 + "'", "nested too deeply"),
        ("+strategy" + ".a" * 3000 + "=1", "nested too deeply"),
        ("strategy=deep", "nested too deeply"),
        ("strategy=circle", "refers to itself"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_too_large_or_deep_is_refused(line, message, tmp_path):
    (tmp_path / "strategy").mkdir()
    (tmp_path / "strategy/deep.yaml").write_text("_target_: a.b\nx: " + "[" * 300 + "]" * 300)
    (tmp_path / "strategy/circle.yaml").write_text("_target_: a.b\nx: &x [*x]")
    with pytest.raises(UserError, match=message), as_user_errors():
        expand(Composer(["-m", "--config-dir", str(tmp_path), *line.split()]))


def test_endless_recursion_in_code_keeps_its_traceback():
    def endless():
        endless()

    with pytest.raises(RecursionError), as_user_errors():
        endless()
