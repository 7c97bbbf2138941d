"""A model's token budget, shared by every step that calls it on any node, and what to do when it answers 429 anyway.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from dataclasses import dataclass

from bikesched import Bikesched, Embedded, Job, Limit, Rate, RetryAfter, current_step

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

TOKENS = Limit("model-tokens", rate=Rate(3000, per=0.5))  # a real one might be Rate(90_000, per=60)
CALLS = Limit("model-calls", concurrency=2)
LONGEST_ANSWER = 1000  # tokens


@dataclass
class Response:
    status: int
    text: str = ""
    tokens: int = 0
    retry_after: float = 0


refusals: list[Response] = []  # stands in for the provider, which gives these answers before it accepts anything


async def complete(prompt: str) -> Response:
    return refusals.pop() if refusals else Response(200, f"a summary of {prompt}", tokens=600)


async def ask(prompt: str) -> str:
    response = await complete(prompt)
    current_step().spend(TOKENS, response.tokens)  # the real cost replaces the estimate
    if response.status == 429:
        raise RetryAfter(response.retry_after, pause=TOKENS)  # uses no attempt, and holds back all other calls too
    return f"{response.text}, on attempt {current_step().attempt}"


@bikesched.handler("summarize", fair=True)
async def summarize(job: Job[str]) -> str:
    estimate = len(job.payload) / 4 + LONGEST_ANSWER
    return await job.step("ask", ask, job.payload, limits={TOKENS: estimate, CALLS.of(job.group or "nobody"): 1})


async def main() -> None:
    async with bikesched:
        refusals.append(Response(429, retry_after=0.3))
        handles = await bikesched.schedule_many(summarize, [f"report {n}" for n in range(4)], group="megacorp")
        handles.append(await bikesched.schedule(summarize, "the menu", group="corner-shop"))
        for handle in handles:
            print(await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
