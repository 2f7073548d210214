"""The command lines, and the real model."""

import pathlib
import re
import subprocess
import sys

import checkpoint
import generate
import jax.numpy as jnp
import llama
import operations
import pytest
import serving
import train

from tests.examples.models import answers, real_folder, save_tokenizer
from tests.examples.test_checkpoint import SETTINGS, random_tensors, save


def test_generate_runs_from_another_folder(tiny, tmp_path):
    script = pathlib.Path(generate.__file__).resolve()
    command = [
        sys.executable,
        script,
        *tiny,
        "--max-tokens",
        "3",
        "--beams",
        "2",
        "--float8-cache",
        "a",
        "bcd",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.fullmatch(r"> a\n\d+ \d+ \d+\n\n> bcd\n\d+ \d+ \d+\n", result.stdout), result.stderr


def test_train(tiny, capsys):
    train.main([*tiny, "--steps", "12", "--length", "64", "--learning-rate", "0.03"])
    losses = list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))
    assert len(losses) == 12 and losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        (generate, [""], "a prompt is empty"),
        (generate, ["--max-tokens", "0"], "at least 1"),
        (generate, ["--implementation", "jax.nn", "--beams", "2"], "jax.nn has no --beams"),
        (train, ["--length", "100000"], "needs more than --length"),
        (train, ["--text", "missing.txt"], "cannot read missing.txt"),
    ],
)
def test_refusals(tiny, capsys, script, arguments, message):
    with pytest.raises(SystemExit):
        script.main([*tiny, *arguments])
    assert message in capsys.readouterr().err


def test_generate_reports_a_bad_template(tmp_path, capsys):
    save(tmp_path, SETTINGS, random_tensors())
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('needs a system message') }}")
    with pytest.raises(SystemExit):
        generate.main(["--model", str(tmp_path), "a"])
    assert re.search("chat template.*needs a system message", capsys.readouterr().err)


@pytest.mark.parametrize("script", [generate, train])
def test_a_token_that_the_model_lacks_is_reported(tmp_path, capsys, script):
    save(tmp_path, SETTINGS, random_tensors())
    save_tokenizer(tmp_path, lambda tokenizer: tokenizer.add_tokens([f"new{i}" for i in range(9, 21)]))
    (tmp_path / "text").write_text("a new20")
    text = ["a new20"] if script is generate else ["--text", str(tmp_path / "text")]
    with pytest.raises(SystemExit):
        script.main(["--model", str(tmp_path), *text])
    assert "'new20' the number 20, and the model has vocab_size=20" in capsys.readouterr().err


def test_streaming_waits_for_whole_characters(capsys):
    steps = ([[byte]] for byte in "añ€".encode())
    generate.stream(steps, ["prompt"], lambda tokens: bytes(tokens).decode(errors="replace"))
    assert capsys.readouterr().out == "> prompt\nañ€\n"


@pytest.mark.usefixtures("exact_float32")
def test_real_model_answers_as_with_jax_nn():
    config, weights, tokenizer = checkpoint.load(str(real_folder()), jnp.float32)
    if config != llama.SMOLLM2_135M:
        pytest.skip("JAX_CLUSTER_TEST_MODEL is not the whole default model")
    prompts = [tokenizer.encode_chat(text) for text in ("What is the capital of France?", "Count to five.")]
    ours, plain = (
        answers(
            serving.greedy(
                serving.Server(llama.Llama(config, o), weights, 12, tokenizer.stop_tokens), prompts
            )
        )
        for o in (operations.Cluster("xla"), operations.Plain())
    )
    assert ours == plain
    assert tokenizer.decode(ours[0]).startswith("The capital of France is Paris.")
