import shlex

import pytest

from bench_runner.core.privacy import command_without_secrets, without_secrets

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "line",
    [
        "--token SWORDFISH --lr 3",
        "--hf_token=SWORDFISH --lr 3",
        "'--db-password=two SWORDFISH' --lr 3",
        "--api-key 'two SWORDFISH' --lr 3",
        "+wandb.api_key=SWORDFISH --lr 3",
        "HF_TOKEN=SWORDFISH --lr 3",
        "--db postgres://ann:SWORDFISH@db/runs --lr 3",
        "'https://files/a.pt?v=1&X-Amz-Signature=SWORDFISH' --lr 3",
        """--options '{"password": "SWORDFISH"}' --lr 3""",
        "-c 'WANDB_API_KEY=SWORDFISH python x.py --token SWORDFISH' --lr 3",
        "--header 'Authorization: Bearer SWORDFISH' --lr 3",
        "hf_SWORDFISHabcdefghijklmnop --lr 3",
        "--login from-SWORDFISH-variable --lr 3",
    ],
)
def test_a_commands_secrets_are_hidden(line, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-SWORDFISH-variable")
    shown = command_without_secrets(shlex.split(line))
    assert "SWORDFISH" not in " ".join(shown) and shown[-2:] == ["--lr", "3"]


def test_what_only_sounds_like_a_secret_stays():
    line = "--max-tokens 512 --tokenizer bert --keypoints 17 --bypass 1 --author ann --use-auth --lr 3 monkey=1"
    assert command_without_secrets(line.split()) == line.split()
    code = "rows = sorted(rows, key=len); token = tokens[0]"
    assert without_secrets(code) == code


def test_a_secret_in_code_is_hidden():
    assert without_secrets("post(url, api_key='abc', n=1)") == "post(url, api_key=HIDDEN, n=1)"
