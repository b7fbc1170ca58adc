"""Devices that stand by hold up no round and no evaluation, and the operator hears why they do not train."""

import pytest

from device_runtime.protocol.messages import Cause
from tests.host.service.job.test_evaluation import outcome, polling, score
from tests.support.live import enrol, play, serving, ticket_for, until


async def test_no_round_waits_for_a_device_with_nothing_to_train_on(tmp_path):
    async with serving(tmp_path, devices_per_round=3, rounds=5) as job:
        empty, *others = await enrol(job, 3)
        await play(job, others, 1)
        assert job.status().version == 0
        assert (await job.check_in(empty, idle="too_few_examples")).status == "wait"
        await until(lambda: job.status().version == 1)
        await play(job, others, 1)
        assert job.status().version == 2
        await play(job, [empty, others[0]], 1)  # It has examples now, so the round is a full one again.
        assert job.status().version == 2


@pytest.mark.parametrize("reason", ["ineligible", "too_little_memory"])
async def test_devices_that_stay_out_do_not_make_a_short_round_pass_for_the_whole_fleet(tmp_path, reason):
    async with serving(tmp_path, devices_per_round=3) as job:
        able, *others = await enrol(job, 6)
        for device in others:
            await job.check_in(device, idle=reason)
        await play(job, [able], 1)
        assert (job.status().version, job.status().standing_by) == (0, {reason: 5})


async def test_a_device_that_stands_by_gives_back_its_place(tmp_path):
    async with serving(tmp_path, devices_per_round=1, concurrency=1) as job:
        first, second = await enrol(job, 2)
        await ticket_for(job, first)
        assert (await job.check_in(second)).task is None
        await job.check_in(first, idle="ineligible")
        assert (await job.check_in(second)).task
        first_error = job._committer.state.coordinator.tally.first_error
        assert first_error == f"device {first!r}: it gave its task back to stand by"


async def test_the_operator_is_told_why_nobody_trains(tmp_path):
    async with serving(tmp_path) as job:
        for device, idle in zip(await enrol(job, 3), ("ineligible", "ineligible", "too_few_examples"), strict=True):
            await job.check_in(device, idle=idle)
        reason = job.status().hindrance.reason
        assert (
            "2 devices standing by, each because it does not meet" in reason and Cause.TOO_FEW_EXAMPLES.words in reason
        )


async def test_a_device_with_nothing_to_train_on_scores_and_an_ineligible_one_is_not_awaited(tmp_path):
    async with polling(tmp_path, devices=3) as job:
        able, empty, ineligible = await enrol(job, 3)
        await job.check_in(empty, idle="too_few_examples")
        await play(job, [able], 1)
        assert (await job.check_in(ineligible, idle="ineligible")).task is None
        assert (await job.check_in(empty, idle="too_few_examples")).task.kind == "evaluate"
        for device in able, empty:
            await score(job, device, 1)
        assert (await outcome(job)).devices == 2
        assert (await job.check_in(ineligible, idle="ineligible")).status == "finished"
