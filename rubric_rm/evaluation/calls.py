"""Make the calls that an evaluation still lacks."""

from __future__ import annotations

import asyncio

from rubric_rm.clients.served import check_again
from rubric_rm.core.progress import Progress
from rubric_rm.evaluation.items import Showing
from rubric_rm.evaluation.prompts import ask
from rubric_rm.evaluation.store import SUMMARY_FILE, Evaluation
from rubric_rm.judging.asking import OUTAGE_CALLS, UNREACHABLE, outage, work_through
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.judging.unparsable import ParseGuard

# An item, a showing of it, and the votes on that which were lost and are to be asked for again.
Work = tuple[int, Showing, list[int]]
_SPREAD_FIRST = 8
_OUTAGE_SHARE = 0.1


async def make_calls(
    run: Evaluation, judge: PairJudge, progress: Progress, *, all_votes: bool = False, keep_unparsable: bool = False
) -> None:
    # A run that has been scored once, by this release or an earlier one, is not stopped after the fact.
    keep_unparsable |= (run.folder / SUMMARY_FILE).exists()
    guard = ParseGuard(judge, keep_unparsable=keep_unparsable or run.has_verdict)
    for record in run.records.values():
        guard.see(record.failure, record.text)
    showings = [(index, shown) for index, item in enumerate(run.items) for shown in run.showings(item)]
    lost = {key: [record.vote for record in run.votes(*key) if record.failure == UNREACHABLE] for key in showings}
    new: list[Work] = [(*key, []) for key in showings if not lost[key] and run.votes_to_ask(*key, all_votes)]
    again: list[Work] = [(*key, votes) for key, votes in lost.items() if votes]
    # Data is often sorted by kind, and one kind that the judge cannot answer must not pass for the wrong parser.
    stride = max(len(new) // _SPREAD_FIRST, 1)
    new = new[::stride] + [work for place, work in enumerate(new) if place % stride]
    done, started, lost_in_a_row = len(showings) - len(new) - len(again), 0, 0
    concurrency, probabilities = traits_of(judge).concurrency, bool(run.settings["probabilities"])
    servers, slots = judge.client._servers if isinstance(judge, Judge) else (), asyncio.Semaphore(concurrency)
    run.note_servers(servers)
    progress("Judging", done, len(showings))

    async def call(index: int, shown: Showing, vote: int) -> None:
        nonlocal lost_in_a_row
        async with slots:
            record = await ask(judge, run.items[index], index, shown, vote, probabilities)
        run.note_servers(servers)
        save(record)
        guard.see(record.failure, record.text)
        lost_in_a_row = lost_in_a_row + 1 if record.failure == UNREACHABLE else 0
        if lost_in_a_row >= OUTAGE_CALLS and started < len(new):
            raise outage(judge.name, record.detail)

    async def settle(work: Work) -> None:
        nonlocal done, started
        index, shown, retried = work
        started += 1
        while votes := retried or run.votes_to_ask(index, shown, all_votes):
            retried = []
            if len(votes) == 1:
                await call(index, shown, votes[0])
            else:
                await work_through(votes, lambda vote: call(index, shown, vote), len(votes))
        progress("Judging", done := done + 1, len(showings))

    with run.saving() as save:
        await work_through(new + again, settle, concurrency)
    # Calls that are in flight together end in any order, so an outage near the end need not show as a row of losses.
    # Repeated calls are left out, so that prompts which always fail cannot hold back a score for ever.
    newly_lost = sum(run.votes(index, shown)[-1].failure == UNREACHABLE for index, shown, _ in new)
    unreached = [record for record in run.records.values() if record.failure == UNREACHABLE]
    if len(unreached) == len(run.records) or newly_lost >= max(OUTAGE_CALLS, _OUTAGE_SHARE * len(new)):
        raise outage(judge.name, unreached[-1].detail)
    guard.finish()
    await check_again(servers)
    run.note_servers(servers)
