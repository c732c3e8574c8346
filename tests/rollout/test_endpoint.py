"""Agents on the real openai client and on the OpenAI Agents SDK."""

import asyncio
import base64
import io
import json
import time
from pathlib import Path

import httpx
import openai
import pytest

import steadyrl
from steadyrl.model.merged_sequence import merge_turns
from steadyrl.rollout.endpoint import server
from tests.rollout.test_native_tools import add, call
from tests.support import reference
from tests.support.envs import Scripted, stage
from tests.support.runs import largest_difference, read_lines
from tests.support.tiny import Recorder, model_folder, stock_model, train
from tests.support.vision import picture

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def user(text):
    return {"role": "user", "content": text}


def asker(endpoint, **options):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)
    return lambda messages, **more: client.chat.completions.create(model=endpoint.model, messages=messages, **more)


def chatter(task, endpoint):
    ask, messages = asker(endpoint), [user(task["prompt"])]
    for _ in range(3):
        messages += [ask(messages).choices[0].message, user("on")]
    return sum(map(ord, messages[-2].content)) % 7


@pytest.mark.parametrize("streams", [False, True])
def test_a_history_with_tools_grows_into_one_row_with_the_templates_ids(streams):
    messages = [user("Do it.")]

    def agent(task, endpoint):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        while True:
            request = {
                "model": client.models.list().data[0].id,
                "messages": messages,
                "tools": [TOOL],
                "temperature": 0,
            }
            if streams:
                with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                    completion = stream.get_final_completion()
            else:
                completion = client.chat.completions.create(**request)
            (choice,) = completion.choices
            if choice.finish_reason == "stop":
                return f"{choice.message.content} after {completion.usage.prompt_tokens}"
            messages.append(choice.message.model_dump(exclude_none=True))
            for one in choice.message.tool_calls:
                result = add(**json.loads(one.function.arguments))
                messages.append({"role": "tool", "tool_call_id": one.id, "content": str(result)})

    with stage({"agent": agent}, template="qwen2_5", rewards=[lambda completion: 1]) as on:
        (episode,) = on.play(call("add", a=1) + "\n" + call("add", a=5), "six")
        for one in messages[1]["tool_calls"]:
            one["function"]["arguments"] = json.loads(one["function"]["arguments"])
        ids = on.setup.chat.tokenizer.apply_chat_template(messages, tools=[TOOL], add_generation_prompt=True)[
            "input_ids"
        ]
        assert list(episode.turns[1].prompt.ids) == ids and len(merge_turns(episode.turns)) == 1
        assert (episode.text, episode.rewards) == (f"six after {len(ids)}", {"lambda": 1})
        assert episode.play.exchanges[0].observation == "2\n6"
        assert (
            on.engine.requests[0].sampling.temperature == 1 and len(on.recorder.messages("agent-setting-ignored")) == 1
        )


def test_compaction_and_sub_agents_start_rows_of_their_own_and_the_main_one_stays_whole():
    async def agent(task, endpoint):
        client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)

        async def ask(*messages):
            return (await client.chat.completions.create(model="any", messages=messages)).choices[0].message

        first = await ask(user("main"))
        await asyncio.gather(ask(user("sub one")), ask(user("sub two")))
        await ask(user("main"), first, user("more"))
        await ask(user("main"), {"role": "assistant", "content": "in short"}, user("more"))
        return 1

    with stage({"agent": agent}) as on:
        (episode,) = on.play("a", "b", "b", "c", "d")
        assert [len(sequence.turns) for sequence in merge_turns(episode.turns)] == [1, 1, 2, 1]
        assert "in short" in episode.turns[-1].prompt.text and episode.text == "d"


def test_thinking_that_the_template_drops_is_not_shown_again():
    with stage({"agent": chatter}, template="qwen3") as on:
        (episode,) = on.play("<think>hm</think>a", "b", "c")
        assert "hm" not in episode.turns[1].prompt.text
        assert [len(sequence.turns) for sequence in merge_turns(episode.turns)] == [1, 2]


def test_each_call_is_trained_on_its_own_ids_and_an_episode_counts_once():
    def agent(task, endpoint):
        ask = asker(endpoint)
        text = ask([user(task["prompt"])]).choices[0].message.content
        for _ in range(len(text) % 3):
            ask([user("a")])
        return chatter(task, endpoint)

    recorder = Recorder()
    result = train(overrides=["run.steps=1"], env={"agent": agent}, rewards=[], callbacks=[recorder])
    episodes = [episode for group in recorder.groups[0] for episode in group.episodes]
    stock = stock_model(model_folder())
    for turn in (turn for episode in episodes for turn in episode.turns):
        assert reference.logprobs(stock, turn).tolist() == pytest.approx(turn.logprobs, abs=1e-4)
    assert {len(merge_turns(episode.turns)[-1].turns) for episode in episodes} == {3}
    assert len({len(episode.turns) for episode in episodes}) > 1
    assert result.metrics["reward"] == pytest.approx(sum(episode.reward for episode in episodes) / 8)
    assert sum(line["advantage"] for line in read_lines("run/episodes/step-000001.jsonl")) == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_an_agents_run_repeats_on_any_workers_and_devices_and_verifies():
    sections = {"env": {"agent": chatter}, "rewards": []}
    train("whole", **sections)
    train("parts", ["run.steps=1", "env.workers=1"], **sections)
    train("parts", ["env.workers=3", "run.devices=2"], resume=True, **sections)
    assert largest_difference("whole/final", "parts/final") < 1e-4
    assert steadyrl.verify("whole", data=[{"prompt": "a"}], against="trl", **sections).ok


def test_images_and_stop_strings():
    def agent(task, endpoint):
        picture(1).save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "<|image_pad|>?"}]
        return asker(endpoint)([user(parts)], stop=["END"]).choices[0].message.content

    with stage({"agent": agent}, rewards=[lambda completion: 1]) as on:
        (episode,) = on.play("red END")
        assert episode.text == "red " and episode.turns[0].prompt.images[0].open() == picture(1)
        assert on.engine.requests[0].sampling.stop_strings == ("END",)


def test_the_agents_sdk_runs_its_tools_unchanged():
    agents = pytest.importorskip("agents")  # it does not install beside the oldest pydantic that steadyrl takes

    agents.set_tracing_disabled(True)

    async def agent(task, endpoint):
        client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        model = agents.OpenAIChatCompletionsModel(endpoint.model, client)
        adder = agents.Agent("adder", instructions="Add.", tools=[agents.function_tool(add)], model=model)
        return (await agents.Runner.run(adder, task["prompt"])).final_output

    with stage({"agent": agent}, {"prompt": "?", "answer": "5"}, template="qwen3", rewards="exact_match") as on:
        (episode,) = on.play(call("add", a=2, b=3), "5")
        assert episode.reward == 1 and "<tool_response>\n5\n" in episode.turns[1].prompt.text
        assert len(merge_turns(episode.turns)) == 1


def test_bad_requests_get_clear_errors_and_a_key_dies_with_its_episode(monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 2**20)
    seen, endpoints = [], []
    image = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}
    cases = [
        ("responses", {}, 404, "chat completions API"),
        ("chat/completions", "{", 400, "cannot be used"),
        ("chat/completions", "[" * 100_000, 400, "nested"),
        ("chat/completions", " " * 2**21, 413, "over the limit"),
        ("chat/completions", {"messages": [7]}, 400, "format"),
        ("chat/completions", {"messages": [user("a")], "n": 2}, 400, "one call for each"),
        ("chat/completions", {"messages": [user([image])]}, 400, "data: URL"),
        ("chat/completions", {"messages": [user("a")], "tools": [TOOL]}, 400, "does not show tools"),
        ("chat/completions", {"messages": [user("a" * 3000)]}, 400, "maximum context length"),
    ]

    def post(endpoint, route, body):
        content = body if isinstance(body, str) else json.dumps(body)
        headers = {"Authorization": f"Bearer {endpoint.api_key}"}
        return httpx.post(f"{endpoint.base_url}/{route}", content=content, headers=headers)

    def agent(task, endpoint):
        endpoints.append(endpoint)
        seen.extend(post(endpoint, route, body) for route, body, *_ in cases)
        return chatter(task, endpoint)

    with stage({"agent": agent}) as on:
        assert on.play("a", "b", "c")[0].outcome == "finished"
        for response, (*_, status, cause) in zip(seen, cases, strict=True):
            assert response.status_code == status and cause in response.json()["error"]["message"]
        assert endpoints[0].base_url.startswith("http://127.0.0.1:")
        assert post(endpoints[0], "chat/completions", {"messages": [user("a")]}).status_code == 401


def sleeper(task, endpoint):
    asker(endpoint)([user("a")])
    time.sleep(3)


def raiser(task, endpoint):
    asker(endpoint)([user("a")])
    raise ValueError(endpoint.api_key)


@pytest.mark.parametrize(
    ("env", "outcome", "reward"),
    [
        ({"agent": chatter, "max_turns": 2}, "turn_limit", 0),
        ({"agent": lambda task, endpoint: 1}, "env_failed", None),
        ({"agent": raiser}, "env_failed", None),
        ({"agent": raiser, "crash_reward": -1}, "crashed", -1),
        ({"agent": sleeper, "timeout_seconds": 1, "timeout_reward": -2}, "timed_out", -2),
    ],
)
def test_how_an_agents_episode_ends(env, outcome, reward):
    with stage(env) as on:
        (episode,) = on.play("a", "b", "c")
        assert (episode.outcome, episode.reward) == (outcome, reward) and "sk-" not in str(on.recorder.findings)


def test_a_slow_model_is_not_the_agents_time_and_a_clients_retry_is_no_second_turn(monkeypatch):
    generate = Scripted.generate

    async def slowly(engine, request):
        await asyncio.sleep(1.5)
        return await generate(engine, request)

    monkeypatch.setattr(Scripted, "generate", slowly)
    agent = {
        "agent": lambda task, endpoint: len(asker(endpoint, timeout=0.8)([user("a")]).choices),
        "timeout_seconds": 1,
    }
    with stage(agent) as on:
        (episode,) = on.play("a")
        assert (episode.reward, len(episode.turns)) == (1, 1)


def test_an_agent_without_any_reward_or_with_another_signature_is_an_error():
    Path("agent.py").write_text("def run(task): ...")
    with pytest.raises(steadyrl.InputError, match=r"should take \(task, endpoint\)"), stage({"agent": "agent.py"}):
        pass
    silent = {"agent": lambda task, endpoint: str(chatter(task, endpoint))}
    with stage(silent) as on, pytest.raises(steadyrl.InputError, match="returned no number"):
        on.play("a", "b", "c")
