import pytest
from click.testing import CliRunner

from skytally.cli.main import cli


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --classes person --json --classes=boat", "--classes is given 2 times"),
        ("calibrate --model a.onnx --model b.onnx", "--model is given 2 times"),
        ("optimize --config a.toml --config b.toml", "--config is given 2 times"),
        ("evaluate --model a --threshold 0.1 --threshold 0.2", "--threshold is given 2 times"),
        ("evaluate --model a --model b --labels x --labels y", "--labels is given 2 times"),
        ("evaluate --model a --model b --model c", "a comparison takes two"),
        ("evaluate --model a --floor 0.1 --floor 0.1 --slice-by x --slice-by y", "Missing option '--labels'"),
    ],
)
def test_option_with_conflicting_values_is_rejected(arguments, message):
    result = CliRunner().invoke(cli, arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_last_value_of_a_setting_wins():
    result = CliRunner().invoke(cli, ["run", "--threshold", "0.1", "--threshold", "7"])
    assert result.exit_code == 2 and "7" in result.output and "2 times" not in result.output
