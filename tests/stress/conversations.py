"""Conversations on a mailbox: senders race the ends, restarts and cancels of the jobs that take their messages."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from bikesched import Mailbox, TypedJob, WaitTimeout

TALK = Mailbox("talk", str)  # a message is "key/sender/number"
CONVERSATION = TypedJob("conversation")
SENDERS = 2


async def converse(job, ledger):
    """Take a few messages, and restart a few times. It ends early if none comes."""
    key, turns, restarts = job.payload
    for turn in range(turns):
        with suppress(WaitTimeout):
            if turn % 2 == 0 or not await _race(job, ledger, key, turn):
                await _hear(job, ledger, key, f"turn-{turn}")
            continue
        return
    if job.restarts < restarts:
        await job.restart(job.payload)


async def _hear(job, ledger, key, name):
    message = await job.receive(name, TALK, key, timeout=0.05 if job.restarts % 2 == 0 else 1.1)
    ledger.note("heard", message, f"{job.id}/{job.restarts}/{name}")


async def _race(job, ledger, key, turn):
    """Receive beside a quick step. Returns whether the receive won; otherwise it is cancelled."""
    hearing = asyncio.create_task(_hear(job, ledger, key, f"race-{turn}"))
    try:
        await job.now(f"beside-{turn}")
        return hearing.done() and hearing.exception() is None
    finally:
        hearing.cancel()


async def talk(client, ledger, random, key, count, cancel):
    """Have each sender send that many messages, and wait until the last is taken. `cancel(handle)` may be called."""
    start = CONVERSATION.with_options([key, random.randint(1, 4), random.randint(0, 3)])

    async def send(message):
        handle = await client.send(TALK, key, message, start=start)
        ledger.note("sent", message)
        return handle

    async def sender(name, plan):
        for number, (pause, cancels) in enumerate(plan):
            handle = await send(f"{key}/{name}/{number}")
            await asyncio.sleep(pause)
            if cancels:
                await cancel(handle)

    plans = [
        [(random.choice([0, 0, 0.01, random.uniform(0.04, 0.08)]), random.random() < 0.1) for _ in range(count)]
        for _ in range(SENDERS)
    ]
    await asyncio.gather(*(sender(name, plan) for name, plan in enumerate(plans)))
    await send(last := f"{key}/last/0")  # starts a job for what a cancelled one has left
    deadline = time.monotonic() + 120  # after which the checker reports it as lost
    while time.monotonic() < deadline and not any(entry.subject == last for entry in ledger.read("heard")):
        await asyncio.sleep(0.2)


def violations(read, in_doubt):
    """Yield the kind and the description of each fault.

    A job that is killed just after a take, and then cancelled, leaves a message that its handler has not noted.
    It is lost unless it is among those that operators are shown as `in_doubt`.
    """
    takers, messages, first_heard = defaultdict(set), defaultdict(set), {}
    for entry in sorted(read("heard"), key=lambda entry: entry.at):
        takers[entry.subject].add(entry.details[0])
        messages[entry.details[0]].add(entry.subject)
        first_heard.setdefault(entry.subject, entry.at)
    for entry in read("sent"):
        if entry.subject not in takers and entry.subject not in in_doubt:
            yield "lost", f"message {entry.subject} was never taken"
    for subject, several in (*takers.items(), *messages.items()):
        if len(several) > 1:
            yield "doubly recorded", f"a message and its receive do not match: {subject} has {sorted(several)}"
    numbers = defaultdict(list)
    for message in first_heard:
        sender, _, number = message.rpartition("/")
        numbers[sender].append(int(number))
    for sender, taken in numbers.items():
        if taken != sorted(taken):
            yield "order", f"the messages of sender {sender} were taken as {taken}"


IN_DOUBT = "SELECT payload::json #>> '{}' FROM bikesched_messages_in_doubt(now())"
