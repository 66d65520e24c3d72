import pytest

from harness import cli
from tests.analysis.synthetic import store, turn


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.syspath_prepend("")  # which restores the path afterwards


def exit_code(*argv):
    try:
        return cli.main(list(map(str, argv)))
    except SystemExit as end:
        return end.code


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_answers_with_its_own_help(command, capsys):
    assert exit_code(command, "--help") == 0
    assert {"run": "+experiment", "check": "+experiment"}.get(command, command) in capsys.readouterr().out


def test_arguments_and_exit_codes_pass_through(tmp_path, capsys):
    for name, accepted in (("good", 2), ("poor", 1)):
        store(tmp_path / name, "ngram", [turn("a", [(4, accepted, accepted + 1)] * 3)])
    assert exit_code("gate", tmp_path / "good", tmp_path / "poor") == 0
    assert exit_code("gate", tmp_path / "poor", tmp_path / "good") == 1
    assert exit_code("run", "temperature=1") == exit_code("sweep") == 2
    errors = capsys.readouterr().err
    assert "sampling.temperature" in errors and "invalid choice: 'sweep'" in errors
