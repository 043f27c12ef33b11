"""Long prompts on a prefill replica, whose pages go to the replica that decodes."""

import threading
import uuid
from contextlib import contextmanager

import pytest
from transformers import AutoModelForCausalLM

from shoal.actors.autoscaling_policy import prefill_demand
from shoal.actors.remote_prefill import check_can_split
from shoal.cli.status import status as show_status
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Stats
from shoal.engine.worker.page_stream import PageSender
from shoal.engine.worker.page_transfer import PageTransfer
from shoal.errors import ShoalError
from shoal.ray_compat import InternalKV
from tests.adapters import write_adapter
from tests.cluster.helpers import eventually, metric
from tests.frontend.images.conftest import folders
from tests.frontend.images.test_serving import model as vision_folder
from tests.in_process import in_process_cluster
from tests.models.zoo import build, save
from tests.pictures import image_part, noise, user
from tests.router.routing.test_failover import in_background
from tests.router.routing.test_tracing import attributes, http_collector, spans_of
from tests.tiny import random_tokens, write_fine_tune

__all__ = ["folders", "vision_folder"]

PROMPT = random_tokens(203)
BODY = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True, "seed": 3, "logprobs": 2}
BODY |= {"return_token_ids": True}
SPLIT = {"prefill_replicas": 1, "prefill_threshold": 64, "max_num_batched_tokens": 32}


class Pair:
    """A decoding replica and a prefill replica, and a second gateway that never splits."""

    def __init__(self, cluster, **options):
        self.cluster = cluster
        self.decode, self.prefill = cluster.start(1, **SPLIT | options)
        self._single = cluster.add_gateway(prefill_threshold=10**6)

    def complete(self, http=None, route="completions", body=BODY, **changes):
        """The choices, and the cached tokens."""
        reply = (http or self.cluster.http).post(f"/v1/{route}", json=body | changes)
        usage = reply.raise_for_status().json()["usage"]
        return reply.json()["choices"], usage["prompt_tokens_details"]["cached_tokens"]

    def expected(self, **changes):
        with self.computing() as starts:
            choices, _ = self.complete(self._single, **changes | {"cache_salt": uuid.uuid4().hex})
        assert min(starts) == 0
        return choices

    @contextmanager
    def computing(self):
        """Yields the first position of each chunk that the decoding replica computes."""
        starts = []
        self.decode.before_step = lambda plan: starts.extend(plan.starts)
        yield starts

    def splits(self, first_local=192, cached=0, **changes):
        expected = self.expected(**changes)
        with self.computing() as starts:
            assert self.complete(**changes) == (expected, cached)
        assert min(starts) == first_local
        return expected

    def counts(self):
        [own] = [each for each in self.cluster.status()["replicas"] if each["role"] == "decode"]
        return own["remote_prefills"], own["prefill_fallbacks"]

    @contextmanager
    def holding_prefill(self, **changes):
        """Yields a request whose first 96 tokens have landed, while the rest wait."""
        connector, (_, release) = self.decode.engine._connector, self.prefill.hold_at(96)
        before, request = connector.fetched, in_background(self.complete, **changes)
        try:
            eventually(lambda: connector.fetched == before + 6, 20)
            yield request
        finally:
            release.set()


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("lora")
    write_adapter(AutoModelForCausalLM.from_pretrained(folder), path)
    return str(path)


class TestOnePair:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, folder, adapter):
        with in_process_cluster(folder) as cluster:
            yield Pair(cluster, lora_modules={"a": adapter}, kv_store_memory=0)

    @pytest.mark.parametrize(
        "changes",
        [
            {"temperature": 0},
            {"n": 3, "frequency_penalty": 1},
            {"model": "a"},
            {"structured_outputs": {"regex": "[a-f]{20}"}, "ignore_eos": False},
        ],
        ids=["greedy", "three choices", "adapter", "grammar"],
    )
    def test_gives_a_single_replicas_bits(self, pair, changes):
        before = pair.counts()
        pair.splits(**changes, cache_salt=uuid.uuid4().hex)
        assert pair.counts() == (before[0] + 1, before[1])

    def test_only_what_a_cache_had_counts_as_cached(self, pair):
        salt, longer = {"cache_salt": "turns"}, PROMPT + random_tokens(100, seed=1)
        expected, connector = pair.splits(**salt), pair.decode.engine._connector
        before = (pair.counts(), connector.fetched)
        assert pair.complete(**salt) == (expected, 192)
        assert (pair.counts(), connector.fetched) == before
        pair.splits(288, cached=192, prompt=longer, **salt)
        assert connector.fetched == before[1] + 6

        pair.cluster.run(pair.decode.server._thread.do(pair.decode.engine.reset_cache))
        pair.splits(cached=192, **salt)  # now it is the prefill replica's cache that has it

    @pytest.mark.parametrize("changes", [{"prompt": PROMPT[:63]}, {"echo": True}])
    def test_short_and_scored_prompts_stay_local(self, pair, changes):
        before = pair.counts()
        pair.splits(0, **changes, cache_salt=uuid.uuid4().hex)
        assert pair.counts() == before

    def test_the_timing_and_the_priority_travel(self, pair, monkeypatch):
        updates, priorities, answers = [], [], pair.decode.server._answers
        monkeypatch.setattr(answers, "record", updates.append)
        pair.prefill.before_step = lambda _: priorities.extend(
            each.request.priority for each in pair.prefill.engine.sequences.values()
        )
        pair.complete(cache_salt="timed", priority=-3)
        [timing] = [update.timing for update in updates if update.timing]
        assert min(timing.remote_prefill, timing.transfer, timing.prefill) > 0
        assert (timing.prefill_replica, set(priorities)) == (pair.prefill.name, {-3})

    def test_an_abort_reaches_the_prefill_replica(self, pair):
        server, before = pair.prefill.server, pair.counts()
        with pair.holding_prefill(cache_salt="aborted") as request:
            eventually(lambda: server.demand == 0.5, 10)

            async def close_the_client():
                [model] = pair.cluster.gateways[0].api.models.values()
                for each in model.admission._requests:
                    each.receive(ConnectionError())

            finished = pair.prefill.engine.stats().finished
            pair.cluster.run(close_the_client())
            assert request.exception()
            eventually(lambda: not server._owners, 10)
        eventually(lambda: not pair.prefill.engine.has_work)
        assert (pair.prefill.engine.stats().finished, pair.counts()) == (finished, before)
        for replica in (pair.decode, pair.prefill):
            transfer = replica.engine._worker.transfer
            eventually(lambda t=transfer: not t._arrivals and not t._unsent_bytes(), 10)
        eventually(lambda: not any(t.name[:8] == "page rec" for t in threading.enumerate()), 10)

    def test_a_long_backlog_leaves_a_prompt_where_it_is(self, pair):
        with pair.holding_prefill(prompt=random_tokens(2000), cache_salt="long") as long:
            eventually(lambda: pair.cluster.states("running")[pair.prefill.name] == 1)
            pair.splits(0, cache_salt="overtakes")
        assert long.result()[1] == 0

    def test_a_less_urgent_backlog_does_not(self, pair):
        before, sequences = pair.counts(), pair.prefill.engine.sequences
        with pair.holding_prefill(
            prompt=random_tokens(2000), cache_salt="idle", priority=9
        ) as long:
            eventually(lambda: pair.cluster.states("running")[pair.prefill.name] == 1)
            urgent = in_background(pair.complete, cache_salt="urgent")
            eventually(lambda: len(sequences) == 2, 10)
        assert (urgent.result()[1], long.result()[1]) == (0, 0)
        assert pair.counts() == (before[0] + 2, before[1])

    def test_a_lost_piece_whose_pages_came_with_another_prompt(self, pair, monkeypatch):
        expected, transfer = pair.expected(), pair.prefill.engine._worker.transfer
        lost, stream = [], transfer.stream

        def lose_the_first_prompts(_, ticket, hashes, pages):
            lost.append(lost[0] if lost else ticket)
            if ticket != lost[0]:
                stream(ticket, hashes, pages)

        monkeypatch.setattr(PageTransfer, "stream", lose_the_first_prompts)
        monkeypatch.setattr(PageSender, "close", lambda _: None)
        first = in_background(pair.complete, cache_salt="twice")
        eventually(lambda: lost, 10)
        assert pair.complete(cache_salt="twice")[0] == expected
        for sender in transfer._senders.values():
            sender._outbox.put(None)
        assert first.result()[0] == expected
        assert not pair.decode.server.shutdown.done()

    def test_roles_and_counts_are_shown(self, pair, capsys):
        pair.complete(cache_salt="shown")
        http, (remote, _) = pair.cluster.http, pair.counts()
        assert pair.cluster.states("role") == {"r0": "decode", "r1": "prefill"}
        assert metric(http, "replica_info", replica="r1", role="prefill") == 1
        assert metric(http, "replicas_ready") == metric(http, "prefill_replicas_ready") == 1
        assert metric(http, "remote_prefills_total") == remote > 0
        show_status(str(http.base_url), None, as_json=False)
        shown = capsys.readouterr().out
        assert "r1        prefill  ready" in shown
        assert f"Remote prefills: {remote}, and 0 that fell back" in shown

    def test_the_first_releases_gateways_do_not_find_the_prefill_replica(self, pair):
        listed = InternalKV("shoal/test").keys(f"{pair.cluster.registries[0]._prefix}card/")
        assert [key.rpartition("/")[2] for key in listed] == ["r0"]
        assert [info.id for info in pair.cluster.registries[0].latest()] == ["r0"]


SLOW = ("nemotron_h", "mistral", "deepseek_v32", "kimi_linear")


@pytest.mark.parametrize(
    "name",
    ["qwen3_5", "gemma4", "deepseek_v4"]
    + [pytest.param(name, marks=pytest.mark.exhaustive) for name in SLOW],
)
def test_states_and_windows_travel(tmp_path, name):
    with in_process_cluster(save(name, build(name, max_position_embeddings=512), tmp_path)) as c:
        pair = Pair(c)
        pair.splits()
        pair.splits(288, cached=192, prompt=PROMPT + random_tokens(100, seed=1))
        assert pair.counts() == (2, 0)


def test_images_are_encoded_by_the_prefill_replica(vision_folder):
    body = {"messages": [user(image_part(noise(50, 30)), "What is it? " * 10)], "max_tokens": 4}
    chat = {"route": "chat/completions", "body": body | {"seed": 1, "logprobs": True}}
    with in_process_cluster(vision_folder) as cluster:
        pair = Pair(cluster)
        answer = pair.complete(**chat)
        assert pair.decode.engine.stats().encoded_images == 0
        assert answer == (pair.expected(**chat), 0)
        assert pair.prefill.engine.stats().encoded_images > 0


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_the_rest_is_computed_if_the_prefill_replica(cluster, fault):
    pair = Pair(cluster, heartbeat_timeout=1)
    expected = pair.expected()
    with pair.computing() as starts, pair.holding_prefill() as request:
        if fault == "dies":
            pair.prefill.die()
        else:
            pair.prefill.server._flush = lambda: None
        assert request.result() == (expected, 0)
        [failure] = cluster.failures(1)
    assert (min(starts), pair.counts(), failure["role"]) == (96, (0, 1), "prefill")
    pair.splits(0, cache_salt="with none ready")


def test_a_prefill_replica_can_be_drained(cluster):
    pair = Pair(cluster)
    expected = pair.expected()
    with pair.holding_prefill() as request:
        assert cluster.http.post(f"/replicas/{pair.prefill.name}/drain").status_code == 202
        assert request.result() == (expected, 0)
    assert (cluster.states("role"), cluster.status()["failures"]) == ({"r0": "decode"}, [])


def test_its_cache_serves_the_next_if_the_decoding_replica_dies(cluster):
    pair = Pair(cluster)
    expected, starts = pair.expected(), []
    with pair.holding_prefill() as request:
        pair.decode.die()
        eventually(lambda: not pair.prefill.server._owners, 10)
    assert cluster.http.get("/health").status_code == 503  # the prefill replica doesn't decode
    pair.prefill.before_step = lambda plan: starts.extend(plan.starts)
    cluster.add_replica()
    assert request.result()[0] == expected
    assert (min(starts), pair.counts()) == (96, (1, 0))


def test_the_prefill_replica_fetches_a_prefix_that_it_lacks(cluster):
    pair, starts = Pair(cluster, store=True, kv_fetch="always"), []
    pair.complete(pair._single)
    eventually(lambda: cluster.status()["kv_store"]["pages"] == 13)
    longer = {"prompt": PROMPT + random_tokens(100, seed=1)}
    pair.prefill.before_step = lambda plan: starts.extend(plan.starts)
    pair.splits(288, cached=192, **longer)
    assert min(starts) == 192


def test_both_pools_get_new_weights(cluster, folder, tmp_path):
    pair = Pair(cluster, enable_admin=True)
    old, body = pair.splits(), {"path": str(write_fine_tune(folder, tmp_path / "new"))}
    assert cluster.http.post("/update_weights", json=body).json()["replicas"] == ["r0", "r1"]
    assert pair.splits() != old


def test_a_prefill_replica_with_other_bits_is_not_used(cluster):
    [decode] = cluster.start(1, prefill_threshold=64)
    other = cluster.add_replica(role="prefill", dtype="bfloat16", prefill_replicas=1)
    eventually(lambda: other.name in cluster.states("id"))
    cluster.http.post("/v1/completions", json=BODY).raise_for_status()
    assert (decode.engine.stats().served, other.engine.stats().served) == (1, 0)


def test_a_trace_shows_both_replicas_and_the_transfer(cluster, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    with http_collector(exports := []) as endpoint:
        pair = Pair(cluster, otlp_traces_endpoint=endpoint)
        pair.complete()
        spans = spans_of(exports)
    [stay] = [span for span in spans if span.name == "replica"]
    phases = [span for span in spans if span.parent_span_id == stay.span_id]
    names = ["remote prefill", "transfer", "queue", "prefill", "decode"]
    assert [span.name for span in phases] == names
    replicas = [attributes(span)["shoal.replica"] for span in (stay, phases[0])]
    assert replicas == [pair.decode.name, pair.prefill.name]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_prefix_caching": False}, "enable_prefix_caching"),
        ({"kv_cache": "static"}, "kv_cache=paged"),
        ({"tp": 2, "dp_attention": True}, "dp_attention"),
    ],
)
def test_pages_that_cannot_travel_are_refused(tmp_path, options, cause):
    model = str(save("mixtral", build("mixtral"), tmp_path))
    check_can_split(EngineSpec.resolve(EngineConfig(model=model, tp=2)))
    with pytest.raises(ShoalError, match=f"prefill_replicas needs.*{cause}"):
        check_can_split(EngineSpec.resolve(EngineConfig(model=model, **options)))


def test_the_pool_scales_by_its_backlog():
    def demand(prompts, tokens):
        return prefill_demand(Stats(running=1, waiting=prompts - 1), prompts * tokens, 4096)

    assert [demand(1, 50_000), demand(6, 50_000), demand(16, 256)] == [0.5, 3, 0.5]
