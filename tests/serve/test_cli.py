import json
import signal
import subprocess

import pytest

from support.real_models import REFERENCE, TEXT_CASES, needs_kernels, python
from support.server import COMMAND


def run(*arguments, stdin=""):
    return subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True)


@needs_kernels
def test_generate_on_the_default_model_from_an_argument_and_from_stdin():
    question = TEXT_CASES[0]["messages"][0]["content"]
    for result in (
        run("generate", question, "--temperature", 0),
        run("generate", "--temperature", 0, stdin=question + "\n"),
    ):
        assert (result.returncode, result.stdout) == (0, TEXT_CASES[0]["text"] + "\n")
        assert "37 prompt tokens" in result.stderr and "tok/s" in result.stderr


def test_raw_text_with_stdin_added_and_an_image(tiny):
    assert (
        "[4 prompt tokens"
        in run("generate", "a", "--raw", "--model", tiny(), "--max-tokens", 1, stdin="b").stderr
    )
    image = REFERENCE / "red-ellipse.png"
    assert (
        run("generate", "a", "--image", image, "--model", tiny("idefics3"), "--max-tokens", 1).returncode == 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "a", "--model", "./absent"], "does not exist"),
        (["generate", "a", "--temperature", "-1"], "temperature"),
        (["generate", "a", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "a", "--image", "absent.png"], "absent.png"),
        (["generate"], "empty"),
        (["config", "--config", "absent.json"], "absent.json"),
        (["config", "--model", "./absent"], "does not exist"),
        (["serve", "--api-key", ""], "API key is empty"),
        (["chat", "--model", "m", "--config", "c"], "not allowed with"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = run(*arguments)
    assert (result.returncode > 0, result.stdout, result.stderr.count("\n")) == (True, "", 1)
    assert message in result.stderr


def test_ctrl_c_in_chat_stops_the_answer_and_not_the_program(tiny, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model": str(tiny()), "generation": {"logit_bias": {"64": 100}}}))
    script = """
        import signal, sys, threaded_serve.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(threaded_serve.cli.main(sys.argv[1:]))
    """
    with python(script, "chat", "--config", path) as process:
        for _ in range(2):
            print("hello", file=process.stdin, flush=True)
            assert process.stdout.read(3) == "aaa"
            process.send_signal(signal.SIGINT)
            process.stdout.readline()
        _, errors = process.communicate()
    assert (process.returncode, errors.count("[stopped]")) == (0, 2)


def test_config_as_given_and_complete(tiny):
    assert json.loads(run("config", "--config", REFERENCE / "mlc-config.json").stdout)["mode"] == "local"
    complete = json.loads(run("config", "--model", tiny(), "--complete").stdout)
    assert (complete["max_single_sequence_length"], complete["lazy_load"]) == (16384, False)


def test_bench(tiny):
    report = json.loads(run("bench", "--model", tiny(), "--max-tokens", 4, "--json").stdout)
    assert [(each["streams"], each["tokens_per_second"] > 0) for each in report["runs"]] == [
        (1, True),
        (8, True),
    ]
    assert "peak memory" in run("bench", "--model", tiny(), "--max-tokens", 4, "--streams", 2).stdout
