import pytest
import verify


@pytest.mark.skipif(bool(verify.missing_tools()), reason="needs spin and gcc")
def test_the_models_hold_and_fail_without_any_one_safeguard(capsys):
    assert verify.main() == 0, capsys.readouterr().out
