"""From `leadout bench loops` down to the weights, on a model that was trained to loop."""

import json
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect

import leadout
from leadout.chat.prompt import HAND_OVER
from leadout.cli.main import main
from support import engines, looping
from support.page_steps import press, send, unlock
from support.scripted import serving

pytest_plugins = ["support.page_fixtures"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return looping.write_model(tmp_path_factory.mktemp("looping"))


def bench(model, speculative, output):
    # The limit is too short for tokens to be kept for the answer, so only a detector can help.
    flags = ["--max-tokens", "700", "--concurrency", "20", "--settings", "default", "guard-off"]
    with closing(engines.start(model, speculative)) as engine, serving(engine) as http:
        status = main(["bench", "loops", str(http.base_url), *flags, "--output", str(output)])
        accepted = engine.stats().speculation.total().accepted
    return status, json.loads(output.read_text()), accepted


def test_it_answers_only_with_the_guard_and_speculation_changes_nothing(model, tmp_path):
    status, plain, _ = bench(model, None, tmp_path / "plain.json")
    guarded, unguarded = plain["rows"]
    assert (status, guarded["passed"], guarded["correct"]["count"]) == (0, True, 20)
    assert (unguarded["passed"], unguarded["exhausted"]["count"]) == (False, 20)
    for sample in plain["samples"][:20]:
        assert sample["reasoning"].endswith(HAND_OVER)
        assert sample["content"] == looping.ANSWER
    assert len({sample["reasoning"] for sample in plain["samples"][:20]}) == 20

    copying = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 5}
    _, speculating, accepted = bench(model, copying, tmp_path / "speculating.json")
    assert accepted > 5000
    assert speculating["samples"] == plain["samples"]


def test_a_second_viewer_with_the_same_key_ends_the_loop_and_another_key_cannot(
    model, visit, tmp_path
):
    # The loop must outlast the viewers' steps on any machine.
    model = shutil.copytree(model, tmp_path / "long")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**18}))
    with (
        closing(engines.start(model, max_model_len=2**18)) as engine,
        serving(engine, api_keys=("ours", "theirs")) as http,
    ):
        first, second, other = (unlock(visit(http), key) for key in ("ours", "ours", "theirs"))
        press(first, "Settings")
        first.get_by_label("Loop guard").select_option("off")
        first.get_by_label("Temperature").fill("0")
        press(first, "Done")
        send(first, looping.CACHE_RACE.messages[0]["content"])
        row = second.locator("#requests li")
        expect(row).to_contain_text("Reasoning")

        expect(other.locator("#running")).to_have_text("1")
        expect(other.locator("#requests li")).to_have_count(0)
        path = f"/requests/{row.get_attribute('aria-label').split()[-1]}"
        for method, target in (("DELETE", path), ("POST", f"{path}/answer")):
            assert http.request(method, target, headers={"x-api-key": "theirs"}).status_code == 404
        expect(first.locator(".reply")).to_have_attribute("aria-busy", "true")

        row.get_by_role("button", name="Answer now").click()
        expect(first.locator(".reply .markdown")).to_have_text(looping.ANSWER)
        expect(first.locator(".reply .notice")).to_contain_text("was asked to give way")


def test_the_terminal_chat_is_guarded_too(model, capsys):
    question = looping.CACHE_RACE.messages[0]["content"]
    flags = [str(model), "--prompt", question, "--json", "--max-tokens", "700", "--temp", "0"]
    for more, cause in (([], "cycle"), (["--reasoning-budget", "30"], "budget")):
        main(["chat", *flags, *more, "--threads", "1"])
        reply = json.loads(capsys.readouterr().out)
        assert reply["content"] == looping.ANSWER
        assert [event["cause"] for event in reply["loop_guard"]] == [cause]


def test_the_python_api_is_guarded_too(model):
    question = looping.CACHE_RACE.messages
    with leadout.load(model, threads=1) as loaded:
        guarded = loaded.generate(question, max_tokens=700, seed=1)
        unguarded = loaded.generate(question, max_tokens=700, seed=1, loop_guard="off")
    assert guarded.text.endswith(f"{HAND_OVER}</think>{looping.ANSWER}")
    assert (len(guarded.loop_guard), unguarded.finish_reason) == (1, "length")
