"""A provider's rate limit, met in two ways: `rate=` keeps all nodes under it, and `postpone` obeys a 429 regardless.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from dataclasses import dataclass
from http import HTTPStatus

from bikesched import Bikesched, Embedded, Job, Rate

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))


@dataclass
class Response:
    status: HTTPStatus
    retry_after: float = 0


refusals: list[Response] = []  # stands in for the provider, which gives these answers before it accepts anything


async def post(text: str) -> Response:
    return refusals.pop() if refusals else Response(HTTPStatus.OK)


@bikesched.handler("send-sms", rate=Rate(3, per=1))
async def send_sms(job: Job[str]) -> None:
    response = await post(job.payload)
    if response.status == HTTPStatus.TOO_MANY_REQUESTS:
        await job.postpone(response.retry_after)  # frees the slot, and uses no attempt
    print(f"sent {job.payload!r} on attempt {job.attempt}")


async def main() -> None:
    async with bikesched:
        refusals.append(Response(HTTPStatus.TOO_MANY_REQUESTS, retry_after=0.5))
        for handle in await bikesched.schedule_many(send_sms, [f"code {n}" for n in range(5)]):
            await handle.result()


if __name__ == "__main__":
    asyncio.run(main())
