"""The Responses API's state, through OpenAI's SDK."""

import base64
import random
import threading

import openai
import pytest

from leadout.config.replies import store_path
from support.scripted import ScriptedEngine, events, serving, wait_until

RESPONSES = "/v1/responses"
ON = {"role": "user", "content": "on"}
FIRST_TURN = "<user>go</user><assistant><think>hm</think>ok</assistant>"


@pytest.fixture
def create(gpt, engine):
    """Without restoring, so that the reasoning can come only from the state."""
    return lambda **body: gpt.responses.create(
        model="scripted", extra_body={"restore_reasoning": False}, **body
    )


def test_a_response_is_continued_and_branched_without_its_instructions(engine, create):
    first = create(input="go", instructions="Old.")
    second = create(input="on", previous_response_id=first.id, instructions="New.")
    assert engine.prompt().startswith(f"<system>New.</system>{FIRST_TURN}<user>on</user>")
    assert second.previous_response_id == first.id
    create(input="back", previous_response_id=first.id)
    assert engine.prompt().startswith(f"{FIRST_TURN}<user>back</user>")


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
def test_references_stand_for_their_items(engine, create, kind):
    references = [{"id": item.id, **kind} for item in create(input="go").output]
    create(input=[{"role": "user", "content": "go"}, *references, ON])
    assert engine.prompt().startswith(FIRST_TURN)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_fetched_as_it_was_given(http, stream):
    made = http.post(RESPONSES, json={"input": "go", "stream": stream, "metadata": {"a": "b"}})
    made = events(made)[-1]["response"] if stream else made.json()
    assert made["store"] and http.get(f"{RESPONSES}/{made['id']}").json() == made


def test_a_deleted_response_is_unknown_but_a_later_one_goes_on(engine, gpt, create):
    first = create(input="go")
    second = create(input="on", previous_response_id=first.id)
    gpt.responses.delete(first.id)
    for fetch in (gpt.responses.retrieve, gpt.responses.delete):
        with pytest.raises(openai.NotFoundError, match=f"Response with id '{first.id}' not found"):
            fetch(first.id)
    with pytest.raises(openai.NotFoundError, match=r"Item with id 'rs_\w+' not found") as error:
        create(input=[{"id": first.output[0].id}])
    assert (error.value.type, error.value.param) == ("invalid_request_error", "input")
    with pytest.raises(openai.BadRequestError) as error:
        create(input="on", previous_response_id=first.id)
    assert error.value.code == "previous_response_not_found"
    create(input="more", previous_response_id=second.id)
    assert engine.prompt().startswith(FIRST_TURN)


@pytest.mark.parametrize("fields", [{"store": False}, {"cache_prompt": False, "store": True}])
def test_what_is_not_to_be_stored_cannot_be_fetched(http, fields):
    response = http.post(RESPONSES, json={"input": "go", **fields})
    made = response.json()
    assert not made["store"] and http.get(f"{RESPONSES}/{made['id']}").status_code == 404
    assert http.post(RESPONSES, json={"input": [{"id": made["output"][1]["id"]}]}).is_client_error
    assert ("x-leadout-without-effect" in response.headers) == fields["store"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_finds_no_room_says_so(tmp_path, stream):
    image = {"type": "input_image", "image_url": random.Random(0).randbytes(10**6).hex()}
    body = {"input": [{"role": "user", "content": [image]}], "stream": stream}
    with serving(ScriptedEngine(tmp_path), reply_store_bytes=10**6) as http:
        made = http.post(RESPONSES, json=body)
    assert not (events(made)[-1]["response"] if stream else made.json())["store"]


def test_the_items_of_a_stream_that_was_stopped_can_be_referred_to(engine, http, gpt):
    engine.say("hm</think>ok", gate=threading.Event())
    with gpt.responses.create(model="scripted", input="go", stream=True) as stream:
        response_id = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
    wait_until(lambda: http.get(f"{RESPONSES}/{response_id}").is_success)
    stopped = gpt.responses.retrieve(response_id)
    assert (stopped.status, stopped.output[1].status) == ("cancelled", "incomplete")
    http.post(RESPONSES, json={"input": [{"id": item.id} for item in stopped.output]})
    assert "<think>hm</think>o" in engine.prompt()


@pytest.mark.parametrize("member", ["encrypted_content", "summary", "content"])
def test_a_stateless_client_may_send_back_any_one_member(engine, gpt, tmp_path, member):
    engine.say(" é\n</think>ok")
    with gpt.responses.stream(model="scripted", input="go", store=False) as stream:
        deltas = [e.delta for e in stream if e.type == "response.reasoning_summary_text.delta"]
        item, message = (each.to_dict() for each in stream.get_final_response().output)
    assert "".join(deltas) == " é\n"
    history = [{"type": "reasoning", member: item[member]}, message, ON]
    with serving(other := ScriptedEngine(tmp_path)) as http:
        http.post(RESPONSES, json={"input": history})
    assert "<think> é\n</think>ok" in other.prompt()


def test_encrypted_content_is_text_like_any_other(engine, http):
    def served(content):
        item = {"type": "reasoning", "encrypted_content": content}
        return http.post(RESPONSES, json={"input": [item, ON]}).headers

    served("leadout.1." + base64.b64encode(b"a</think>b").decode())
    assert "<think>a</think>b</think>" in engine.prompt()
    assert engine.requests[-1].prompt.count(engine.info.tokenizer.token_id("</think>")) == 1
    for damaged in ("leadout.1.a", "leadout.1./w==", "leadout.1.é", 7):
        assert served(damaged)["x-leadout-without-effect"] == "input.encrypted_content"


@pytest.mark.parametrize("resends", [False, True])
def test_a_chain_takes_room_in_proportion_to_its_length_until_it_is_deleted(tmp_path, resends):
    rng, ids, history = random.Random(0), [], []
    settings = {"kv_cache_dir": str(tmp_path), "restore_reasoning": False}
    with serving(ScriptedEngine(tmp_path), **settings) as http:
        for _ in range(20):
            image = {"type": "input_image", "image_url": rng.randbytes(10_000).hex()}
            history.append({"role": "user", "content": [image]})
            state = {"input": history[-1:], "previous_response_id": ids[-1] if ids else None}
            made = http.post(RESPONSES, json={"input": history} if resends else state).json()
            ids.append(made["id"])
            history += made["output"]
    assert 20 * 10_000 < (full := store_path(tmp_path).stat().st_size) < 20 * 20_000
    with serving(ScriptedEngine(tmp_path), **settings) as http:
        for each in rng.sample(ids, len(ids)):
            http.delete(f"{RESPONSES}/{each}").raise_for_status()
        assert sum(path.stat().st_size for path in store_path(tmp_path).parent.iterdir()) < full / 4
