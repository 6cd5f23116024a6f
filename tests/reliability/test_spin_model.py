import pytest
import verify


@pytest.mark.skipif(bool(verify.missing_tools()), reason="needs spin and gcc")
def test_the_model_holds_and_fails_without_any_one_safeguard(capsys):
    assert verify.main() == 0, capsys.readouterr().out
